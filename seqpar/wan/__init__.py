"""What `parallelize` adds for Wan: a fused block, sparse attention and a parallel VAE."""
