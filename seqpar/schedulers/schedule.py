"""The schedule of one attention call, as data.

It depends only on values that all ranks share, so they all post the same transfers in the same order.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from seqpar_kernels.regions import MaskRule

from . import steps
from .layout import NeededKeys, RingLayout, choose_layout, within_tiles
from .positions import Grid, TokenPlacement
from .rounds import Round, assign_heads, chunk_count


class ScheduleSpec(NamedTuple):
    """Everything that a schedule depends on, apart from a tile map."""

    grid: Grid
    q_lengths: tuple[int, ...]  # the number of tokens on each rank
    k_lengths: tuple[int, ...]
    batch: int
    heads: int
    kv_heads: int
    dims: int  # the head size of k plus that of v
    device: str = "cuda"
    overlap: bool = True
    rule: MaskRule = MaskRule()
    training: bool = False
    chooses_tiles: bool = (
        False  # whether this is sparse attention, which copies each round's tensors into its own order
    )


@dataclass(frozen=True)
class Schedule:
    """The placement of tokens and heads for one call, and the steps of its forward and backward passes."""

    queries: TokenPlacement
    keys: TokenPlacement
    needs: NeededKeys | None  # None where every position needs all the keys
    ring_offsets: tuple[int, ...]  # for each hop, how many ring positions back its keys come from
    rounds: tuple[Round, ...]
    forward: tuple[steps.ScheduleStep, ...]
    backward: tuple[steps.ScheduleStep, ...]

    @functools.cached_property
    def overlaps(self) -> bool:
        """Whether any transfer is in flight during a kernel call. That is so if there is more than one call."""
        return sum(isinstance(step, steps.Attend) for step in self.forward) > 1

    def __str__(self) -> str:
        return "\n".join(map(str, self.forward))


def make_schedule(problem: ScheduleSpec, keep: Tensor | None = None) -> Schedule:
    """Build the schedule. If a tile map `keep` is given, keys outside its kept tiles are not sent."""
    ring, ulysses = len(problem.grid), len(problem.grid[0])
    tokens = sum(problem.q_lengths) // ring, sum(problem.k_lengths) // ring
    sizes = problem.batch, -(-problem.heads // ulysses), *tokens, problem.dims
    chunks = chunk_count(problem.device, ulysses, *sizes) if problem.overlap else 0
    if problem.chooses_tiles and ring == ulysses == 1:  # rounds keep those copies small
        chunks = chunk_count(problem.device, 2, *sizes)
    # A pattern leaves less work to split, and each round repeats all of its kernel calls. Tiles take only one call.
    if problem.rule.kind not in (None, "tiles"):
        chunks = min(chunks, 2)
    layout = choose_layout(problem.grid, problem.q_lengths, problem.k_lengths, problem.rule)
    return _cached_schedule(
        problem, chunks, layout if keep is None else within_tiles(layout, keep, problem.rule.numbers[0])
    )


@functools.lru_cache(maxsize=256)
def _cached_schedule(problem: ScheduleSpec, chunks: int, layout: RingLayout) -> Schedule:
    (queries, _, needs), ring, ulysses = layout, len(problem.grid), len(problem.grid[0])
    rounds = assign_heads(problem.heads, problem.kv_heads, ulysses, max(chunks, 1))
    used = (needs is None or any(needs[at][at - back] for at in range(ring)) for back in range(1, ring))
    ring_offsets = (0, *itertools.compress(range(1, ring), used))
    # The backward pass recomputes the scores from which lse was made. On a CPU, a matmul's rounding depends on its
    # shape, so both passes must split the tokens in the same way, or large logits give weights that do not sum to one.
    split_own = (
        chunks > 0 and ulysses > 1 and not queries.ordered and not (problem.training and problem.device == "cpu")
    )
    forward = tuple(steps.forward(len(rounds), len(ring_offsets), ulysses, split_own))
    return Schedule(*layout, ring_offsets, rounds, forward, tuple(steps.backward(len(rounds), len(ring_offsets))))
