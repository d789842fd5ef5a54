"""Keep the ranks' random number generators in the same state, so that replicated computations give equal results."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from ...comm import Comm
from ...torch_private import outside_modes


def _generators(device: torch.device) -> list[torch.Generator]:
    on_gpu = device.type == "cuda" and torch.cuda.is_initialized()
    return [torch.default_generator, *([torch.cuda.default_generators[device.index or 0]] if on_gpu else [])]


def _checksum(state: Tensor) -> int:
    return hash(tuple(state.view(torch.int32).tolist())) % 2**63


def checksum(device: torch.device) -> list[int]:
    """Return a checksum of the state of the CPU's default generator, and of the device's if it is a GPU."""
    with outside_modes():
        return [_checksum(generator.get_state()) for generator in _generators(device)]


@contextlib.contextmanager
def use_first_ranks_state(comm: Comm) -> Iterator[None]:
    """Give every rank the first rank's generator states. A generator that is not used gets its own state back."""
    with outside_modes():
        own = {generator: generator.get_state() for generator in _generators(comm.device)}
        for generator, state in own.items():
            generator.set_state(comm.broadcast(state.to(comm.device)).cpu().clone())
    before = checksum(comm.device)
    try:
        yield
    finally:
        for (generator, state), old, new in zip(own.items(), before, checksum(comm.device)):
            if old == new:
                generator.set_state(state)


@contextlib.contextmanager
def reseed_if_used(comm: Comm) -> Iterator[None]:
    """Reseed each generator that the block draws from, with a seed derived from its state before the block.

    Ranks with uneven shards draw different amounts, and this brings them back to a common state.
    """
    before = checksum(comm.device)
    yield
    for generator, old, new in zip(_generators(comm.device), before, checksum(comm.device)):
        if old != new:
            generator.manual_seed(old)
