"""The algebra of parts: online-softmax merges, and sinks as one more part."""

import functools
import math

import torch
from torch import Tensor

from .contract import Part, Upstream, show, wide
from .errors import UsageError
from .optional import triton_op


def merge(*parts: Part) -> Part:
    """Attention over the union of disjoint sets of keys, from each set's `(out, lse)`.

    Sums in float32 and casts once, to the widest dtype among the parts. Differentiable.
    """
    _check_parts(parts)
    dtype = functools.reduce(torch.promote_types, (out.dtype for out, _ in parts))
    lses = torch.stack([lse.to(wide(dtype)) for _, lse in parts])
    top = lses.detach().amax(0)
    unseen = top == -math.inf
    weights = (lses - top.masked_fill(unseen, 0)).exp()
    total = weights.sum(0).masked_fill(unseen, 1)
    terms = (
        out.masked_fill(per_row(lse == -math.inf), 0) * per_row(weight / total)
        for (out, lse), weight in zip(parts, weights)
    )
    return functools.reduce(torch.add, terms).to(dtype), top + total.log()


def _check_parts(parts: tuple[Part, ...]) -> None:
    if not parts:
        raise UsageError("parts: merge needs at least one (out, lse) pair")
    for index, part in enumerate(parts):
        # A bare tensor of batch 2 would unpack without complaint.
        if not (isinstance(part, tuple | list) and len(part) == 2 and all(isinstance(x, Tensor) for x in part)):
            raise UsageError(f"parts[{index}] must be an (out, lse) pair of tensors, got {show(part)}")
        (out, lse), first = part, parts[0][0]
        if out.ndim != 4 or out.shape != first.shape:
            raise UsageError(f"parts[{index}]: each out must be the same (batch, tokens, heads, dim), got {show(out)}")
        if lse.shape != (out.shape[0], out.shape[2], out.shape[1]):
            raise UsageError(f"parts[{index}]: lse must be (batch, heads, tokens), got {show(lse)} for {show(out)}")
        if out.device != first.device or lse.device != first.device:
            raise UsageError(f"parts[{index}] is not on device {first.device}, where the first out is")


def per_row(x: Tensor) -> Tensor:
    """(batch, heads, tokens) as (batch, tokens, heads, 1), to broadcast against out."""
    return x.transpose(1, 2).unsqueeze(3)


def nothing(q: Tensor, v: Tensor) -> Part:
    """The part for no keys at all."""
    batch, tokens, heads, _ = q.shape
    dtype = wide(q.dtype)
    out = q.new_zeros(batch, tokens, heads, v.shape[3], dtype=dtype)
    return out, q.new_full((batch, heads, tokens), -math.inf, dtype=dtype)


def accumulate(running: Part, part: Part) -> Part:
    """Merge `part` into `running`, in place once `running` is wide. Not differentiable."""
    out, lse = running
    if out.dtype != lse.dtype:
        out = out.to(lse.dtype)
    if out.dtype == torch.float32 and (fused := triton_op("merge", out)):
        fused.merge_into(out, lse, *part)
    else:
        out.lerp_(part[0] if part[0].dtype == out.dtype else part[0].to(out.dtype), _share(part[1], lse))
        torch.logaddexp(lse, part[1], out=lse)
    return out, lse


def _share(lse: Tensor, other: Tensor) -> Tensor:
    """The softmax weight of `lse` beside `other`, per row. It is NaN only where both are -inf and any will do."""
    return per_row((lse - other).sigmoid_().nan_to_num_(0.0))


def add_sinks(part: Part, sinks: Tensor) -> Part:
    """Merge with the part `(0, sinks)`."""
    out, lse = part
    logits = sinks.to(lse.dtype)[:, None]
    return out * _share(lse, logits), torch.logaddexp(lse, logits)


def sinks_grad(upstream: Upstream, sinks: Tensor) -> Tensor:
    """The gradient of `sinks` from these queries, in lse's dtype."""
    dout, dlse, out, lse = upstream
    pull = -row_delta(dout, dlse, out)
    weight = (sinks.to(lse.dtype)[:, None] - lse.masked_fill(lse == -math.inf, 0)).exp()
    return (weight * pull).sum((0, 2))


def row_delta(dout: Tensor, dlse: Tensor | None, out: Tensor) -> Tensor:
    """The (batch, heads, tokens) term in the score gradient `P * (dP - delta)`."""
    delta = (dout.to(wide(out.dtype)) * out).sum(3).transpose(1, 2)
    return delta if dlse is None else delta - dlse
