"""What one call does, as data. It follows from values that all ranks share, so they all post the same transfers."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from . import steps
from .positions import Grid, Positions
from .rounds import Round, chunk_count, deal


class Problem(NamedTuple):
    """All that a schedule depends on."""

    grid: Grid
    q_lengths: tuple[int, ...]  # each rank's tokens
    k_lengths: tuple[int, ...]
    batch: int
    heads: int
    kv_heads: int
    dims: int  # of a key and a value together
    device: str = "cuda"
    overlap: bool = True
    causal: bool = False
    training: bool = False


@dataclass(frozen=True)
class Schedule:
    queries: Positions
    keys: Positions
    rounds: tuple[Round, ...]
    forward: tuple[steps.Step, ...]
    backward: tuple[steps.Step, ...]

    def __str__(self) -> str:
        return "\n".join(map(str, self.forward))


def make_schedule(p: Problem) -> Schedule:
    ring, ulysses = len(p.grid), len(p.grid[0])
    tokens = sum(p.q_lengths) // ring, sum(p.k_lengths) // ring
    chunks = chunk_count(p.device, ulysses, p.batch, -(-p.heads // ulysses), *tokens, p.dims) if p.overlap else 0
    return _in_chunks(p, chunks)


@functools.lru_cache(maxsize=256)
def _in_chunks(p: Problem, chunks: int) -> Schedule:
    ring, ulysses = len(p.grid), len(p.grid[0])
    place = Positions.striped if p.causal else Positions.unordered
    queries, keys = place(p.grid, p.q_lengths), place(p.grid, p.k_lengths)
    rounds = deal(p.heads, p.kv_heads, ulysses, max(chunks, 1))
    # The backward pass recomputes the scores that lse was made from. A CPU's products round by their shape, so there
    # both passes must cut the tokens alike, or large logits give weights that do not sum to one.
    edges = chunks > 0 and ulysses > 1 and not queries.ordered and not (p.training and p.device == "cpu")
    forward, backward = steps.forward(len(rounds), ring, ulysses, edges), steps.backward(len(rounds), ring)
    return Schedule(queries, keys, rounds, tuple(forward), tuple(backward))
