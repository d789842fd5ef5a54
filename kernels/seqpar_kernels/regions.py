"""The geometry of patterns: which scores count for given queries and keys, computed without building a mask.

Every pattern except `tiles` is a few rectangles, each cut by two diagonals. It still has that form after taking every
n-th query and key, so the same types describe a ring's blocks and the whole sequence.
"""

import bisect
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor

NO_LIMIT = 2**40
ALL = slice(None)


class MaskRect(NamedTuple):
    """A rectangle of scores cut by two diagonals: row i sees key j if low <= j - i <= high."""

    rows: range
    keys: range
    low: int
    high: int

    @staticmethod
    def of(rows: range, keys: range, low: int = -NO_LIMIT, high: int = NO_LIMIT) -> "MaskRect | None":
        """Return the smallest such rectangle, in which every row and key is used, or None if no score counts."""
        if not rows or not keys or low > high:
            return None
        rows = range(max(rows.start, keys.start - high), min(rows.stop, keys.stop - low))
        keys = range(max(keys.start, rows.start + low), min(keys.stop, rows.stop + high))
        if not rows or not keys:
            return None
        return MaskRect(rows, keys, max(low, keys[0] - rows[-1]), min(high, keys[-1] - rows[0]))

    @property
    def corners(self) -> tuple[int, int]:
        """The side lengths of the triangles that the diagonals cut off at the bottom left and at the top right."""
        return self.low - (self.keys[0] - self.rows[-1]), self.keys[-1] - self.rows[0] - self.high

    @property
    def area(self) -> int:
        return len(self.rows) * len(self.keys) - sum(side * (side + 1) // 2 for side in self.corners)

    @property
    def full(self) -> bool:
        return self.corners == (0, 0)

    @property
    def window(self) -> tuple[int, int]:
        """The window (left, right) around the diagonal through the bottom right corner. Neither is negative."""
        diagonal = self.keys.stop - self.rows.stop
        return diagonal - self.low, self.high - diagonal

    @property
    def causal(self) -> bool:
        return not self.full and self.corners[0] == 0 and self.window[1] == 0

    def cut(self, rows: range | None = None, keys: range | None = None) -> "MaskRect | None":
        """Return the part that lies within these rows and keys, or None if that is empty."""
        return MaskRect.of(_overlap(self.rows, rows), _overlap(self.keys, keys), self.low, self.high)


Band = tuple[MaskRect, ...]
"""Rectangles in the order of their rows, with no row in common. A later row's keys never start or end earlier."""


class TileMap(NamedTuple):
    """The map of a `tiles` pattern, or the part of it that covers one block."""

    keep: Tensor  # bool (batch or 1, heads or 1, row tiles, key tiles)
    size: int
    row_offset: int = 0  # the position of the block's first row within its tile
    key_offset: int = 0

    def within(self, rows: range, keys: range, heads: range) -> "TileMap":
        """Return the part of the whole sequence's map that covers these queries, keys and heads."""
        keep = self.keep if self.keep.shape[1] == 1 else self.keep[:, heads.start : heads.stop]
        down, across = (slice(x.start // self.size, -(-x.stop // self.size)) for x in (rows, keys))
        return TileMap(keep[:, :, down, across], self.size, rows.start % self.size, keys.start % self.size)

    def maps(self) -> Iterator[tuple[slice, slice, list[list[bool]]]]:
        """Yield `(batch slice, head slice, map)` for each 2D map, which is copied to the host as nested lists."""
        batches, heads = ([ALL] if n == 1 else [slice(i, i + 1) for i in range(n)] for n in self.keep.shape[:2])
        for batch, maps in zip(batches, self.keep.cpu()):
            for head, tile_map in zip(heads, maps):
                yield batch, head, tile_map.tolist()

    def strips(self, tile_map: list[list[bool]], rect: MaskRect) -> Iterator[tuple[MaskRect, list[range]]]:
        """Split the rectangle into strips whose map rows are identical, and yield each with its ranges of kept keys.

        Strips that keep no key are skipped.
        """
        stop = -self.row_offset
        for kept, alike in itertools.groupby(tile_map):
            start, stop = stop, stop + self.size * len(list(alike))
            if (strip := rect.cut(range(start, stop))) is not None:
                changes = enumerate(itertools.pairwise([False, *kept, False]))
                edges = [tile * self.size - self.key_offset for tile, (a, b) in changes if a != b]
                if spans := clipped(map(range, edges[::2], edges[1::2]), strip.keys):
                    yield strip, spans


class Region(NamedTuple):
    """The scores that count in one block: those inside the disjoint `bands` and, if there is a map, in a kept tile."""

    bands: tuple[Band, ...]
    tiles: TileMap | None = None


class MaskRule(NamedTuple):
    """The hashable description of a call's mask: `causal` and the pattern, without any tile map.

    `numbers` holds the pattern's arguments. For tiles, that is the tile size.
    """

    causal: bool = False
    kind: str | None = None
    numbers: tuple[int, ...] = ()

    @property
    def tile_size(self) -> int:
        return self.numbers[0]

    @property
    def depends_on_position(self) -> bool:
        """Whether the result depends on the tokens' positions in the sequence."""
        return self.causal or self.kind is not None

    def describe(self) -> str:
        numbers = ", ".join(str(None if n == NO_LIMIT else n) for n in self.numbers)
        return "absent" if self.kind is None else f"{self.kind}({numbers})"


@functools.lru_cache(maxsize=1024)
def bands(rule: MaskRule, totals: tuple[int, int], queries: range, keys: range) -> tuple[Band, ...]:
    """Return the scores that count between `queries` and `keys`, indexed relative to those two ranges.

    Both ranges must have the same step. `totals` is the number of queries and of keys in the whole sequence.
    """
    step, ahead, found = queries.step, keys.start - queries.start, []
    for band in _sequence_bands(rule, *totals) if queries and keys else ():
        first = bisect.bisect_right(band, queries[0], key=lambda rect: rect.rows.stop)
        stop = bisect.bisect_right(band, queries[-1], key=lambda rect: rect.rows.start)
        rects: list[MaskRect] = []
        for rows, columns, low, high in band[first:stop]:
            rect = MaskRect.of(
                _indices_in(queries, rows), _indices_in(keys, columns), -((ahead - low) // step), (high - ahead) // step
            )
            if rect is not None:
                _append(rects, rect)
        found.append(tuple(rects))
    return tuple(filter(None, found))


def area(found: tuple[Band, ...]) -> int:
    """Return the number of scores that count."""
    return sum(rect.area for band in found for rect in band)


@functools.lru_cache(maxsize=64)
def _sequence_bands(rule: MaskRule, queries: int, keys: int) -> list[list[MaskRect]]:
    """Return the bands of the whole sequence."""
    ahead = keys - queries  # query i is aligned with key i + ahead
    rectangles, low, high = [[(range(queries), range(keys))]], -NO_LIMIT, NO_LIMIT
    if rule.kind == "window":
        low, high = ahead - rule.numbers[0], ahead + rule.numbers[1]
    elif rule.kind == "packed":
        rectangles = [[(range(*ends), range(*ends)) for ends in itertools.pairwise(rule.numbers)]]
    elif rule.kind == "block_causal":
        size, window, sink = rule.numbers
        rectangles = [[], []]
        sinks, recent = rectangles
        for start in range(max(ahead, 0) // size * size, keys, size):
            stop = min(start + size, keys)
            rows, first = range(max(start - ahead, 0), stop - ahead), max(start + size - window * size, 0)
            sinks.append((rows, range(min(sink * size, first))))
            recent.append((rows, range(first, stop)))
    high = min(high, ahead) if rule.causal else high
    return [[rect for sides in band if (rect := MaskRect.of(*sides, low, high))] for band in rectangles]


def _append(rects: list[MaskRect], rect: MaskRect) -> None:
    """Append a rectangle, or join it to the one above if both are dense and have the same keys."""
    above = rects[-1] if rects else None
    if above and above.full and rect.full and above.keys == rect.keys and above.rows.stop == rect.rows.start:
        rows = range(above.rows.start, rect.rows.stop)
        rects[-1] = MaskRect(rows, rect.keys, rect.low, above.high)
    else:
        rects.append(rect)


def clipped(spans: Iterable[range], within: range) -> list[range]:
    """Return the non-empty parts of `spans` that lie inside `within`."""
    return [part for span in spans if (part := _overlap(span, within))]


def _indices_in(positions: range, span: range) -> range:
    """Return the indices of the `positions` that lie in `span`."""
    return range(*(bisect.bisect_left(positions, end) for end in (span.start, span.stop)))


def _overlap(span: range, other: range | None) -> range:
    return span if other is None else range(max(span.start, other.start), min(span.stop, other.stop))
