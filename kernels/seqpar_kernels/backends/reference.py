"""Attention in plain torch, which supports every call. It takes a block of queries at a time to keep memory linear."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..backend import Backend, Capabilities, Kernels
from ..contract import Grads, Part, accumulation_dtype

_QUERIES_PER_BLOCK = 128


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2).to(accumulation_dtype(x.dtype)) for x in tensors]


def _scores(
    q: Tensor, k: Tensor, scale: float, causal: bool, key_mask: Tensor | None
) -> Iterator[tuple[slice, Tensor]]:
    """Yield each block of rows with its masked scores, of shape (batch, heads, rows, keys)."""
    causal_offset = k.shape[2] - q.shape[2]
    for start in range(0, q.shape[2], _QUERIES_PER_BLOCK):
        rows = slice(start, start + _QUERIES_PER_BLOCK)
        scores = (q[:, :, rows] @ k.mT).mul_(scale)
        if causal:
            scores.masked_fill_(
                torch.ones_like(scores[0, 0], dtype=torch.bool).triu(start + causal_offset + 1), -math.inf
            )
        if key_mask is not None:
            # A mask of (batch, queries, keys) is used where a pattern covers only a part of a block.
            seen = key_mask[:, None] if key_mask.ndim == 2 else key_mask[:, rows]
            scores.masked_fill_(~seen[:, None], -math.inf)
        yield rows, scores


def forward(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, key_mask: Tensor | None) -> Part:
    dtype = q.dtype
    q, k, v = _heads_first(q, k, v)
    out, lse = q.new_empty(*q.shape[:3], v.shape[3]), q.new_empty(q.shape[:3])
    with torch.autocast(q.device.type, enabled=False):
        for rows, scores in _scores(q, k, scale, causal, key_mask):
            out[:, :, rows], lse[:, :, rows] = scores.softmax(3) @ v, scores.logsumexp(3)
    return out.transpose(1, 2).to(dtype), lse


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    scale: float,
    causal: bool,
    key_mask: Tensor | None,
) -> Grads:
    dout, q, k, v, out = _heads_first(dout, q, k, v, out)
    dq, dk, dv = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
    delta = (dout * out).sum(3, keepdim=True)
    with torch.autocast(q.device.type, enabled=False):
        for rows, scores in _scores(q, k, scale, causal, key_mask):
            weights = (scores - lse[:, :, rows, None]).exp()
            dscores = weights * (dout[:, :, rows] @ v.mT - delta[:, :, rows]) * scale
            dq[:, :, rows] = dscores @ k
            dk += dscores.mT @ q[:, :, rows]
            dv += weights.mT @ dout[:, :, rows]
    return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)


BACKEND = Backend(
    "reference",
    Capabilities(causal="bottom-right", key_mask=True, causal_with_mask=True, any_value_dim=True),
    lambda: Kernels(forward, backward),
    last_resort=True,
)
