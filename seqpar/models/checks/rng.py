"""Keep the ranks' random number generators in the same state, so that replicated computations give equal results."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from ...comm import Comm, generators
from ...comm.generators import GlobalGenerator
from ...torch_private import outside_modes

States = list[tuple[GlobalGenerator, Any]]
"""Generators that differ between the ranks, each with the first rank's state."""

# Most programs neither seed nor use Python's and NumPy's generators, so the states that were last sent stay valid.
_last_sent: "weakref.WeakKeyDictionary[Comm, tuple[int, States]]" = weakref.WeakKeyDictionary()


def checksums(found: list[GlobalGenerator]) -> list[int]:
    with outside_modes():
        return [generator.checksum() for generator in found]


def first_ranks_torch_states(comm: Comm) -> States:
    found = generators.of_torch(comm.device)
    with outside_modes():
        return [(x, comm.broadcast(x.get_state().to(comm.device)).cpu().clone()) for x in found]


def first_ranks_python_states(comm: Comm, checksum: int) -> States:
    """Return the states of Python's and NumPy's generators, which are sent only if their `checksum` is new."""
    if comm not in _last_sent or _last_sent[comm][0] != checksum:
        found = generators.of_python_and_numpy()
        with outside_modes():
            _last_sent[comm] = checksum, list(zip(found, generators.first_ranks_states(comm, found)))
    return _last_sent[comm][1]


@contextlib.contextmanager
def using(states: States) -> Iterator[None]:
    """Draw from these states inside the block. A generator that the block does not use gets its own state back."""
    found = [generator for generator, _ in states]
    with outside_modes():
        own = [generator.get_state() for generator in found]
        for generator, state in states:
            generator.set_state(state)
    before = checksums(found)
    try:
        yield
    finally:
        for generator, state, old, new in zip(found, own, before, checksums(found)):
            if old == new:
                generator.set_state(state)


@contextlib.contextmanager
def reseed_if_used(comm: Comm) -> Iterator[None]:
    """Reseed each of torch's generators that the block draws from, with a seed derived from its earlier state.

    Ranks with uneven shards draw different amounts, and this brings them back to a common state.
    """
    found = generators.of_torch(comm.device)
    before = checksums(found)
    yield
    for generator, old, new in zip(found, before, checksums(found)):
        if old != new:
            generator.seed(old)
