"""Differentiable sharding and gathering of plain tensors.

Unless a function says otherwise, the gradient of a full tensor must be the same on every rank.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqpar_kernels.fused.operators import OUTSIDE_CUDA_GRAPHS

from .comm import Comm
from .torch_private import is_tracing


def shard_lengths(total: int, ranks: int) -> list[int]:
    """Return the lengths of the pieces that `torch.tensor_split` makes."""
    return [total // ranks + (rank < total % ranks) for rank in range(ranks)]


def own_slice(x: Tensor, dim: int, lengths: Sequence[int], rank: int) -> Tensor:
    return x.narrow(dim, sum(lengths[:rank]), lengths[rank])


def shard(x: Tensor, dim: int, lengths: Sequence[int], comm: Comm) -> Tensor:
    """Return this rank's slice of a tensor that all ranks hold. The backward pass gathers the gradient."""
    if torch.is_grad_enabled() and x.requires_grad:
        return _Shard.apply(x, dim, list(lengths), comm.key, comm.rank)
    return own_slice(x, dim, lengths, comm.rank)


def gather(x: Tensor, dim: int, lengths: Sequence[int], comm: Comm) -> Tensor:
    """Concatenate all ranks' slices. The backward pass keeps this rank's slice of the gradient."""
    if torch.is_grad_enabled() and x.requires_grad:
        return _Gather.apply(x, dim, list(lengths), comm.key, comm.rank)
    return _run_gather(x, dim, list(lengths), comm.key)


def gather_for_loss(x: Tensor, dim: int, lengths: Sequence[int], comm: Comm, grad_scale: int = 1) -> Tensor:
    """Like `gather`, where the ranks' gradients may differ.

    The backward pass is a reduce-scatter, which gives this rank its slice of their mean, times `grad_scale`.
    """
    if torch.is_grad_enabled() and x.requires_grad and comm.size > 1:
        return _GatherForLoss.apply(x, dim, list(lengths), comm.key, grad_scale)
    return gather(x, dim, lengths, comm)


def replicated(x: Tensor, comm: Comm, grad_scale: float = 1.0) -> Tensor:
    """Mark a tensor that every rank uses for its own share of the work.

    The backward pass sums the gradient over the ranks, and multiplies it by `grad_scale`.
    """
    if torch.is_grad_enabled() and x.requires_grad:
        return _Replicated.apply(x, comm.key, grad_scale)
    return x


def _gather(x: Tensor, dim: int, lengths: list[int], comm: int) -> Tensor:
    return Comm.find(comm).gather(x, dim, lengths)


def _sum(x: Tensor, comm: int) -> Tensor:
    return Comm.find(comm).sum(x)


def _scatter_mean(x: Tensor, dim: int, lengths: list[int], comm: int) -> Tensor:
    group = Comm.find(comm)
    own = lengths[group.rank]
    arrived = group.all_to_all_rows(x.movedim(dim, 0), lengths, [own] * group.size)
    mean = arrived.unflatten(0, (group.size, own)).mean(0)
    return mean.movedim(0, dim).clone(memory_format=torch.contiguous_format)


# torch.compile sees the transfers as opaque operators; eager calls skip the operators' overhead.
_gather_op = torch.library.custom_op("seqpar::gather", _gather, mutates_args=(), tags=OUTSIDE_CUDA_GRAPHS)
_sum_op = torch.library.custom_op("seqpar::sum", _sum, mutates_args=(), tags=OUTSIDE_CUDA_GRAPHS)
_scatter_op = torch.library.custom_op("seqpar::scatter_mean", _scatter_mean, mutates_args=(), tags=OUTSIDE_CUDA_GRAPHS)
_scatter_op.register_fake(
    lambda x, dim, lengths, comm: x.new_empty(*x.shape[:dim], lengths[Comm.find(comm).rank], *x.shape[dim + 1 :])
)
_gather_op.register_fake(lambda x, dim, lengths, _: x.new_empty(*x.shape[:dim], sum(lengths), *x.shape[dim + 1 :]))
_sum_op.register_fake(lambda x, _: x.new_empty(x.shape))


def _compiling() -> bool:
    return torch.compiler.is_compiling() or is_tracing()


def _run_gather(x: Tensor, dim: int, lengths: list[int], comm: int) -> Tensor:
    return (_gather_op if _compiling() else _gather)(x, dim, lengths, comm)


class _Shard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, lengths: list[int], comm: int, rank: int) -> Tensor:
        ctx.cut = dim, lengths, comm
        return own_slice(x, dim, lengths, rank).clone()  # a view, once saved, would keep the whole tensor alive

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _run_gather(grad, *ctx.cut), None, None, None, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, lengths: list[int], comm: int, rank: int) -> Tensor:
        ctx.cut = dim, lengths, rank
        return _run_gather(x, dim, lengths, comm)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return own_slice(grad, *ctx.cut).clone(), None, None, None, None  # a view would keep the whole gradient alive


class _GatherForLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, lengths: list[int], comm: int, scale: int) -> Tensor:
        ctx.cut, ctx.scale = (dim, lengths, comm), scale
        return _run_gather(x, dim, lengths, comm)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return (_scatter_op if _compiling() else _scatter_mean)(grad, *ctx.cut) * ctx.scale, None, None, None, None


class _Replicated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, comm: int, scale: float) -> Tensor:
        ctx.comm, ctx.scale = comm, scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return (_sum_op if _compiling() else _sum)(grad * ctx.scale, ctx.comm), None, None
