# mypy: allow-untyped-defs
"""The forward kernel of `triton_int8`. It visits the same tiles as the exact kernel in `forward.py`.

q and k are int8 codes, with a scale for each token and head. v is float16, with one scale for each head.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..contract import Part, device_and_arch
from . import tiles
from .forward import LOG2_E, kept, visible
from .int8 import INTEGER_BIAS
from .loading import load_tile
from .traversal import Traversal, program_tile, step_tokens, steps_before, tile_list, token_range

INTEGER_BIAS_BITS = tl.constexpr(0x4B400000)
MAX_EXPONENT = tl.constexpr(2.0**22)
TINY = tl.constexpr(2.0**-105)


@triton.jit
def _scores(queries, keys, key_scales):
    """Return the products of the codes, times the keys' scales.

    The integer sum starts from the bits of INTEGER_BIAS, so it reads as a float with no conversion. One multiply-add
    then removes the bias and applies the scale. That is exact, since a scale has only 8 significant bits.
    """
    start = tl.full([queries.shape[0], keys.shape[0]], INTEGER_BIAS_BITS, tl.int32)
    biased = tl.dot(queries, keys.T, start, out_dtype=tl.int32).to(tl.float32, bitcast=True)
    return tl.fma(biased, key_scales[None, :], (key_scales * -INTEGER_BIAS)[None, :])


@triton.jit
def _softmax_step(acc, top, total, scores, values, row_scales, EDGE: tl.constexpr, HALF_SUMS: tl.constexpr):
    """Do one step of online softmax, in base 2. `top` and `scores` do not include `row_scales` yet."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    shift = tl.where(new_top == -float("inf"), 0.0, new_top) if EDGE else new_top
    # Past MAX_EXPONENT, the rounding error of `shift * factor` alone could overflow a weight. Float32 cannot resolve
    # such logits anyway, so they are scaled down to it.
    factor = tl.minimum(row_scales, MAX_EXPONENT.value / (tl.abs(shift) + TINY))
    weights = tl.exp2(scores * factor[:, None] - (shift * factor)[:, None])
    decay = tl.exp2((top - shift) * row_scales)
    if HALF_SUMS:
        acc = acc * decay[:, None] + tl.dot(weights.to(tl.float16), values, out_dtype=tl.float16).to(tl.float32)
    else:
        acc = tl.dot(weights.to(tl.float16), values, acc * decay[:, None])
    return acc, new_top, total * decay + tl.sum(weights, 1)


