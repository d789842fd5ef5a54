"""Triton kernels. Each module imports triton, so load them through `optional`."""
