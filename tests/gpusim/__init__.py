"""A simulated GPU for a CPU build of torch: `python -m tests.gpusim ARGS` runs `python ARGS` on it.

Tensors are real `torch.Tensor`s on `cuda:N` whose memory is the host's. Each CUDA operator checks its arguments as on a
GPU, is entered in a record of what each stream has done, and then runs its CPU kernel. docs/testing.md has the rest.
"""
