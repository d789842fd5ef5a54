"""Decide which tokens each ring position holds under a pattern, and which keys it then needs from the others.

With contiguous ranges, a local pattern sends few keys. With stripes, every position has the same work, but every key
goes round the whole ring. Contiguous ranges are used only if they balance the work well enough.
"""

import functools
import itertools
from typing import NamedTuple

from torch import Tensor

from seqpar_kernels.regions import MaskRule, area, bands

from .positions import Grid, TokenPlacement

BALANCE = 1.15  # the busiest position may compute at most this multiple of the mean number of scores

NeededKeys = tuple[tuple[range, ...], ...]
"""Indexed by [position][source]: the smallest range of the source's keys that covers all that the position sees."""


class RingLayout(NamedTuple):
    """Where the queries and keys are placed, and which keys each ring position needs."""

    queries: TokenPlacement
    keys: TokenPlacement
    needs: NeededKeys | None = None  # None if every position needs all keys


@functools.lru_cache(maxsize=256)
def choose_layout(grid: Grid, q_lengths: tuple[int, ...], k_lengths: tuple[int, ...], rule: MaskRule) -> RingLayout:
    """Choose the first balanced placement: the shards as they are, then equal ranges, then stripes."""
    if not rule.depends_on_position:
        return RingLayout(TokenPlacement.unordered(grid, q_lengths), TokenPlacement.unordered(grid, k_lengths))
    totals, ranks, ring = (sum(q_lengths), sum(k_lengths)), list(itertools.chain(*grid)), range(len(grid))
    even = functools.partial(TokenPlacement.even, unit=rule.tile_size if rule.kind == "tiles" else 1)
    for place in (TokenPlacement.in_place, even) if ranks == sorted(ranks) else (even,):
        queries, keys = place(grid, q_lengths), place(grid, k_lengths)
        found = [[bands(rule, totals, queries.block(at), keys.block(source)) for source in ring] for at in ring]
        work = [sum(map(area, row)) for row in found]
        # A tile map is never striped, since stripes would cut through every tile.
        if rule.kind == "tiles" or max(work) * len(work) <= BALANCE * sum(work):
            spans = [
                [_covering_range([rect.keys for band in block for rect in band]) for block in row] for row in found
            ]
            return _with_needed_keys(queries, keys, spans)
    return RingLayout(TokenPlacement.striped(grid, q_lengths), TokenPlacement.striped(grid, k_lengths))


def within_tiles(layout: RingLayout, keep: Tensor, size: int) -> RingLayout:
    """Narrow the needed keys to the tiles that `keep` marks for some head. This reads the map on the host."""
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
    return _with_needed_keys(queries, keys, [[needed(rows[at], at, source) for source in ring] for at in ring])


def _with_needed_keys(queries: TokenPlacement, keys: TokenPlacement, spans: list[list[range]]) -> RingLayout:
    """Build the layout from the needed ranges. A position's own keys need no transfer, so all of them are included."""
    whole = [range(len(keys.block(at))) for at in range(len(spans))]
    needs = tuple((*row[:at], whole[at], *row[at + 1 :]) for at, row in enumerate(spans))
    return RingLayout(queries, keys, None if all(list(row) == whole for row in needs) else needs)


def _covering_range(spans: list[range]) -> range:
    return range(min(span.start for span in spans), max(span.stop for span in spans)) if spans else range(0)
