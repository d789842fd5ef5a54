"""Select or place tokens by an increasing index, as removing and restoring padding does. No token leaves its rank."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import torch_private
from . import shard_ops
from .rules import Arguments
from .spec import TokenSplit, merge_runs
from .tensor import ShardedTensor, from_local, full_tensor, redistribute, split_of

_SELECTS, _PLACES = ("index", "index_select"), ("index_copy", "index_add", "index_put")


def find(name: str, a: Arguments, tensors: list[Tensor]) -> Callable[[Any, Arguments], Any] | None:
    """Return the rewrite for a call of the aten operator `name`, if it indexes the tokens with one plain vector."""
    if name not in (*_SELECTS, *_PLACES) or len(tensors) != (2 if name in _SELECTS else 3):
        return None
    (dim, _), index, tokens = _dim_and_index(a), tensors[1], tensors[0 if name in _SELECTS else 2]
    split = split_of(tokens)
    if split is None or (split.start, split.stop) != (dim, dim + 1) or tokens.ndim != tensors[0].ndim:
        return None
    if isinstance(index, ShardedTensor) or index.ndim != 1 or index.dtype != torch.int64 or not len(index):
        return None
    if name in _SELECTS:
        return _select
    return _place if tokens.shape[dim] == len(index) else None


def _dim_and_index(a: Arguments) -> tuple[int, Tensor]:
    if "indices" in a:
        return next((dim, x) for dim, x in enumerate(a["indices"]) if x is not None)
    return a["dim"] % a["self"].ndim, a["index"]


def _with_index(a: Arguments, index: Tensor) -> Arguments:
    return a | (
        {"indices": [None if x is None else index for x in a["indices"]]} if "indices" in a else {"index": index}
    )


def _read_if_increasing(index: Tensor, size: int, values: Callable[[], Tensor]) -> list[int] | None:
    """Return `values()` if `index` increases and lies within `size`. The host waits once for both."""
    if torch_private.is_tracing():
        return None
    valid = (index.diff() > 0).all() & (index[0] >= 0) & (index[-1] < size)
    *found, is_valid = torch.cat([values(), valid[None]]).tolist()
    return found if is_valid else None


def _gathered(func: Any, a: Arguments) -> Tensor:
    reason = func.overloadpacket.__name__
    return func(**{name: full_tensor(x, reason) if isinstance(x, Tensor) else x for name, x in a.items()})


def _ends(split: TokenSplit) -> list[int]:
    return list(itertools.accumulate(count for _, count in split.runs))


def _cut_at(split: TokenSplit, ends: list[int]) -> TokenSplit:
    """Return the split whose runs belong to the same ranks, but end at these positions."""
    counts = (end - start for start, end in itertools.pairwise([0, *ends]))
    return split._replace(runs=merge_runs((rank, count) for (rank, _), count in zip(split.runs, counts)))


def _local_index(index: Tensor, of_index: TokenSplit, of_target: TokenSplit) -> Tensor:
    """Return this rank's part of `index`, as positions in its shard of the tensor that is indexed."""
    positions = shard_ops.local_shard(
        torch.arange(_ends(of_target)[-1], device=index.device), of_target.with_start_dim(0)
    )
    return torch.searchsorted(
        positions.contiguous(), shard_ops.local_shard(index, of_index.with_start_dim(0)).contiguous()
    )


def _select(func: Any, a: Arguments) -> Tensor:
    x, (dim, index) = a["self"], _dim_and_index(a)
    old = x.spec.split
    ends = _read_if_increasing(
        index, x.shape[dim], lambda: torch.searchsorted(index.contiguous(), index.new_tensor(_ends(old)))
    )
    if ends is None:
        return _gathered(func, a)
    new = _cut_at(old, ends)
    local = func(**_with_index(a, _local_index(index, new, old)) | {"self": x.local})
    return from_local(local, (*x.shape[:dim], len(index), *x.shape[dim + 1 :]), new)


def _place(func: Any, a: Arguments) -> Tensor:
    name, target, (dim, index) = "values" if "values" in a else "source", a["self"], _dim_and_index(a)
    old = a[name].spec.split
    starts = _read_if_increasing(index, target.shape[dim], lambda: index[_ends(old)[:-1]])
    if starts is None:
        return _gathered(func, a)
    new = _cut_at(old, [*starts, target.shape[dim]])
    own: Any = redistribute(target, new, func.overloadpacket.__name__)
    local = func(**_with_index(a, _local_index(index, old, new)) | {"self": own.local, name: a[name].local})
    return from_local(local, tuple(target.shape), new)
