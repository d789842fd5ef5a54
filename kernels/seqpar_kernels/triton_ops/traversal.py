# mypy: allow-untyped-defs
"""Which tiles each program of the attention kernels visits.

A program either owns a tile of queries and loops over keys, or owns a tile of keys and loops over queries. Here "own"
refers to the program's tokens and "others" to those it loops over. Each own token meets one contiguous range of the
others, given by two diagonals or by `bounds`. With `lists`, only the listed tiles of SIZE tokens in that range are
visited.
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ..regions import Band


@triton.jit
def program_tile(tokens, offset, TILE: tl.constexpr, SIZE: tl.constexpr):
    """Return this program's first token, the end of its tokens, its row of the map, and `batch * heads + head`.

    The grid has one axis, since the others stop at 65,535. Tiles of a head are neighbours and share its keys in L2.
    """
    if SIZE:
        PER: tl.constexpr = (SIZE + TILE - 1) // TILE
        count = tl.cdiv(tokens + offset, SIZE) * PER
        row = tl.program_id(0) % count // PER
        first = tl.maximum(row * SIZE - offset, 0) + tl.program_id(0) % PER * TILE
        stop = tl.minimum((row + 1) * SIZE - offset, tokens)
    else:
        count = tl.cdiv(tokens, TILE)
        row = tl.program_id(0) % count
        first, stop = row * TILE, tokens
    return first, tl.minimum(stop, first + TILE), row, tl.program_id(0) // count


@triton.jit
def tile_list(lists, batch, head, row, list_batch, list_head, list_row):
    """Return pointers to the two halves of one row of `lists`: the running counts and the kept tiles."""
    if lists is not None:
        counts = lists + batch.to(tl.int64) * list_batch + tl.cast(head, tl.int64) * list_head + row * list_row
        order = counts + list_row // 2
    else:
        counts, order = row, row  # never read
    return counts, order


@triton.jit
def token_range(own, bounds, tokens, others, low, high):
    """Return the range [start, stop) of the others that the token or tokens at `own` meet."""
    if bounds is not None:
        start = tl.load(bounds + tl.minimum(own, tokens - 1))
        stop = tl.load(bounds + tokens + tl.minimum(own, tokens - 1))
    else:
        start, stop = tl.maximum(own + low, 0), tl.minimum(tl.maximum(own + high + 1, 0), others)
    return start, stop


@triton.jit
def steps_before(token, lists, offset, UP: tl.constexpr, STEP: tl.constexpr, SIZE: tl.constexpr):
    """Count the loop's steps that lie wholly before `token`. With UP, count all that start before it."""
    if SIZE:
        found = tl.load(lists + (token + offset + UP * (SIZE - 1)) // SIZE) * ((SIZE + STEP - 1) // STEP)
    else:
        found = (token + UP * (STEP - 1)) // STEP
    return found


@triton.jit
def step_tokens(step, order, offset, others, STEP: tl.constexpr, SIZE: tl.constexpr):
    """Return a step's first token, and the end of the map's tile that contains it."""
    if SIZE:
        PER: tl.constexpr = (SIZE + STEP - 1) // STEP
        step = tl.cast(step, tl.uint32)  # an unsigned division by a power of two is a single shift
        tile_start = tl.load(order + step // PER) * SIZE - offset
        start = tl.maximum(tile_start, 0) + (step % PER).to(tl.int32) * STEP
        limit = tile_start + SIZE
    else:
        start, limit = step * STEP, others
    return start, limit


class Traversal(NamedTuple):
    """Describes which keys each query visits, and turns that into the kernels' grid and arguments."""

    rows: int
    keys: int
    diagonal: int  # without bounds, row i sees the keys up to i + diagonal
    bounds: Tensor | None  # int32 (batch or 1, 2, rows): each row's first key, and the end of its keys
    keep: Tensor | None  # `keep`, `size` and `offsets` are the fields of a `TileMap`
    size: int
    offsets: tuple[int, int]

    def programs(self, tile: int, transposed: bool = False) -> int:
        """Return the number of programs for each head."""
        tokens, offset = (self.keys, self.offsets[1]) if transposed else (self.rows, self.offsets[0])
        if self.keep is None:
            return triton.cdiv(tokens, tile)
        return triton.cdiv(tokens + offset, self.size) * triton.cdiv(self.size, tile)

    def arguments(self, transposed: bool = False) -> dict[str, Any]:
        """Return the kernel's arguments. `transposed` is for the kernels that own keys and loop over queries."""
        bounds, keep, low, high = self.bounds, self.keep, -self.rows, self.diagonal
        if transposed:
            low, high, keep = -high, -low, None if keep is None else keep.mT
        if transposed and bounds is not None:
            keys = torch.arange(self.keys, dtype=torch.int32, device=bounds.device).expand(len(bounds), 2, -1)
            bounds = torch.searchsorted(bounds.flip(1), keys.contiguous(), right=True, out_int32=True)
        lists = None if keep is None else _lists(keep)
        own_offset, other_offset = self.offsets[::-1] if transposed else self.offsets
        return {
            "bounds": bounds,
            "bounds_batch": _stride(bounds, 0),
            "lists": lists,
            "list_batch": _stride(lists, 0),
            "list_head": _stride(lists, 1),
            "list_row": 0 if lists is None else lists.shape[3],
            "own_offset": own_offset,
            "other_offset": other_offset,
            "low": low,
            "high": high,
            "SIZE": 0 if keep is None else self.size,
        }

    def for_unmasked_keys(self, key_mask: Tensor) -> "Traversal":
        """Return the traversal of the unmasked keys alone, for use after they have been moved to the front."""
        bounds = self.bounds
        if bounds is None:
            ends = (torch.arange(self.rows, device=key_mask.device) + self.diagonal + 1).clamp_(max=self.keys)
            bounds = torch.stack([torch.zeros_like(ends), ends])[None]
        kept_before = F.pad(key_mask.cumsum(1, dtype=torch.int32), (1, 0))
        return self._replace(bounds=kept_before[:, bounds[0]].contiguous())


def _stride(x: Tensor | None, dim: int) -> int:
    return 0 if x is None or x.shape[dim] == 1 else x.stride(dim)


def _lists(keep: Tensor) -> Tensor:
    """Convert each row of the map to two halves: the number of kept tiles before each tile, then their indices."""
    lists = keep.new_empty(*keep.shape[:3], 2 * (keep.shape[3] + 1), dtype=torch.int32)
    block = triton.next_power_of_2(keep.shape[3] + 1)
    with torch.cuda.device_of(keep):
        list_kernel[(keep.shape[:3].numel(),)](keep.view(torch.uint8), lists, *keep.stride(), *keep.shape[1:], block)
    return lists


@triton.jit(do_not_specialize=["batch_step", "head_step", "row_step", "heads", "rows", "count"])
def list_kernel(keep, lists, batch_step, head_step, row_step, tile_step, heads, rows, count, BLOCK: tl.constexpr):
    program, tiles = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    keep += program // rows // heads * batch_step + program // rows % heads * head_step + program % rows * row_step
    kept = (tl.load(keep + tiles * tile_step, mask=tiles < count, other=0) != 0).to(tl.int32)
    before = tl.cumsum(kept, 0) - kept
    lists += program * 2 * (count + 1)
    tl.store(lists + tiles, before, mask=tiles <= count)
    tl.store(lists + count + 1 + before, tiles, mask=kept != 0)


# cached, because every block of a model asks for the same bounds and a copy to the GPU synchronises
@functools.lru_cache(maxsize=64)
def band_bounds(band: Band, rows: int, keys: int, device: torch.device) -> Tensor:
    """Return each row's first key and the end of its keys, as an int32 tensor of (1, 2, rows)."""
    starts, stops = torch.full((rows,), keys), torch.zeros(rows, dtype=torch.int64)
    for rect in band:
        span, own = slice(rect.rows.start, rect.rows.stop), torch.arange(rect.rows.start, rect.rows.stop)
        starts[span] = (own + rect.low).clamp_(min=rect.keys.start)
        stops[span] = (own + rect.high + 1).clamp_(max=rect.keys.stop)
    # A row that sees nothing takes the next row's start and the previous row's stop, so that neither ever decreases.
    bounds = torch.stack([starts.flip(0).cummin(0).values.flip(0), stops.cummax(0).values])
    return bounds[None].to(device, torch.int32)


def unmasked_first(key_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return an index into (batch, keys) that moves each row's unmasked keys to the front, keeping their order."""
    order = (~key_mask).to(torch.uint8).argsort(dim=1, stable=True)
    return torch.arange(len(order), device=order.device)[:, None], order
