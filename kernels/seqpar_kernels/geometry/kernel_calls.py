"""Split a `Region` into kernel calls that a backend supports. Areas in which no score counts get no call."""

import itertools
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backend import Capabilities
from ..regions import ALL, Band, Patch, Region, Tiles, clipped

NATIVE_TILE = 128  # the only tile size that third-party kernels are given
_STRIP_ROWS = 128  # a window is computed in strips of this many queries, which bounds the size of its edge masks


class Piece(NamedTuple):
    """One kernel call: the slices of a block that it covers, and the arguments that it needs."""

    rows: slice = ALL
    keys: slice | Tensor = ALL
    causal: bool = False
    # The extra arguments for a kernel that supports the pattern natively.
    keywords: Mapping[str, Any] = MappingProxyType({})
    # Set if the call needs a mask for each query, which only `sdpa` and `reference` accept.
    edge: Patch | None = None
    batch: slice = ALL
    heads: slice = ALL


class Cutter(NamedTuple):
    """Splits the region of a block of `rows` queries and `keys` keys into the calls that one backend supports."""

    can: Capabilities
    walks: bool  # whether the kernel accepts any band and any tile map, as our Triton kernel does
    masked: bool
    rows: int
    keys: int

    def pieces(self, region: Region) -> Iterator[Piece]:
        for band in region.bands:
            simple = len(band) == 1 and (band[0].full or band[0].causal)
            whole = simple and (len(band[0].rows), len(band[0].keys)) == (self.rows, self.keys)
            if self.walks and whole:
                yield Piece(causal=band[0].causal, keywords={} if region.tiles is None else {"tiles": region.tiles})
            elif self.walks:
                yield Piece(keywords={"band": band, "tiles": region.tiles})
            elif region.tiles is None:
                yield from self._band(band)
            elif whole and band[0].full and self._serves("tiles") and region.tiles[1:] == (NATIVE_TILE, 0, 0):
                yield Piece(keywords={"keep": region.tiles.keep})
            else:
                yield from self._tiles(band[0], region.tiles)

    @property
    def _has_causal(self) -> bool:
        return self.can.causal is not None and (not self.masked or self.can.causal_with_mask)

    def _serves(self, kind: str) -> bool:
        return kind in self.can.patterns and not self.masked

    def _band(self, band: Band) -> Iterator[Piece]:
        for run in _sequences(band) if self._serves("packed") else ([patch] for patch in band):
            first, last = run[0], run[-1]
            if len(run) == 1:
                yield from self._patch(first)
                continue
            q_ends = (0, *(patch.rows.stop - first.rows.start for patch in run))
            k_ends = (0, *(patch.keys.stop - first.keys.start for patch in run))
            rows, keys = slice(first.rows.start, last.rows.stop), slice(first.keys.start, last.keys.stop)
            yield Piece(rows, keys, first.causal, {"sequences": (q_ends, k_ends)})

    def _patch(self, patch: Patch | None) -> Iterator[Piece]:
        if patch is None:
            return
        rows, keys = patch.rows, patch.keys
        last_diagonal_row = keys.stop - patch.high
        if patch.full:
            yield self._piece(patch)
        elif patch.causal and self._has_causal and (self.can.causal == "bottom-right" or len(rows) == len(keys)):
            yield self._piece(patch, causal=True)
        elif patch.causal and self._has_causal:  # a kernel that aligns top-left can only be given squares
            yield from self._patch(patch.cut(keys=keys[: -len(rows)]))
            yield from self._patch(patch.cut(keys=keys[-len(rows) :]))
        elif patch.corners[1] and patch.window[1] and (not patch.corners[0] or patch.window[1] >= len(keys)):
            # After this split the upper rows are causal. FA2 would ignore a window limit as large as the number of
            # keys.
            yield from self._patch(patch.cut(range(rows.start, last_diagonal_row)))
            yield from self._patch(patch.cut(range(last_diagonal_row, rows.stop)))
        elif self._serves("window"):
            yield self._piece(patch, keywords={"window": patch.window})
        else:
            yield from self._strips(patch)

    def _strips(self, patch: Patch) -> Iterator[Piece]:
        """Cover a window in strips of rows. Each strip is a dense rectangle with a masked edge on either side."""
        for start in patch.rows[::_STRIP_ROWS]:
            strip = patch.cut(range(start, start + _STRIP_ROWS))
            assert strip is not None
            below, above = strip.corners
            first, stop = strip.keys.start + below + (below > 0), strip.keys.stop - above - (above > 0)
            if stop - first < _STRIP_ROWS:
                yield self._piece(strip) if strip.full else self._piece(strip, edge=strip)
                continue
            for keys in itertools.starmap(range, itertools.pairwise([strip.keys.start, first, stop, strip.keys.stop])):
                if (part := strip.cut(keys=keys)) is not None:
                    plain = part.full or (part.causal and self._has_causal)
                    yield from self._patch(part) if plain else [self._piece(part, edge=part)]

    def _tiles(self, patch: Patch, tiles: Tiles) -> Iterator[Piece]:
        """Yield one call, on the kept keys, for each head's map and each run of identical rows in it."""
        places = torch.arange(self.keys, device=tiles.keep.device)
        for batch, heads, one in tiles.maps():
            for strip, spans in tiles.strips(one, patch):
                clear = strip.keys.stop if strip.full else strip.keys.stop - strip.corners[1] - 1
                if dense := clipped(spans, range(clear)):
                    keys = _key_index(dense, places)
                    yield Piece(slice(strip.rows.start, strip.rows.stop), keys, batch=batch, heads=heads)
                # The keys on the diagonal form a causal square.
                for span in clipped(spans, range(clear, self.keys)):
                    yield from (piece._replace(batch=batch, heads=heads) for piece in self._patch(strip.cut(keys=span)))

    def _piece(self, patch: Patch, **fields: Any) -> Piece:
        sides = ((patch.rows, self.rows), (patch.keys, self.keys))
        rows, keys = (ALL if len(span) == total else slice(span.start, span.stop) for span, total in sides)
        return Piece(rows, keys, **fields)


def _key_index(spans: list[range], places: Tensor) -> slice | Tensor:
    """Index the keys in `spans`: a slice for a single range, and otherwise their positions, taken from `places`."""
    slices = [slice(span.start, span.stop) for span in spans]
    return slices[0] if len(slices) == 1 else torch.cat([places[part] for part in slices])


def _sequences(band: Band) -> list[list[Patch]]:
    """Group the rectangles into runs that one varlen call can take: corner to corner, and all dense or all causal."""
    runs: list[list[Patch]] = []
    for patch in band:
        above = runs[-1][-1] if runs else None
        touches = above is not None and (above.rows.stop, above.keys.stop) == (patch.rows.start, patch.keys.start)
        if touches and above is not None and ((above.full and patch.full) or (above.causal and patch.causal)):
            runs[-1].append(patch)
        else:
            runs.append([patch])
    return runs


def edge_mask(patch: Patch, device: torch.device) -> Tensor:
    """Return the rectangle's mask, a bool tensor of (1, rows, keys)."""
    shift = patch.keys.start - patch.rows.start
    ones = torch.ones(1, len(patch.rows), len(patch.keys), dtype=torch.bool, device=device)
    return ones.tril_(patch.high - shift).triu_(patch.low - shift)
