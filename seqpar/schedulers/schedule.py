"""What one call does, as data. It follows from values that all ranks share, so they all post the same transfers."""

import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from seqpar_kernels.regions import Rule

from . import steps
from .layout import Layout, Needs, lay_out, within_tiles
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
    rule: Rule = Rule()
    training: bool = False


@dataclass(frozen=True)
class Schedule:
    queries: Positions
    keys: Positions
    needs: Needs | None  # None where every position needs all the keys
    distances: tuple[int, ...]  # for each hop, how many positions back its keys are from
    rounds: tuple[Round, ...]
    forward: tuple[steps.Step, ...]
    backward: tuple[steps.Step, ...]

    @functools.cached_property
    def overlaps(self) -> bool:
        """Whether any transfer is in flight during a kernel call, which takes more than one call."""
        return sum(isinstance(step, steps.Attend) for step in self.forward) > 1

    def __str__(self) -> str:
        return "\n".join(map(str, self.forward))


def make_schedule(p: Problem, keep: Tensor | None = None) -> Schedule:
    """Given `keep`, the map of a tiles pattern, keys in no kept tile do not travel."""
    ring, ulysses = len(p.grid), len(p.grid[0])
    tokens = sum(p.q_lengths) // ring, sum(p.k_lengths) // ring
    chunks = chunk_count(p.device, ulysses, p.batch, -(-p.heads // ulysses), *tokens, p.dims) if p.overlap else 0
    if p.rule.kind is not None:  # a pattern leaves less work to cut up, and each round repeats its many calls
        chunks = min(chunks, 2 if ulysses > 1 else 1)
    layout = lay_out(p.grid, p.q_lengths, p.k_lengths, p.rule)
    return _listed(p, chunks, layout if keep is None else within_tiles(layout, keep, p.rule.numbers[0]))


@functools.lru_cache(maxsize=256)
def _listed(p: Problem, chunks: int, layout: Layout) -> Schedule:
    (queries, _, needs), ring, ulysses = layout, len(p.grid), len(p.grid[0])
    rounds = deal(p.heads, p.kv_heads, ulysses, max(chunks, 1))
    used = (needs is None or any(needs[at][at - back] for at in range(ring)) for back in range(1, ring))
    distances = (0, *itertools.compress(range(1, ring), used))
    # The backward pass recomputes the scores that lse was made from. A CPU's products round by their shape, so there
    # both passes must cut the tokens alike, or large logits give weights that do not sum to one.
    edges = chunks > 0 and ulysses > 1 and not queries.ordered and not (p.training and p.device == "cpu")
    forward = tuple(steps.forward(len(rounds), len(distances), ulysses, edges))
    return Schedule(*layout, distances, rounds, forward, tuple(steps.backward(len(rounds), len(distances))))
