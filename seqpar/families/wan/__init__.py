"""Generating with Wan: its requests, its experts' files, and its stages on a rank."""
