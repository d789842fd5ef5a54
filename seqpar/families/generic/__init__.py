"""Generating with any other of diffusers' image and video pipelines, called as it is."""
