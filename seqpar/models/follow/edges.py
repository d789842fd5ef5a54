"""Differentiable ways between sharded and plain tensors. Across each, a gradient takes the form of its tensor."""

import functools
from typing import Any

import torch
from torch import Tensor

from seqpar_kernels.contract import needs_grad

from . import dispatch, parts, tensor
from .layout import Split
from .tensor import Sharded, from_part, split_of

assert dispatch.run is Sharded.dispatch


def move(x: Tensor, split: Split | None, why: str) -> Tensor:
    """`x` with this split, or whole and plain."""
    if split == split_of(x) and (split is not None or not isinstance(x, Sharded)):
        return x
    return _Move.apply(x, split, why) if needs_grad(x) else tensor.moved(x, split, why)


def whole(x: Tensor, why: str) -> Tensor:
    return move(x, None, why)


def part(x: Tensor, split: Split, why: str) -> Tensor:
    """This rank's part of `x`, as a plain tensor."""
    if not isinstance(x, Sharded) and not needs_grad(x):
        return parts.cut(x, split)
    sharded: Any = move(x, split, why)
    return _Part.apply(sharded) if needs_grad(sharded) else sharded.local


def of_parts(local: Tensor, shape: tuple[int, ...], split: Split) -> Tensor:
    """The tensor of which each rank's `local` is a part. It is contiguous."""
    return _OfParts.apply(local, shape, split) if needs_grad(local) else from_part(local, shape, split)


def expect_gradient(x: Tensor) -> Tensor:
    """Have the gradient of `x`, which must be no leaf, arrive split as `x` is, or plain if `x` is."""
    x.register_hook(functools.partial(_gradient, split_of(x)))
    return x


def _gradient(split: Split | None, grad: Tensor | None) -> Tensor | None:
    return None if grad is None else tensor.moved(grad, split, "backward")


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, split: Split | None, why: str) -> Tensor:
        ctx.split = split_of(x)
        result = tensor.moved(x, split, why)
        return result if split else result.detach()  # autograd forbids writing to a view that a function returns

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _gradient(ctx.split, grad), None, None


class _Part(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Sharded) -> Tensor:
        ctx.form = x.form
        return x.local.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return from_part(grad, ctx.form.geometry.shape, ctx.form.split)


class _OfParts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, shape: tuple[int, ...], split: Split) -> Tensor:
        ctx.split = split
        return from_part(local.detach(), shape, split)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sharded: Any = tensor.moved(grad, ctx.split, "backward")
        return sharded.local, None, None
