"""What only a CUDA build of torch can show, and shows with no GPU: the real compilers, run on tensors without data."""
