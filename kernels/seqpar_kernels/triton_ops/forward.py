# mypy: allow-untyped-defs
"""The forward kernel of flash attention. Each program takes a tile of one head's queries and loops over the keys."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..contract import Part
from . import tiles
from .loading import load_tile
from .traversal import Traversal, program_tile, step_tokens, steps_before, tile_list, token_range

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def dot(a, b, acc):
    # Three TF32 products keep float32's accuracy on tensor cores. Half precision ignores the setting.
    return tl.dot(a, b, acc, input_precision="tf32x3")


@triton.jit
def visible(starts, stops, start, limit, STEP: tl.constexpr):
    """Return a mask of (the program's tokens, STEP): which tokens of this step lie in each one's [start, stop)."""
    places = tl.arange(0, STEP)[None, :]
    return ((starts - start)[:, None] <= places) & (places < (tl.minimum(stops, limit) - start)[:, None])


@triton.jit
def kept(key_mask, batch, keys, k_tokens):
    return tl.load(key_mask + batch.to(tl.int64) * k_tokens + keys, mask=keys < k_tokens, other=0) != 0


@triton.jit
def _softmax_step(acc, top, total, scores, values, scale, EDGE: tl.constexpr):
    """Do one step of online softmax, in base 2. A row may have seen no key so far only if EDGE is set."""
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
    first, stop, map_row, rest = program_tile(q_tokens, own_offset, ROWS, SIZE)
    head, batch = rest % heads, rest // heads
    if bounds is not None:
        bounds += batch * bounds_batch
    lists, order = tile_list(lists, batch, head, map_row, list_batch, list_head, list_row)
    scale *= LOG2_E

    # In the steps from `clear` to `cleared`, every row sees every key. Only the steps on either side apply a mask.
    first_start, first_stop = token_range(first, bounds, q_tokens, k_tokens, low, high)
    last_start, last_stop = token_range(stop - 1, bounds, q_tokens, k_tokens, low, high)
    begin = steps_before(first_start, lists, other_offset, False, KEYS, SIZE)
    end = tl.maximum(steps_before(last_stop, lists, other_offset, True, KEYS, SIZE), begin)
    end = tl.where(first < stop, end, begin)
    queries = load_tile(q, batch, first, head, q_tokens, ROWS, DIM)
    acc = tl.zeros([ROWS, VALUE_DIM], tl.float32)
    top = tl.full([ROWS], -float("inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    clear, cleared = end, end
    # Triton cannot warp-specialise a loop whose accumulator is carried into another loop.
    if key_mask is None and not SPECIALIZE and SIZE % KEYS == 0:
        clear = tl.minimum(steps_before(last_start, lists, other_offset, True, KEYS, SIZE), end)
        cleared = tl.minimum(tl.maximum(steps_before(first_stop, lists, other_offset, False, KEYS, SIZE), clear), end)
        # Triton divides a loop's pipeline stages between reading the tile list and reading the tile itself. With
        # pointer loads, k and v need five stages to get two buffers each, so that a load overlaps the previous step.
        STAGES: tl.constexpr = 5 if SIZE and not isinstance(k, tl.tensor_descriptor) else None
        for step in tl.range(clear, cleared, num_stages=STAGES):
            start, _ = step_tokens(step, order, other_offset, k_tokens, KEYS, SIZE)
            scores = dot(queries, load_tile(k, batch, start, head // group, None, KEYS, DIM).T, None)
            values = load_tile(v, batch, start, head // group, None, KEYS, VALUE_DIM)
            acc, top, total = _softmax_step(acc, top, total, scores, values, scale, False)
    rows = first + tl.arange(0, ROWS)
    starts, stops = token_range(rows, bounds, q_tokens, k_tokens, low, high)
    for index in tl.range(begin, end - (cleared - clear), warp_specialize=SPECIALIZE):
        step = index if SPECIALIZE else tl.where(index < clear, index, index + cleared - clear)
        start, limit = step_tokens(step, order, other_offset, k_tokens, KEYS, SIZE)
        scores = dot(queries, load_tile(k, batch, start, head // group, k_tokens, KEYS, DIM).T, None)
        seen = visible(starts, stops, start, limit, KEYS)
        if key_mask is not None:
            seen &= kept(key_mask, batch, start + tl.arange(0, KEYS)[None, :], k_tokens)
        values = load_tile(v, batch, start, head // group, k_tokens, KEYS, VALUE_DIM)
        acc, top, total = _softmax_step(acc, top, total, tl.where(seen, scores, -float("inf")), values, scale, True)

    columns = tl.arange(0, VALUE_DIM)
    inside = (rows < stop)[:, None] & (columns < value_dim)[None, :]
    out += batch.to(tl.int64) * out_batch + head.to(tl.int64) * out_head + first.to(tl.int64) * out_token
    out += tl.arange(0, ROWS)[:, None] * out_token + columns[None, :]
    lse += batch.to(tl.int64) * lse_batch + head.to(tl.int64) * lse_head + rows * lse_token
    if RESUME:
        # The running result is a softmax state whose denominator is 1. It is merged here and not before the loops,
        # where its addresses would occupy registers.
        old_top = tl.load(lse, mask=rows < stop, other=0.0) * LOG2_E
        new_top = tl.maximum(top, old_top)
        shift = tl.where(new_top == -float("inf"), 0.0, new_top)
        decay, old_total = tl.exp2(top - shift), tl.exp2(old_top - shift)
        acc = acc * decay[:, None] + tl.load(out, mask=inside, other=0.0) * old_total[:, None]
        top, total = new_top, total * decay + old_total
        tl.debug_barrier()  # several warps may read a row's lse, and one of them overwrites it
    total = tl.where(total == 0.0, 1.0, total)  # a row that saw no key keeps out = 0 and lse = -inf
    tl.store(out, (acc * (1.0 / total)[:, None]).to(out.dtype.element_ty), mask=inside)
    tl.store(lse, (top + tl.log2(total)) / LOG2_E, mask=rows < stop)
# fmt: on


_tuned = tiles.autotune(tiles.FORWARD, tiles.LISTED, restore_value=["out", "lse"])(forward_kernel)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    traversal: Traversal,
    scale: float,
    into: Part,
    resume: bool,
) -> None:
    """Launch the forward kernel, which writes `(out, lse)` to `into`. With `resume` it merges with what is there."""
    (batch, _, heads, _), (out, lse) = q.shape, into
    strides = ("out_batch", "out_token", "out_head", "lse_batch", "lse_head", "lse_token")
    with torch.cuda.device_of(q):
        _tuned[lambda meta: (traversal.programs(meta["ROWS"]) * heads * batch,)](
            **tiles.shared_arguments(q, k, v, key_mask, traversal, scale),
            **traversal.arguments(),
            **dict(zip(strides, (*out.stride()[:3], *lse.stride()))),
            out=out,
            lse=lse,
            value_dim=out.shape[3],
            RESUME=resume,
        )
