"""Operators for sparse attention in which a dropped tile of keys still counts, by its mean key and its mean value.

Tensors are (batch, tokens, heads, dim), or have tiles in place of tokens. They are for inference only.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..contract import NATIVE_TILE as TILE
from ..contract import Part, accumulation_dtype
from .operators import KernelWithFallback, define_op, seeded_randn, triton_supports


class TileMeans(NamedTuple):
    """The mean key and the mean value of each tile of a sequence of this many `tokens`. Its last tile may be short."""

    k: Tensor
    v: Tensor
    tokens: int


def order_and_average(x: Tensor, scales: Tensor | None, order: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return `x[:, order]`, and the mean of each of its tiles. For codes, the means are those of `x * scales`."""
    batch, tokens, heads, dim = x.shape
    ordered = None if order is None else x.new_empty(x.shape)
    means = x.new_empty(batch, math.ceil(tokens / TILE), heads, dim, dtype=accumulation_dtype(x.dtype))
    scales = None if scales is None else scales.expand(batch, tokens, heads, 1)
    (_average_tiles if triton_supports(x) else average_tiles)(x, scales, order, ordered, means)
    return x if ordered is None else ordered, means


def with_dropped_tiles(
    part: Part, q: Tensor, q_scales: Tensor | None, means: TileMeans, keep: Tensor, scale: float, order: Tensor | None
) -> Tensor:
    """Merge attention to the kept tiles with one more partial result: attention to the means of all the others.

    A mean stands for as many keys as its tile has. Row `i` of the output is written to row `order[i]`.
    """
    out, lse = part
    result = out.new_empty(out.shape)
    function = _attend_to_means if triton_supports(out) else attend_to_means
    function(
        q, q_scales, means.k.to(out.dtype), means.v.to(out.dtype), keep, out, lse, order, result, means.tokens, scale
    )
    return result


def average_tiles(
    x: Tensor, scales: Tensor | None, order: Tensor | None, ordered: Tensor | None, means: Tensor
) -> None:
    if order is not None and ordered is not None:
        x = ordered.copy_(x[:, order])
        scales = None if scales is None else scales[:, order]
    values = x.to(means.dtype) if scales is None else x * scales.to(means.dtype)
    tiles = F.pad(values, (0, 0, 0, 0, 0, -x.shape[1] % TILE)).unflatten(1, (means.shape[1], TILE))
    means.copy_(tiles.sum(2) / _tile_lengths(x.shape[1], means)[:, None, None])


def attend_to_means(
    q: Tensor,
    q_scales: Tensor | None,
    k_means: Tensor,
    v_means: Tensor,
    keep: Tensor,
    out: Tensor,
    lse: Tensor,
    order: Tensor | None,
    result: Tensor,
    tokens: int,
    scale: float,
) -> None:
    queries = q.to(lse.dtype) if q_scales is None else q * q_scales.to(lse.dtype)
    log_lengths = _tile_lengths(tokens, lse).log()
    for head in range(q.shape[2]):  # one at a time, so that the scores stay small
        with torch.autocast(q.device.type, enabled=False):
            scores = queries[:, :, head] @ k_means[:, :, head].to(lse.dtype).mT * scale + log_lengths
            scores.masked_fill_(keep[:, head].repeat_interleave(TILE, 1)[:, : q.shape[1]], -math.inf)
            weights = torch.cat([lse[:, head, :, None], scores], 2).softmax(2)
            merged = weights[..., :1] * out[:, :, head] + weights[..., 1:] @ v_means[:, :, head].to(lse.dtype)
        result[:, slice(None) if order is None else order, head] = merged.to(result.dtype)


def _tile_lengths(tokens: int, like: Tensor) -> Tensor:
    return (tokens - torch.arange(0, tokens, TILE, device=like.device)).clamp_(max=TILE).to(like.dtype)


_SAMPLE_TOKENS = TILE + 37


def _sample_tokens(x: Tensor, scales: Tensor | None, order: Tensor | None) -> tuple[Any, ...]:
    values = seeded_randn(x.new_empty(0, dtype=torch.float32), 1, _SAMPLE_TOKENS, 2, x.shape[3])
    values = (values if x.is_floating_point() else 20 * values).to(x.dtype)
    scales = None if scales is None else seeded_randn(scales, 1, _SAMPLE_TOKENS, 2, 1, seed=1).abs() / 20
    return values, scales, None if order is None else torch.arange(_SAMPLE_TOKENS, device=x.device).flip(0)


def _average_sample(x: Tensor, scales: Tensor | None, order: Tensor | None, _: Any, means: Tensor) -> tuple[Any, ...]:
    x, scales, order = _sample_tokens(x, scales, order)
    return x, scales, order, None if order is None else torch.zeros_like(x), means.new_zeros(1, 2, *x.shape[2:])


def _attend_sample(*args: Any) -> tuple[Any, ...]:
    q, q_scales, k_means, v_means, _, out, lse, order, *_ = args
    q, q_scales, order = _sample_tokens(q, q_scales, order)
    k_means, v_means = (seeded_randn(x, 1, 5, 2, x.shape[3], seed=2 + n) for n, x in enumerate((k_means, v_means)))
    keep = seeded_randn(lse, 1, 2, 2, 5, seed=4) > 0
    out, lse = seeded_randn(out, *q.shape[:3], out.shape[3], seed=5), seeded_randn(lse, 1, 2, q.shape[1], seed=6) + 6
    return q, q_scales, k_means, v_means, keep, out, lse, order, torch.zeros_like(out), 4 * TILE + 9, 0.1


_average_tiles = define_op(
    "average_tiles(Tensor x, Tensor? scales, Tensor? order, Tensor(a!)? ordered, Tensor(b!) means) -> ()",
    KernelWithFallback("tile_means", average_tiles, _average_sample),
    lambda *_: None,
)
_attend_to_means = define_op(
    "attend_to_means(Tensor q, Tensor? q_scales, Tensor k_means, Tensor v_means, Tensor keep, Tensor out, Tensor lse, "
    "Tensor? order, Tensor(a!) result, int tokens, float scale) -> ()",
    KernelWithFallback("tile_means", attend_to_means, _attend_sample),
    lambda *_: None,
)
