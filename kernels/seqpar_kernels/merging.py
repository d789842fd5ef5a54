"""Merging of partial results by online softmax. Attention sinks are merged as one more partial result."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .contract import BackwardInputs, Part, accumulation_dtype, describe_value
from .errors import UsageError
from .fused.operators import KernelWithFallback, define_op, seeded_randn, triton_supports


def merge(*parts: Part) -> Part:
    """Merge the `(out, lse)` of disjoint sets of keys into attention over all of those keys.

    The sum is computed in float32 and cast once, to the widest dtype among the parts. It is differentiable.
    """
    _check_parts(parts)
    dtype = functools.reduce(torch.promote_types, (out.dtype for out, _ in parts))
    lses = torch.stack([lse.to(accumulation_dtype(dtype)) for _, lse in parts])
    top = lses.detach().amax(0)
    unseen = top == -math.inf
    weights = (lses - top.masked_fill(unseen, 0)).exp()
    total = weights.sum(0).masked_fill(unseen, 1)
    terms = (
        out.masked_fill(to_out_layout(lse == -math.inf), 0) * to_out_layout(weight / total)
        for (out, lse), weight in zip(parts, weights)
    )
    return functools.reduce(torch.add, terms).to(dtype), top + total.log()


def _check_parts(parts: tuple[Part, ...]) -> None:
    if not parts:
        raise UsageError("parts: merge needs at least one (out, lse) pair")
    for index, part in enumerate(parts):
        # A bare tensor of batch 2 would unpack without complaint.
        if not (isinstance(part, tuple | list) and len(part) == 2 and all(isinstance(x, Tensor) for x in part)):
            raise UsageError(f"parts[{index}] must be an (out, lse) pair of tensors, got {describe_value(part)}")
        (out, lse), first = part, parts[0][0]
        if out.ndim != 4 or out.shape != first.shape:
            raise UsageError(
                f"parts[{index}]: each out must be the same (batch, tokens, heads, dim), got {describe_value(out)}"
            )
        if lse.shape != (out.shape[0], out.shape[2], out.shape[1]):
            found = f"{describe_value(lse)} for an out of {describe_value(out)}"
            raise UsageError(f"parts[{index}]: lse must be (batch, heads, tokens), got {found}")
        if out.device != first.device or lse.device != first.device:
            raise UsageError(f"parts[{index}] is not on device {first.device}, where the first out is")


def to_out_layout(x: Tensor) -> Tensor:
    """View a (batch, heads, tokens) tensor as (batch, tokens, heads, 1), so that it broadcasts against out."""
    return x.transpose(1, 2).unsqueeze(3)


def empty_part(q: Tensor, dim: int) -> Part:
    """Return the result of attending to no keys: out is 0 and lse is -inf."""
    batch, tokens, heads, _ = q.shape
    dtype = accumulation_dtype(q.dtype)
    out = q.new_zeros(batch, tokens, heads, dim, dtype=dtype)
    return out, q.new_full((batch, heads, tokens), -math.inf, dtype=dtype)


class Merger:
    """Collects and merges the partial results for one block of queries. It is not differentiable.

    On a GPU, up to `HELD` results are kept and then merged by one kernel, which moves a quarter of the bytes that
    merging them one at a time would.
    """

    HELD = 8

    def __init__(self, q: Tensor, v: Tensor) -> None:
        self._q, self._dim, self._parts = q, v.shape[3], list[Part]()

    @property
    def empty(self) -> bool:
        return not self._parts

    def add(self, part: Part) -> None:
        if len(self._parts) == self.HELD:
            self.running()
        self._parts.append(part)
        if len(self._parts) > 1 and not triton_supports(self._q):
            self.running()

    def running(self) -> Part:
        """Merge everything so far into one result in the accumulation dtype, which callers may update in place."""
        self._parts = [self.result(accumulation_dtype(self._q.dtype))]
        return self._parts[0]

    def result(self, dtype: torch.dtype) -> Part:
        """Merge everything so far, and return it with out in `dtype`."""
        q, parts = self._q, self._parts
        if len(parts) < 2:
            out, lse = parts[0] if parts else empty_part(q, self._dim)
            out = out.to(dtype)
            return out if out.stride(3) == 1 else out.contiguous(), lse
        out, lse = parts[0]
        if not (out.dtype == lse.dtype == dtype and out.stride(3) == 1):
            out, lse = q.new_empty(out.shape, dtype=dtype), lse.new_empty(lse.shape)
        (_merge_into if triton_supports(q) else merge_into)([x for x, _ in parts], [x for _, x in parts], out, lse)
        return out, lse


def accumulate(running: Part, parts: Iterator[Part]) -> None:
    """Merge `parts` into `running` in place. `running` must be in the accumulation dtype."""
    while some := list(itertools.islice(parts, Merger.HELD)):
        outs, lses = zip(running, *some)
        (_merge_into if triton_supports(outs[1]) else merge_into)(list(outs), list(lses), *running)


def merge_into(outs: list[Tensor], lses: list[Tensor], out: Tensor, lse: Tensor) -> None:
    """Merge the partial results and write to `out` and `lse`, which may be the tensors of the first one."""
    logs = functools.reduce(torch.logaddexp, lses)
    # The softmax is NaN only in rows where no part saw a key, and there every out is 0.
    first, *weights = torch.stack(lses).softmax(0).nan_to_num_(0.0).transpose(2, 3).unsqueeze(4)
    total = outs[0].to(lse.dtype, copy=outs[0] is not out).mul_(first)
    for more, weight in zip(outs[1:], weights):
        total.addcmul_(more, weight)
    out.copy_(total)
    lse.copy_(logs)


def _merge_sample(outs: list[Tensor], lses: list[Tensor], out: Tensor, lse: Tensor) -> tuple[Any, ...]:
    values = [seeded_randn(x, 2, 19, 3, out.shape[3], seed=seed) for seed, x in enumerate([*outs, out])]
    logs = [seeded_randn(x, 2, 3, 19, seed=seed) for seed, x in enumerate([*lses, lse])]
    return values[:-1], logs[:-1], values[-1], logs[-1]


_merge_into = define_op(
    "merge_into(Tensor[] outs, Tensor[] lses, Tensor(a!) out, Tensor(b!) lse) -> ()",
    KernelWithFallback("merge", merge_into, _merge_sample),
    lambda *_: None,
)


def _merge_weight(lse: Tensor, other: Tensor) -> Tensor:
    """Return each row's softmax weight of `lse` against `other`. Where both are -inf, any weight will do."""
    return to_out_layout((lse - other).sigmoid_().nan_to_num_(0.0))


def finish(merger: Merger, dtype: torch.dtype, sinks: Tensor | None) -> Part:
    """Return the final `(out, lse)`: all that `merger` holds, merged with the sinks, which count as `(0, sinks)`."""
    if sinks is None:
        return merger.result(dtype)
    out, lse = merger.running()
    logits = sinks.to(lse.dtype)[:, None]
    return (out * _merge_weight(lse, logits)).to(dtype), torch.logaddexp(lse, logits)


def sinks_grad(upstream: BackwardInputs, sinks: Tensor) -> Tensor:
    """Return these queries' contribution to the gradient of `sinks`, in lse's dtype."""
    dout, dlse, out, lse = upstream
    dlogits = -row_delta(dout, dlse, out)
    weight = (sinks.to(lse.dtype)[:, None] - lse.masked_fill(lse == -math.inf, 0)).exp()
    return (weight * dlogits).sum((0, 2))


def row_delta(dout: Tensor, dlse: Tensor | None, out: Tensor) -> Tensor:
    """Return delta, of shape (batch, heads, tokens), for the gradient of the scores `P * (dP - delta)`."""
    delta = (dout.to(accumulation_dtype(out.dtype)) * out).sum(3).transpose(1, 2)
    return delta if dlse is None else delta - dlse
