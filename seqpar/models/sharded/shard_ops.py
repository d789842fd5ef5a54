"""Slice, gather and redistribute local shards. These functions take and return plain tensors, without autograd."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...comm import Comm
from ...torch_private.selective import hidden_from_policy
from . import collectives
from .spec import TensorMeta, TokenSplit, dense_strides, overlay_runs


def local_shard(x: Tensor, split: TokenSplit, tokens: Sequence[int] | None = None) -> Tensor:
    """Return this rank's shard of the full tensor `x`, which may be a view. `x` may broadcast to the sizes `tokens`."""
    rank, (_, start, stop, runs, _) = Comm.find(split.comm).rank, split
    sizes, flat = tuple(x.shape[start:stop]), x.flatten(start, stop - 1)
    firsts = itertools.accumulate((count for _, count in runs), initial=0)
    own = [(first, count) for (owner, count), first in zip(runs, firsts) if owner == rank] or [(0, 0)]
    if tokens is None or sizes == tuple(tokens):
        pieces = [flat.narrow(start, first, count) for first, count in own]
        part = pieces[0] if len(pieces) == 1 else torch.cat(pieces, start)
    else:
        positions = torch.cat([torch.arange(first, first + count, device=x.device) for first, count in own])
        index = torch.zeros_like(positions)
        for dim, size in enumerate(sizes):
            index = index * size + positions // math.prod(tokens[dim + 1 :]) % size
        part = flat.index_select(start, index)
    return part if stop - start == 1 else part.view(split.local_shape(x.shape))


def gather(local: Tensor, tensor_meta: TensorMeta, split: TokenSplit, reason: str) -> Tensor:
    """Return the full tensor, in new memory whose dimensions are ordered as they would be on one device."""
    comm, dim = Comm.find(split.comm), split.start
    label = collectives.make_label(reason, tensor_meta.shape, tensor_meta.dtype, split[1:])
    flat = collectives.gather(_sendable(local, comm), dim, split.lengths(), comm.key, label).to(local.device)
    flat = _reordered(flat, split, to_ranks=False)
    return with_strides(flat.view(tensor_meta.shape), dense_strides(tensor_meta.shape, tensor_meta.stride))


def sum_over_ranks(partial: Tensor, split: TokenSplit, reason: str) -> Tensor:
    """Return the sum of every rank's `partial`."""
    label = collectives.make_label(f"{reason} (only sums)", tuple(map(int, partial.shape)), partial.dtype, split[1:])
    return collectives.all_reduce(partial, split.comm, label)


def change_shard_dim(local: Tensor, tensor_meta: TensorMeta, old: TokenSplit, new: TokenSplit) -> Tensor:
    """Turn a shard along one dimension into a shard along another, with one all-to-all."""
    shape, comm = tensor_meta.shape, Comm.find(old.comm)
    label = collectives.make_label("changing the sharded dimension", shape, tensor_meta.dtype, old[1:], new[1:])
    by_rank = _reordered(local, new, to_ranks=True)
    arrived = collectives.change_shard_dim(by_rank, old.start, old.lengths(), new.start, new.lengths(), comm.key, label)
    return _reordered(arrived, old, to_ranks=False)


def resplit(local: Tensor, tensor_meta: TensorMeta, old: TokenSplit, new: TokenSplit) -> Tensor:
    """Move tokens between the ranks along the same dimensions, from the split `old` to `new`, with one all-to-all."""
    comm, moves = Comm.find(old.comm), overlay_runs(old.runs, new.runs)
    leaving = old._replace(runs=tuple((to, count) for source, to, count in moves if source == comm.rank))
    arriving = old._replace(runs=tuple((source, count) for source, to, count in moves if to == comm.rank))
    label = collectives.make_label("redistributing tokens", tensor_meta.shape, tensor_meta.dtype, old[1:], new[1:])
    by_rank = _reordered(_sendable(local, comm), leaving, to_ranks=True)
    arrived = collectives.exchange_tokens(by_rank, old.start, leaving.lengths(), arriving.lengths(), comm.key, label)
    return _reordered(arrived.to(local.device), arriving, to_ranks=False)


def _reordered(x: Tensor, split: TokenSplit, to_ranks: bool) -> Tensor:
    """Reorder tokens from sequence order to the order of the ranks that hold them, or back."""
    if split.in_rank_order():
        return x
    by_token = list(range(len(split.runs)))
    by_rank = sorted(by_token, key=lambda run: split.runs[run][0])
    given, wanted = (by_token, by_rank) if to_ranks else (by_rank, by_token)
    pieces = dict(zip(given, x.split([split.runs[run][1] for run in given], split.start)))
    return torch.cat([pieces[run] for run in wanted], split.start)


def with_strides(x: Tensor, stride: tuple[int, ...]) -> Tensor:
    """Return `x` if it has these strides, and otherwise a copy that has them."""
    found = x.stride()
    if found == stride or all(a == b or n == 1 for a, b, n in zip(found, stride, x.shape)):
        return x
    return _copy_with_strides(x, stride)


@hidden_from_policy
def _copy_with_strides(x: Tensor, stride: tuple[int, ...]) -> Tensor:
    return x.new_empty_strided(x.shape, stride).copy_(x)


def _sendable(local: Tensor, comm: Comm) -> Tensor:
    """Move a shard back to the GPU if a cache has offloaded it, since NCCL cannot send host memory."""
    return local.to(comm.device) if local.is_cpu and comm.device.type == "cuda" else local
