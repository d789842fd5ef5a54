"""Turns the torch that has just been imported into one with simulated GPUs."""

from tests.gpusim import cuda_api, memory, nccl, operators


def install():
    operators.install()
    cuda_api.install()
    memory.install()
    nccl.install()
