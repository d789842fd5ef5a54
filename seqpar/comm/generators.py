"""The process's global random number generators, behind one interface, so that ranks can compare and copy them."""

import random
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .base import Comm
from .values import broadcast_value


class GlobalGenerator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    seed: Callable[[int], Any]

    def checksum(self) -> int:
        return _checksum(self.get_state())


def _checksum(state: Any) -> int:
    if isinstance(state, dict):  # NumPy's
        return hash(tuple(map(_checksum, state.values()))) % 2**63
    if isinstance(state, tuple):  # Python's: a version, the words, and perhaps a normal variate that it has in store
        return hash((state[1], state[2] or 0)) % 2**63
    if isinstance(state, Tensor):
        return hash(tuple(state.view(torch.int32).tolist())) % 2**63
    return zlib.crc32(state.tobytes() if hasattr(state, "tobytes") else repr(state).encode())


def of_torch(device: torch.device) -> list[GlobalGenerator]:
    """Return torch's default generator for the CPU, and the one for `device` if that is a GPU."""
    found = [torch.default_generator]
    if device.type == "cuda" and torch.cuda.is_initialized():
        found.append(torch.cuda.default_generators[device.index or 0])
    return [GlobalGenerator(x.get_state, x.set_state, x.manual_seed) for x in found]


def of_python_and_numpy() -> list[GlobalGenerator]:
    import numpy as np

    return [
        GlobalGenerator(random.getstate, random.setstate, random.seed),
        GlobalGenerator(lambda: np.random.get_state(legacy=False), np.random.set_state, np.random.seed),
    ]


def all_of(device: torch.device) -> list[GlobalGenerator]:
    return of_torch(device) + of_python_and_numpy()


def first_ranks_states(comm: Comm, generators: list[GlobalGenerator]) -> list[Any]:
    return broadcast_value(comm, [generator.get_state() for generator in generators])


def synchronize(comm: Comm) -> None:
    """Give every rank the first rank's state of each generator."""
    generators = all_of(comm.device)
    for generator, state in zip(generators, first_ranks_states(comm, generators)):
        generator.set_state(state)
