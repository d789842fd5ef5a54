"""The Wan family: its defaults, its key names, its stages, and its fused block, sparse attention and VAE."""
