"""Split a `Region` into kernel calls that a backend supports. Areas in which no score counts get no call."""

import itertools
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .backend import Capabilities
from .contract import NATIVE_TILE
from .regions import ALL, Band, MaskRect, Region, TileMap, clipped

_STRIP_ROWS = 128  # a window is computed in strips of this many queries, which bounds the size of its edge masks


class KernelCall(NamedTuple):
    """One kernel call: the slices of a block that it covers, and the arguments that it needs."""

    rows: slice = ALL
    keys: slice | Tensor = ALL
    causal: bool = False
    # The extra arguments for a kernel that supports the pattern natively.
    keywords: Mapping[str, Any] = MappingProxyType({})
    # Set if the call needs a mask for each query, which only `sdpa` and `reference` accept.
    edge: MaskRect | None = None
    batch: slice = ALL
    heads: slice = ALL


class CallSplitter(NamedTuple):
    """Splits the region of a block of `rows` queries and `keys` keys into the calls that one backend supports."""

    capabilities: Capabilities
    takes_regions: bool  # whether the kernel accepts any band and any tile map, as our Triton kernel does
    masked: bool
    rows: int
    keys: int

    def calls(self, region: Region) -> Iterator[KernelCall]:
        for band in region.bands:
            simple = len(band) == 1 and (band[0].full or band[0].causal)
            whole = simple and (len(band[0].rows), len(band[0].keys)) == (self.rows, self.keys)
            if self.takes_regions and whole:
                yield KernelCall(
                    causal=band[0].causal, keywords={} if region.tiles is None else {"tiles": region.tiles}
                )
            elif self.takes_regions:
                yield KernelCall(keywords={"band": band, "tiles": region.tiles})
            elif region.tiles is None:
                yield from self._split_band(band)
            elif whole and band[0].full and self._supports("tiles") and region.tiles[1:] == (NATIVE_TILE, 0, 0):
                yield KernelCall(keywords={"keep": region.tiles.keep})
            else:
                yield from self._split_tiles(band[0], region.tiles)

    @property
    def _has_causal(self) -> bool:
        return self.capabilities.causal is not None and (not self.masked or self.capabilities.causal_with_mask)

    def _supports(self, kind: str) -> bool:
        return kind in self.capabilities.patterns and not self.masked

    def _split_band(self, band: Band) -> Iterator[KernelCall]:
        for run in _sequences(band) if self._supports("packed") else ([rect] for rect in band):
            first, last = run[0], run[-1]
            if len(run) == 1:
                yield from self._split_rect(first)
                continue
            q_ends = (0, *(rect.rows.stop - first.rows.start for rect in run))
            k_ends = (0, *(rect.keys.stop - first.keys.start for rect in run))
            rows, keys = slice(first.rows.start, last.rows.stop), slice(first.keys.start, last.keys.stop)
            yield KernelCall(rows, keys, first.causal, {"sequences": (q_ends, k_ends)})

    def _split_rect(self, rect: MaskRect | None) -> Iterator[KernelCall]:
        if rect is None:
            return
        rows, keys = rect.rows, rect.keys
        last_diagonal_row = keys.stop - rect.high
        if rect.full:
            yield self._call_for(rect)
        elif (
            rect.causal and self._has_causal and (self.capabilities.causal == "bottom-right" or len(rows) == len(keys))
        ):
            yield self._call_for(rect, causal=True)
        elif rect.causal and self._has_causal:  # a kernel that aligns top-left can only be given squares
            yield from self._split_rect(rect.cut(keys=keys[: -len(rows)]))
            yield from self._split_rect(rect.cut(keys=keys[-len(rows) :]))
        elif rect.corners[1] and rect.window[1] and (not rect.corners[0] or rect.window[1] >= len(keys)):
            # After this split the upper rows are causal. FA2 would ignore a limit as large as the key count.
            yield from self._split_rect(rect.cut(range(rows.start, last_diagonal_row)))
            yield from self._split_rect(rect.cut(range(last_diagonal_row, rows.stop)))
        elif self._supports("window"):
            yield self._call_for(rect, keywords={"window": rect.window})
        else:
            yield from self._split_window(rect)

    def _split_window(self, rect: MaskRect) -> Iterator[KernelCall]:
        """Cover a window in strips of rows. Each strip is a dense rectangle with a masked edge on either side."""
        for start in rect.rows[::_STRIP_ROWS]:
            strip = rect.cut(range(start, start + _STRIP_ROWS))
            assert strip is not None
            below, above = strip.corners
            first, stop = strip.keys.start + below + (below > 0), strip.keys.stop - above - (above > 0)
            if stop - first < _STRIP_ROWS:
                yield self._call_for(strip) if strip.full else self._call_for(strip, edge=strip)
                continue
            for keys in itertools.starmap(range, itertools.pairwise([strip.keys.start, first, stop, strip.keys.stop])):
                if (part := strip.cut(keys=keys)) is not None:
                    plain = part.full or (part.causal and self._has_causal)
                    yield from self._split_rect(part) if plain else [self._call_for(part, edge=part)]

    def _split_tiles(self, rect: MaskRect, tiles: TileMap) -> Iterator[KernelCall]:
        """Yield one call, on the kept keys, for each head's map and each run of identical rows in it."""
        positions = torch.arange(self.keys, device=tiles.keep.device)
        for batch, heads, tile_map in tiles.maps():
            for strip, spans in tiles.strips(tile_map, rect):
                dense_stop = strip.keys.stop if strip.full else strip.keys.stop - strip.corners[1] - 1
                if dense := clipped(spans, range(dense_stop)):
                    keys = _key_index(dense, positions)
                    yield KernelCall(slice(strip.rows.start, strip.rows.stop), keys, batch=batch, heads=heads)
                # The keys on the diagonal form a causal square.
                for span in clipped(spans, range(dense_stop, self.keys)):
                    yield from (
                        call._replace(batch=batch, heads=heads) for call in self._split_rect(strip.cut(keys=span))
                    )

    def _call_for(self, rect: MaskRect, **fields: Any) -> KernelCall:
        sides = ((rect.rows, self.rows), (rect.keys, self.keys))
        rows, keys = (ALL if len(span) == total else slice(span.start, span.stop) for span, total in sides)
        return KernelCall(rows, keys, **fields)


def _key_index(spans: list[range], positions: Tensor) -> slice | Tensor:
    """Index the keys in `spans`: a slice for a single range, and otherwise a tensor taken from `positions`."""
    slices = [slice(span.start, span.stop) for span in spans]
    return slices[0] if len(slices) == 1 else torch.cat([positions[part] for part in slices])


def _sequences(band: Band) -> list[list[MaskRect]]:
    """Group the rectangles into runs that one varlen call can take: corner to corner, and all dense or all causal."""
    runs: list[list[MaskRect]] = []
    for rect in band:
        above = runs[-1][-1] if runs else None
        touches = above is not None and (above.rows.stop, above.keys.stop) == (rect.rows.start, rect.keys.start)
        if touches and above is not None and ((above.full and rect.full) or (above.causal and rect.causal)):
            runs[-1].append(rect)
        else:
            runs.append([rect])
    return runs


def edge_mask(rect: MaskRect, device: torch.device) -> Tensor:
    """Return the rectangle's mask, a bool tensor of (1, rows, keys)."""
    shift = rect.keys.start - rect.rows.start
    ones = torch.ones(1, len(rect.rows), len(rect.keys), dtype=torch.bool, device=device)
    return ones.tril_(rect.high - shift).triu_(rect.low - shift)
