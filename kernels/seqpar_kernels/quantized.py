"""Attention on inputs that are rounded to int8, for the `triton_int8` backend and for the int8 wire.

Keys are centred before they are rounded, because trained models add a large common vector to them, which would use up
the codes' range. Subtracting one mean from all keys shifts each query's scores by a constant. So the softmax does not
change, and partial results merge as usual. Only `lse` and the sinks need the shift back, once, at the end.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .contract import AttentionInputs, Part
from .fused import int8
from .fused.int8 import Quantized
from .merging import Merger, finish


def key_mean(k: Tensor, key_mask: Tensor | None, sum_ranks: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
    """Return the mean of the unmasked keys, as float32 (batch, heads, dim). `sum_ranks` adds up the ranks' shards."""
    batch, tokens, heads, dim = k.shape
    if key_mask is None:
        counts = k.new_full((batch, 1), tokens, dtype=torch.float32)
    else:
        k, counts = k.masked_fill(~key_mask[:, :, None, None], 0), key_mask.sum(1, keepdim=True, dtype=torch.float32)
    totals = sum_ranks(torch.cat([k.sum(1, dtype=torch.float32).flatten(1), counts], 1))
    return (totals[:, :-1] / totals[:, -1:].clamp(min=1)).view(batch, heads, dim)


def quantize_inputs(inputs: AttentionInputs, mean: Tensor) -> tuple[Quantized, Quantized, Quantized]:
    """Round q, the centred k, and v. Masked keys and their values become zeros."""
    q, k, v, key_mask, *_ = inputs
    return int8.quantize(q), int8.quantize(k, mean, key_mask), int8.quantize(v, None, key_mask)


def widen_values(v: Quantized) -> tuple[Tensor, Tensor]:
    """Return v as the int8 kernel takes it: in float16, and the scale of each head, of (batch, 1, heads, 1).

    That scale is a power of two which brings the head's largest value under 256. Values beyond float16's range then
    fit, and so does their sum over a tile of 128 keys.
    """
    batch, tokens, heads, _ = v.codes.shape
    largest = v.scales.amax(1, keepdim=True) if tokens else v.scales.new_ones(batch, 1, heads, 1)
    power = (largest.view(torch.int16) & 0x7F80).view(int8.SCALE_DTYPE)
    return int8.dequantize(Quantized(v.codes, v.scales / power), torch.float16), power


def undo_centring(part: Part, inputs: AttentionInputs, mean: Tensor, scale: float) -> Part:
    """Turn attention to the centred keys into the call's result: shift `lse` back, and then merge the sinks."""
    (out, lse), merger = part, Merger(inputs.q, inputs.v)
    merger.add((out, torch.add(lse, int8.scores_of_mean(inputs.q, mean), alpha=scale)))
    return finish(merger, inputs.q.dtype, inputs.sinks)
