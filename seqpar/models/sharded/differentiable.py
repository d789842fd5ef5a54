"""Differentiable conversions between sharded and plain tensors, named as in DTensor.

Through each of them, a gradient gets the same split as the tensor that it belongs to. Every `reason` argument names the
operation for `Handle.explain`.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from seqpar_kernels.contract import needs_grad

from . import shard_ops, tensor
from .spec import TokenSplit
from .tensor import ShardedTensor, split_of


def redistribute(x: Tensor, split: TokenSplit | None, reason: str) -> Tensor:
    """Return `x` with this split, or as a full plain tensor if `split` is None."""
    if split == split_of(x) and (split is not None or not isinstance(x, ShardedTensor)):
        return x
    return _Redistribute.apply(x, split, reason) if needs_grad(x) else tensor.redistribute(x, split, reason)


def full_tensor(x: Tensor, reason: str) -> Tensor:
    return redistribute(x, None, reason)


def to_local(x: Tensor, split: TokenSplit, reason: str) -> Tensor:
    """Return this rank's shard of `x` under `split`, as a plain tensor."""
    if not isinstance(x, ShardedTensor) and not needs_grad(x):
        return shard_ops.local_shard(x, split)
    sharded: Any = redistribute(x, split, reason)
    return _ToLocal.apply(sharded) if needs_grad(sharded) else sharded.local


def from_local(local: Tensor, shape: tuple[int, ...], split: TokenSplit) -> Tensor:
    """Return the contiguous sharded tensor whose shard on each rank is that rank's `local`."""
    return _FromLocal.apply(local, shape, split) if needs_grad(local) else tensor.from_local(local, shape, split)


def expect_gradient(x: Tensor) -> Tensor:
    """Make the gradient of the non-leaf tensor `x` arrive with the split of `x`, or plain if `x` is plain."""
    x.register_hook(functools.partial(_gradient, split_of(x)))
    return x


def _gradient(split: TokenSplit | None, grad: Tensor | None) -> Tensor | None:
    return None if grad is None else tensor.redistribute(grad, split, "backward")


class _Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, split: TokenSplit | None, reason: str) -> Tensor:
        ctx.split = split_of(x)
        result = tensor.redistribute(x, split, reason)
        return result if split else result.detach()  # autograd forbids in-place edits of a view that a Function returns

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _gradient(ctx.split, grad), None, None


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: ShardedTensor) -> Tensor:
        ctx.spec = x.spec
        return x.local.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return tensor.from_local(grad, ctx.spec.tensor_meta.shape, ctx.spec.split)


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, shape: tuple[int, ...], split: TokenSplit) -> Tensor:
        ctx.split = split
        return tensor.from_local(local.detach(), shape, split)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sharded: Any = tensor.redistribute(grad, ctx.split, "backward")
        return sharded.local, None, None
