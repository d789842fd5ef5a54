"""KV caches: one that is split by heads, and the gradient of one that every rank holds in full."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from seqpar_kernels.contract import describe_value, needs_grad
from seqpar_kernels.errors import UsageError

from ... import shards, torch_private
from ...comm import Comm
from ...comm.agreement import RankReport, require_agreement
from ...mesh import Mesh, check_mesh
from .. import fingerprint
from ..sharded import differentiable
from ..sharded.head_split import HeadSplit
from ..sharded.tensor import ShardedTensor, split_of


def shard_cache(tensor: Tensor, mesh: Mesh, dim: int = 2) -> Tensor:
    """Return a KV cache that shows the whole shape of `tensor`, but holds only this rank's heads.

    Every rank must pass the same values. A followed model writes to the cache, and attends to slices of it, with no
    edit, and only the new tokens are sent. On a mesh of one rank, this returns `tensor` itself.

    dim: the dimension of the heads, of which there must be at least as many as the mesh has ranks.
    """
    check_mesh(mesh)
    comm = mesh.groups.sequence

    def report() -> RankReport:
        if type(tensor) is not Tensor:
            raise UsageError(f"tensor must be a plain tensor that is not yet split, got {type(tensor).__name__}")
        if type(dim) is not int or not -tensor.ndim <= dim < tensor.ndim:
            raise UsageError(f"dim must be a dimension of tensor, which is {describe_value(tensor)}; got {dim!r}")
        if tensor.shape[dim] < comm.size:
            raise UsageError(
                f"the cache has {tensor.shape[dim]} heads in dim={dim}, fewer than the mesh's {comm.size} ranks. "
                "Leave it whole, or use fewer ranks for each sequence"
            )
        mesh.check_device("tensor", tensor)
        described = fingerprint.describe_leaves({"tensor": tensor}, with_checksums=comm.size > 1)
        return {"dim": dim % tensor.ndim, **described}, ()

    require_agreement(comm, "seqpar.shard_cache", report)
    if comm.size == 1:
        return tensor
    heads = tensor.shape[dim]
    cache: Any = differentiable.redistribute(tensor, HeadSplit(comm, heads).split(heads, dim % tensor.ndim), "a cache")
    cache.store.is_cache = True
    return cache


def is_cache(x: Tensor) -> bool:
    return isinstance(x, ShardedTensor) and x.store.is_cache


def is_whole_cache(x: Any) -> bool:
    """Return whether `x` is a split cache itself, and not a part of one."""
    return is_cache(x) and x.spec.tensor_meta == x.store.spec.tensor_meta


def head_split_for(q: Tensor, k: Tensor, dim: int, comm: Comm) -> HeadSplit | None:
    """Return how to split an attention whose keys come from a split cache, or None. `dim` is that of the heads."""
    split = split_of(k)
    if split is None or not split.by_heads or split[:3] != (comm.key, dim % k.ndim, dim % k.ndim + 1):
        return None
    heads, key_heads = q.shape[dim], k.shape[dim]
    return HeadSplit(comm, heads, heads // key_heads) if key_heads >= comm.size and heads % key_heads == 0 else None


def kept_for_backward(x: Any) -> Any:
    """Copy a slice of a split cache that attention will save, since autograd cannot see a later write to its shard."""
    return x.clone() if isinstance(x, Tensor) and is_cache(x) else x


# In a cache that stays whole, each rank's queries give a part of the gradient of all keys. Only the tokens that were
# written with gradients on need the sum of those parts. So attention passes on its part times the number of ranks, and
# each write averages what reaches it, which leaves any full gradient from another use of the cache unchanged.

_WRITES = "seqpar.writes"


@dataclass
class _Writes:
    """Marks a tensor whose gradient can leave it only through writes that are able to average."""

    comm: Comm
    must_average: bool = False


def write_whole(target: Tensor, index: Any, value: Tensor, comm: Comm) -> None:
    """Run `target[index] = value`, for a plain target and a value that needs a gradient."""
    base = torch_private.base_of(target)
    writes = _writes_of(base) if base.requires_grad else _Writes(comm)
    value = differentiable.full_tensor(value, "copy_")
    target[index] = value if writes is None else _Written.apply(value, writes)
    if writes is not None and base.grad_fn is not None:
        base.grad_fn.metadata[_WRITES] = writes  # type: ignore[index]


def for_own_queries(x: Tensor, comm: Comm) -> Tensor:
    """Return all of the keys or values `x`, for an attention in which this rank has only some of the queries."""
    x = differentiable.full_tensor(x, "attention's keys")
    writes = _writes_of(torch_private.base_of(x)) if needs_grad(x) and not torch_private.is_tracing() else None
    if writes is None or writes.comm is not comm:
        return shards.replicated(x, comm)
    writes.must_average = True
    x = x.view_as(x)
    x.register_hook(lambda grad: None if grad is None else grad * comm.size)
    return x


def _writes_of(base: Tensor) -> _Writes | None:
    return None if base.grad_fn is None else base.grad_fn.metadata.get(_WRITES)  # type: ignore[attr-defined]


class _Written(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, writes: _Writes) -> Tensor:
        ctx.writes = writes
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        comm = ctx.writes.comm
        if ctx.writes.must_average:
            grad = comm.sum(differentiable.full_tensor(grad, "backward") / comm.size)
        return grad, None
