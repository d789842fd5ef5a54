"""Where a pattern's tokens go on a ring, and which keys each position then needs.

Runs of the sequence keep a local pattern local, so few keys travel. Stripes give every position the same work, and
every key goes all the way round. Balance comes first.
"""

import functools
import itertools
from typing import NamedTuple

from torch import Tensor

from seqpar_kernels.regions import Rule, area, bands

from .positions import Grid, Positions

BALANCE = 1.15  # the most scores at one position, over the mean

Needs = tuple[tuple[range, ...], ...]
"""[position][source]: the run of the source's keys, by index, that holds all that the position's queries see."""


class Layout(NamedTuple):
    queries: Positions
    keys: Positions
    needs: Needs | None = None  # None: all of them


@functools.lru_cache(maxsize=256)
def lay_out(grid: Grid, q_lengths: tuple[int, ...], k_lengths: tuple[int, ...], rule: Rule) -> Layout:
    if not rule.ordered:
        return Layout(Positions.unordered(grid, q_lengths), Positions.unordered(grid, k_lengths))
    totals, ranks, ring = (sum(q_lengths), sum(k_lengths)), list(itertools.chain(*grid)), range(len(grid))
    for place in (Positions.in_place, Positions.even) if ranks == sorted(ranks) else (Positions.even,):
        queries, keys = place(grid, q_lengths), place(grid, k_lengths)
        found = [[bands(rule, totals, queries.block(at), keys.block(source)) for source in ring] for at in ring]
        work = [sum(map(area, row)) for row in found]
        if rule.kind == "tiles" or max(work) * len(work) <= BALANCE * sum(work):  # stripes would cut every tile
            spans = [[_hull([patch.keys for band in block for patch in band]) for block in row] for row in found]
            return _needing(queries, keys, spans)
    return Layout(Positions.striped(grid, q_lengths), Positions.striped(grid, k_lengths))


def within_tiles(layout: Layout, keep: Tensor, size: int) -> Layout:
    (queries, keys, needs), outline = layout, keep.flatten(0, 1).any(0).cpu()
    ring = range(len(queries.grid))

    def needed(kept: list[bool], at: int, source: int) -> range:
        block = keys.block(source)
        span = block if needs is None else block[needs[at][source].start : needs[at][source].stop]
        used = [tile for tile in range(span.start // size, -(-span.stop // size)) if span and kept[tile]]
        if not used:
            return range(0)
        return range(max(used[0] * size, span.start) - block.start, min((used[-1] + 1) * size, span.stop) - block.start)

    rows = [outline[x.start // size : -(-x.stop // size)].any(0).tolist() for x in map(queries.block, ring)]
    return _needing(queries, keys, [[needed(rows[at], at, source) for source in ring] for at in ring])


def _needing(queries: Positions, keys: Positions, spans: list[list[range]]) -> Layout:
    """Our own keys are at hand, so all of them count as needed."""
    whole = [range(len(keys.block(at))) for at in range(len(spans))]
    needs = tuple((*row[:at], whole[at], *row[at + 1 :]) for at, row in enumerate(spans))
    return Layout(queries, keys, None if all(list(row) == whole for row in needs) else needs)


def _hull(spans: list[range]) -> range:
    return range(min(span.start for span in spans), max(span.stop for span in spans)) if spans else range(0)