# fmt: off
@triton.jit(do_not_specialize=[*tiles.UNSPECIALIZED, "q_scale_batch", "q_scale_token", "q_scale_head"])
def int8_forward_kernel(
    q, k, v, key_mask, out, lse, out_batch, out_token, out_head, lse_batch, lse_head, lse_token, value_dim,
    q_scales, q_scale_batch, q_scale_token, q_scale_head, k_scales, k_scale_head, v_scales,
    bounds, bounds_batch, lists, list_batch, list_head, list_row, own_offset, other_offset, low, high,
    q_tokens, k_tokens, heads, group, scale, size_class,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, SIZE: tl.constexpr, RESUME: tl.constexpr, HALF_SUMS: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, SPECIALIZE: tl.constexpr,
):
    first, stop, map_row, rest = program_tile(q_tokens, own_offset, ROWS, SIZE)
    head, batch = rest % heads, rest // heads
    if bounds is not None:
        bounds += batch * bounds_batch
    lists, order = tile_list(lists, batch, head, map_row, list_batch, list_head, list_row)
    rows = first + tl.arange(0, ROWS)
    q_scales += batch.to(tl.int64) * q_scale_batch + head.to(tl.int64) * q_scale_head
    row_scales = tl.load(q_scales + rows.to(tl.int64) * q_scale_token, mask=rows < stop, other=1.0).to(tl.float32)
    row_scales *= scale * LOG2_E
    row_scales = tl.where(row_scales < TINY, TINY, row_scales)  # zero times a masked score would be NaN
    k_scales += (rest // group).to(tl.int64) * k_scale_head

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
    if key_mask is None and SIZE % KEYS == 0:
        clear = tl.minimum(steps_before(last_start, lists, other_offset, True, KEYS, SIZE), end)
        cleared = tl.minimum(tl.maximum(steps_before(first_stop, lists, other_offset, False, KEYS, SIZE), clear), end)
        # Triton prefetches the scales only in a loop that names its stages. A tile list takes half of them.
        STAGES: tl.constexpr = 5 if SIZE and not isinstance(k, tl.tensor_descriptor) else 3
        for step in tl.range(clear, cleared, num_stages=STAGES):
            start, _ = step_tokens(step, order, other_offset, k_tokens, KEYS, SIZE)
            keys = load_tile(k, batch, start, head // group, None, KEYS, DIM)
            scores = _scores(queries, keys, tl.load(k_scales + start + tl.arange(0, KEYS)))
            values = load_tile(v, batch, start, head // group, None, KEYS, VALUE_DIM)
            acc, top, total = _softmax_step(acc, top, total, scores, values, row_scales, False, HALF_SUMS)
    starts, stops = token_range(rows, bounds, q_tokens, k_tokens, low, high)
    for index in tl.range(begin, end - (cleared - clear)):
        step = tl.where(index < clear, index, index + cleared - clear)
        start, limit = step_tokens(step, order, other_offset, k_tokens, KEYS, SIZE)
        places = start + tl.arange(0, KEYS)
        keys = load_tile(k, batch, start, head // group, k_tokens, KEYS, DIM)
        scores = _scores(queries, keys, tl.load(k_scales + places, mask=places < k_tokens, other=0.0))
        seen = visible(starts, stops, start, limit, KEYS)
        if key_mask is not None:
            seen &= kept(key_mask, batch, places[None, :], k_tokens)
        values = load_tile(v, batch, start, head // group, k_tokens, KEYS, VALUE_DIM)
        scores = tl.where(seen, scores, -float("inf"))
        # These steps are few, and beside the mask a float16 sum would spill registers on sm120.
        acc, top, total = _softmax_step(acc, top, total, scores, values, row_scales, True, False)

    total = tl.where(total == 0.0, 1.0, total)  # a row that saw no key keeps out = 0 and lse = -inf
    own_lse = (top * row_scales + tl.log2(total)) / LOG2_E
    value_scale = tl.load(v_scales + rest // group).to(tl.float32)
    columns = tl.arange(0, VALUE_DIM)
    inside = (rows < stop)[:, None] & (columns < value_dim)[None, :]
    out += batch.to(tl.int64) * out_batch + head.to(tl.int64) * out_head + first.to(tl.int64) * out_token
    out += tl.arange(0, ROWS)[:, None] * out_token + columns[None, :]
    lse += batch.to(tl.int64) * lse_batch + head.to(tl.int64) * lse_head + rows * lse_token
    if RESUME:
        # The two results are weighted by the difference of their lse, so that no exponent is positive at any size.
        old_lse = tl.load(lse, mask=rows < stop, other=0.0)
        difference = tl.where(own_lse == old_lse, 0.0, own_lse) - tl.where(own_lse == old_lse, 0.0, old_lse)
        smaller = tl.exp2(-tl.abs(difference) * LOG2_E)
        own_share = tl.where(difference > 0, 1.0, smaller) / (1.0 + smaller)
        old_share = tl.where(difference > 0, smaller, 1.0) / (1.0 + smaller)
        own_share *= value_scale / total
        acc = acc * own_share[:, None] + tl.load(out, mask=inside, other=0.0) * old_share[:, None]
        result = tl.maximum(own_lse, old_lse) + tl.log2(1.0 + smaller) / LOG2_E
        tl.debug_barrier()  # several warps may read a row's lse, and one of them overwrites it
    else:
        acc *= (value_scale / total)[:, None]
        result = own_lse
    if out.dtype.element_ty == tl.float16:  # a value near float16's largest may have been rounded past it
        acc = tl.where(tl.abs(acc) > 65504.0, tl.where(acc > 0, 65504.0, -65504.0), acc)
    acc = tl.where((row_scales < float("inf"))[:, None], acc, float("nan"))  # the minimum above hides a NaN in q
    tl.store(out, acc.to(out.dtype.element_ty), mask=inside)
    tl.store(lse, result, mask=rows < stop)
# fmt: on


_tuned = tiles.autotune(tiles.INT8, tiles.INT8_LISTED, restore_value=["out", "lse"])(int8_forward_kernel)


def sums_in_half(device: torch.device) -> bool:
    """Return whether to sum each tile's weights times values in float16, which GeForce cards do at twice the rate."""
    return device_and_arch(device)[1] in (86, 89, 120, 121)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    traversal: Traversal,
    scale: float,
    scales: tuple[Tensor, Tensor, Tensor],
    into: Part,
    resume: bool,
) -> None:
    """Launch the kernel, which writes `(out, lse)` to `into`. With `resume` it merges with what is there."""
    (batch, _, heads, dim), (out, lse), (q_scales, k_scales, v_scales) = q.shape, into, scales
    # The main loop reads the keys' scales in aligned runs of tokens.
    keys = k.shape[1]
    by_head = lse.new_empty(batch, k.shape[2], keys + -keys % 16)
    by_head[:, :, :keys] = k_scales.squeeze(3).transpose(1, 2)
    strides = ("out_batch", "out_token", "out_head", "lse_batch", "lse_head", "lse_token")
    strides += ("q_scale_batch", "q_scale_token", "q_scale_head")  # type: ignore[assignment]
    arguments = tiles.shared_arguments(q, k, v, key_mask, traversal, scale)
    arguments["DIM"] = max(32, triton.next_power_of_2(dim))  # the depth of one int8 matrix instruction
    with torch.cuda.device_of(q):
        _tuned[lambda meta: (traversal.programs(meta["ROWS"]) * heads * batch,)](
            **arguments,
            **traversal.arguments(),
            **dict(zip(strides, (*out.stride()[:3], *lse.stride(), *q_scales.stride()[:3]))),
            q_scales=q_scales,
            k_scales=by_head,
            k_scale_head=by_head.shape[2],
            v_scales=v_scales.contiguous(),
            out=out,
            lse=lse,
            value_dim=out.shape[3],
            RESUME=resume,
            HALF_SUMS=sums_in_half(q.device),
        )
