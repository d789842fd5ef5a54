"""Lossy sparse self-attention for video: each tile of queries attends in full only to its most important tiles."""
