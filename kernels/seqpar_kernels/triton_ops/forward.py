# mypy: allow-untyped-defs
"""Flash attention, forward. One program takes a tile of rows of one head and walks the keys."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..contract import Part
from . import tiles
from .loading import load_tile
from .walk import Walk, list_of, locate, own_tile, reach, steps_before

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def dot(a, b, acc):
    # Three TF32 products keep float32's accuracy on tensor cores. Half precision ignores the setting.
    return tl.dot(a, b, acc, input_precision="tf32x3")


@triton.jit
def visible(starts, stops, start, limit, STEP: tl.constexpr):
    """(own tokens, STEP): which of a step's tokens lie in each own token's run."""
    places = tl.arange(0, STEP)[None, :]
    return ((starts - start)[:, None] <= places) & (places < (tl.minimum(stops, limit) - start)[:, None])


@triton.jit
def kept(key_mask, batch, keys, k_tokens):
    return tl.load(key_mask + batch.to(tl.int64) * k_tokens + keys, mask=keys < k_tokens, other=0) != 0


@triton.jit
def _absorb(acc, top, total, scores, values, scale, EDGE: tl.constexpr):
    """One step of online softmax, in base 2. Only at an EDGE may a row have seen no key."""
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    shift = tl.where(new_top == -float("inf"), 0.0, new_top) if EDGE else new_top
    weights = tl.exp2(scores * scale - shift[:, None])
    decay = tl.exp2(top - shift)
    acc = dot(weights.to(values.dtype), values, acc * decay[:, None])
    return acc, new_top, total * decay + tl.sum(weights, 1)


# fmt: off
@triton.jit(do_not_specialize=tiles.UNSPECIALIZED)
def forward_kernel(
    q, k, v, key_mask, out, lse, out_batch, out_token, out_head, lse_batch, lse_head, lse_token, value_dim,
    bounds, bounds_batch, lists, list_batch, list_head, list_row, own_offset, other_offset, low, high,
    q_tokens, k_tokens, heads, group, scale, size_class,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, SIZE: tl.constexpr, RESUME: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, SPECIALIZE: tl.constexpr,
):
    first, stop, map_row, rest = own_tile(q_tokens, own_offset, ROWS, SIZE)
    head, batch = rest % heads, rest // heads
    if bounds is not None:
        bounds += batch * bounds_batch
    lists, order = list_of(lists, batch, head, map_row, list_batch, list_head, list_row)
    scale *= LOG2_E

    # Between `clear` and `cleared`, every row sees every key. Only the steps on either side pay for masking.
    first_start, first_stop = reach(first, bounds, q_tokens, k_tokens, low, high)
    last_start, last_stop = reach(stop - 1, bounds, q_tokens, k_tokens, low, high)
    begin = steps_before(first_start, lists, other_offset, False, KEYS, SIZE)
    end = tl.maximum(steps_before(last_stop, lists, other_offset, True, KEYS, SIZE), begin)
    end = tl.where(first < stop, end, begin)
    queries = load_tile(q, batch, first, head, q_tokens, ROWS, DIM)
    acc = tl.zeros([ROWS, VALUE_DIM], tl.float32)
    top = tl.full([ROWS], -float("inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    clear, cleared = end, end
    # Triton cannot specialise a loop whose accumulator goes on into another.
    if key_mask is None and not SPECIALIZE and SIZE % KEYS == 0:
        clear = tl.minimum(steps_before(last_start, lists, other_offset, True, KEYS, SIZE), end)
        cleared = tl.minimum(tl.maximum(steps_before(first_stop, lists, other_offset, False, KEYS, SIZE), clear), end)
        # Triton divides a loop's stages between reading the list and reading the tile that it names. With pointers,
        # it takes five to give k and v the two buffers each that let a load overlap the step before it.
        STAGES: tl.constexpr = 5 if SIZE and not isinstance(k, tl.tensor_descriptor) else None
        for step in tl.range(clear, cleared, num_stages=STAGES):
            start, _ = locate(step, order, other_offset, k_tokens, KEYS, SIZE)
            scores = dot(queries, load_tile(k, batch, start, head // group, None, KEYS, DIM).T, None)
            values = load_tile(v, batch, start, head // group, None, KEYS, VALUE_DIM)
            acc, top, total = _absorb(acc, top, total, scores, values, scale, False)
    rows = first + tl.arange(0, ROWS)
    starts, stops = reach(rows, bounds, q_tokens, k_tokens, low, high)
    for index in tl.range(begin, end - (cleared - clear), warp_specialize=SPECIALIZE):
        step = index if SPECIALIZE else tl.where(index < clear, index, index + cleared - clear)
        start, limit = locate(step, order, other_offset, k_tokens, KEYS, SIZE)
        scores = dot(queries, load_tile(k, batch, start, head // group, k_tokens, KEYS, DIM).T, None)
        seen = visible(starts, stops, start, limit, KEYS)
        if key_mask is not None:
            seen &= kept(key_mask, batch, start + tl.arange(0, KEYS)[None, :], k_tokens)
        values = load_tile(v, batch, start, head // group, k_tokens, KEYS, VALUE_DIM)
        acc, top, total = _absorb(acc, top, total, tl.where(seen, scores, -float("inf")), values, scale, True)

    columns = tl.arange(0, VALUE_DIM)
    inside = (rows < stop)[:, None] & (columns < value_dim)[None, :]
    out += batch.to(tl.int64) * out_batch + head.to(tl.int64) * out_head + first.to(tl.int64) * out_token
    out += tl.arange(0, ROWS)[:, None] * out_token + columns[None, :]
    lse += batch.to(tl.int64) * lse_batch + head.to(tl.int64) * lse_head + rows * lse_token
    if RESUME:
        # The running part is a softmax state whose denominator is 1. It joins here, not before the walk, where its
        # addresses would hold on to registers.
        old_top = tl.load(lse, mask=rows < stop, other=0.0) * LOG2_E
        new_top = tl.maximum(top, old_top)
        shift = tl.where(new_top == -float("inf"), 0.0, new_top)
        decay, old_total = tl.exp2(top - shift), tl.exp2(old_top - shift)
        acc = acc * decay[:, None] + tl.load(out, mask=inside, other=0.0) * old_total[:, None]
        top, total = new_top, total * decay + old_total
        tl.debug_barrier()  # several warps may read a row's lse, and one of them overwrites it
    total = tl.where(total == 0.0, 1.0, total)  # no key seen: out stays 0 and lse -inf
    tl.store(out, (acc * (1.0 / total)[:, None]).to(out.dtype.element_ty), mask=inside)
    tl.store(lse, (top + tl.log2(total)) / LOG2_E, mask=rows < stop)
# fmt: on


_tuned = tiles.autotune(tiles.FORWARD, tiles.LISTED, restore_value=["out", "lse"])(forward_kernel)


def attend(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, walk: Walk, scale: float, into: Part, resume: bool
) -> None:
    (batch, _, heads, _), (out, lse) = q.shape, into
    strides = ("out_batch", "out_token", "out_head", "lse_batch", "lse_head", "lse_token")
    with torch.cuda.device_of(q):
        _tuned[lambda meta: (walk.programs(meta["ROWS"]) * heads * batch,)](
            **tiles.shared_arguments(q, k, v, key_mask, walk, scale),
            **walk.arguments(),
            **dict(zip(strides, (*out.stride()[:3], *lse.stride()))),
            out=out,
            lse=lse,
            value_dim=out.shape[3],
            RESUME=resume,
        )
