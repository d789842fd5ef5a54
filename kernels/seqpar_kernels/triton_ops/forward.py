# mypy: allow-untyped-defs
"""Flash attention, forward. One program takes a tile of rows of one head and walks the keys."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..contract import Part
from . import tiles

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def load_tile(source, batch, start, head, TOKENS: tl.constexpr, DIM: tl.constexpr):
    return source.load([batch, start, head, 0]).reshape(TOKENS, DIM)


@triton.jit
def dot(a, b, acc):
    # Three TF32 products keep float32's accuracy on tensor cores. Half precision ignores the setting.
    return tl.dot(a, b, acc, input_precision="tf32x3")


@triton.jit
def visible(rows, keys, key_mask, batch, k_tokens, diagonal, MASKED: tl.constexpr):
    """Which keys each row sees; `rows` and `keys` broadcast against each other."""
    present = keys < k_tokens
    if MASKED:
        present = tl.load(key_mask + batch.to(tl.int64) * k_tokens + keys, mask=present, other=0) != 0
    return present & (keys <= rows + diagonal)


# fmt: off
@triton.jit
def _walk(
    acc, top, total, queries, k, v, key_mask, batch, kv_head, rows, begin, end, k_tokens, diagonal, scale,
    KEYS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    EDGE: tl.constexpr, MASKED: tl.constexpr, SPECIALIZE: tl.constexpr,
):
    """Online softmax in base 2 over the keys [begin, end). Only EDGE tiles pay for masking."""
    for start in tl.range(begin, end, KEYS, warp_specialize=SPECIALIZE):
        scores = dot(queries, load_tile(k, batch, start, kv_head, KEYS, DIM).T, None)
        if EDGE:
            keys = start + tl.arange(0, KEYS)
            seen = visible(rows[:, None], keys[None, :], key_mask, batch, k_tokens, diagonal, MASKED)
            scores = tl.where(seen, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        shift = tl.where(new_top == -float("inf"), 0.0, new_top) if EDGE else new_top
        weights = tl.exp2(scores * scale - shift[:, None])
        decay = tl.exp2(top - shift)
        values = load_tile(v, batch, start, kv_head, KEYS, VALUE_DIM)
        acc = dot(weights.to(values.dtype), values, acc * decay[:, None])
        total = total * decay + tl.sum(weights, 1)
        top = new_top
    return acc, top, total


@triton.jit(do_not_specialize=tiles.UNSPECIALIZED)
def forward_kernel(
    q, k, v, key_mask, out, lse,
    out_batch, out_token, out_head, lse_batch, lse_head, lse_token, value_dim,
    q_tokens, k_tokens, heads, group, diagonal, scale, size_class,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, MASKED: tl.constexpr, RESUME: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, SPECIALIZE: tl.constexpr,
):
    # One grid axis, since the others stop at 65,535. Tiles of a head are neighbours and share its keys in L2.
    row_tiles = tl.cdiv(q_tokens, ROWS)
    first = tl.program_id(0) % row_tiles * ROWS
    head = tl.program_id(0) // row_tiles % heads
    batch = tl.program_id(0) // row_tiles // heads
    rows = first + tl.arange(0, ROWS)
    queries = load_tile(q, batch, first, head, ROWS, DIM)
    acc = tl.zeros([ROWS, VALUE_DIM], tl.float32)
    top = tl.full([ROWS], -float("inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    end = tl.minimum(first + ROWS + diagonal, k_tokens)
    if MASKED or SPECIALIZE:  # Triton cannot specialise a loop whose accumulator goes on into another
        acc, top, total = _walk(
            acc, top, total, queries, k, v, key_mask, batch, head // group, rows, 0, end,
            k_tokens, diagonal, scale * LOG2_E, KEYS, DIM, VALUE_DIM, True, MASKED, SPECIALIZE,
        )
    else:
        clear = tl.minimum(first + diagonal + 1, k_tokens) // KEYS * KEYS  # every row sees every key before this
        acc, top, total = _walk(
            acc, top, total, queries, k, v, key_mask, batch, head // group, rows, 0, clear,
            k_tokens, diagonal, scale * LOG2_E, KEYS, DIM, VALUE_DIM, False, False, False,
        )
        acc, top, total = _walk(
            acc, top, total, queries, k, v, key_mask, batch, head // group, rows, clear, end,
            k_tokens, diagonal, scale * LOG2_E, KEYS, DIM, VALUE_DIM, True, False, False,
        )

    columns = tl.arange(0, VALUE_DIM)
    inside = (rows < q_tokens)[:, None] & (columns < value_dim)[None, :]
    out += batch.to(tl.int64) * out_batch + head.to(tl.int64) * out_head + first.to(tl.int64) * out_token
    out += tl.arange(0, ROWS)[:, None] * out_token + columns[None, :]
    lse += batch.to(tl.int64) * lse_batch + head.to(tl.int64) * lse_head + rows * lse_token
    if RESUME:
        # The running part is a softmax state whose denominator is 1. It joins here, not before the walk, where its
        # addresses would hold on to registers.
        old_top = tl.load(lse, mask=rows < q_tokens, other=0.0) * LOG2_E
        new_top = tl.maximum(top, old_top)
        shift = tl.where(new_top == -float("inf"), 0.0, new_top)
        decay, old_total = tl.exp2(top - shift), tl.exp2(old_top - shift)
        acc = acc * decay[:, None] + tl.load(out, mask=inside, other=0.0) * old_total[:, None]
        top, total = new_top, total * decay + old_total
        tl.debug_barrier()  # several warps may read a row's lse, and one of them overwrites it
    total = tl.where(total == 0.0, 1.0, total)  # no key seen: out stays 0 and lse -inf
    tl.store(out, (acc * (1.0 / total)[:, None]).to(out.dtype.element_ty), mask=inside)
    tl.store(lse, (top + tl.log2(total)) / LOG2_E, mask=rows < q_tokens)
# fmt: on


_tuned = tiles.autotune(tiles.FORWARD, restore_value=["out", "lse"])(forward_kernel)


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, key_mask: Tensor | None, running: Part | None = None
) -> Part:
    batch, tokens, heads, _ = q.shape
    out, lse = running or (
        q.new_empty(batch, tokens, heads, v.shape[3]),
        q.new_empty(batch, heads, tokens, dtype=torch.float32),
    )
    strides = ("out_batch", "out_token", "out_head", "lse_batch", "lse_head", "lse_token")
    with torch.cuda.device_of(q):
        _tuned[lambda meta: (triton.cdiv(tokens, meta["ROWS"]) * heads * batch,)](
            **tiles.shared_arguments(q, k, v, scale, causal, key_mask),
            **dict(zip(strides, (*out.stride()[:3], *lse.stride()))),
            out=out,
            lse=lse,
            value_dim=out.shape[3],
            RESUME=running is not None,
        )
    return out, lse
