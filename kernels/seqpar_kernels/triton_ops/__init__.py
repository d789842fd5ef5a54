"""Triton kernels. Every module here imports triton, so load them with `optional.require`."""
