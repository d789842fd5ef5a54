"""Operators that mix tokens or draw random numbers, rewritten so that they need not gather their inputs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from seqpar_kernels.contract import accumulation_dtype

from ...comm import Comm
from . import by_index, shard_ops
from .rules import Arguments
from .spec import TokenSplit, dense_strides, even_runs, merge_runs, tokens_are_flattenable
from .tensor import ShardedTensor, from_local, full_tensor, redistribute, split_of

aten = torch.ops.aten

Rewrite = Callable[[Any, Arguments], Any]

_DRAWS = {"bernoulli_", "normal_", "uniform_", "exponential_", "random_", "rand_like", "randn_like", "randint_like"}
_NEW = {"new_empty", "new_zeros", "new_ones", "new_full", "new_empty_strided"}


def find(func: Any, a: Arguments, tensors: list[Tensor]) -> Rewrite | None:
    """Return the rewrite for this call, if there is one. `a` holds the arguments, with meta tensors for `tensors`."""
    name = func.overloadpacket.__name__ if func.namespace == "aten" and "out" not in a else ""
    if name in _NEW:
        return _new
    if name in ("_conj", "_neg_view"):  # torch does these lazily, by setting a flag on the tensor
        return lambda _, a: (torch.conj_physical if name == "_conj" else torch.neg)(a["self"])
    if name == "cat":
        split = _longest_split(tensors)
        return (
            _cat
            if split and (a["dim"] % tensors[_longest(tensors)].ndim == split.start or _has_legacy_empty(a))
            else None
        )
    if (rewrite := by_index.find(name, a, tensors)) is not None:
        return rewrite
    split = split_of(tensors[0]) if len(tensors) == 1 else None
    if split is None:
        return None
    ndim, tokens = tensors[0].ndim, set(range(split.start, split.stop))
    if name in _DRAWS:
        return _draw
    if name == "native_dropout" and a["train"] is not False:
        return _dropout
    if name == "slice_backward" and a["dim"] % ndim == split.start and a["step"] == 1:
        return _slice_backward
    if name == "constant_pad_nd" and min(a["pad"], default=0) >= 0:
        padded = {ndim - 1 - index // 2 for index, amount in enumerate(a["pad"]) if amount}
        return _pad if padded == {split.start} else None
    if name in ("sum", "mean") and tensors[0].is_floating_point() and tokens & set(_reduced(a)):
        return _sum
    if name in ("amax", "amin", "max", "min", "any", "all") and not isinstance(a.get("dim"), int):
        return _in_two_stages if tokens < set(_reduced(a)) and not _only_tokens(a, tokens) else None
    return None


def _reduced(a: Arguments) -> list[int]:
    return [dim % a["self"].ndim for dim in a.get("dim") or range(a["self"].ndim)]


def _only_tokens(a: Arguments, tokens: set[int]) -> bool:
    return all(a["self"].shape[dim] == 1 for dim in _reduced(a) if dim not in tokens)


def _new(func: Any, a: Arguments) -> Tensor:
    """Run `new_zeros` or a relative. The result is sharded only if it has the shape of the tensor that makes it."""
    x = a.pop("self")
    if tuple(a["size"]) != x.shape or split_of(x) is None or not _can_have_strides(x, a.get("stride", x.stride())):
        return func(x.local, **a | {"dtype": a["dtype"] or x.dtype})
    order = a.pop("stride", None)
    local = (aten.new_empty if order else func)(x.local, **a | {"size": x.spec.local_shape})
    return from_local(local, x.spec.tensor_meta.shape, x.spec.split, order and tuple(order))


def _can_have_strides(x: ShardedTensor, stride: Sequence[int]) -> bool:
    dense = all(a == b or n == 1 for a, b, n in zip(stride, dense_strides(x.shape, stride), x.shape))
    return tuple(stride) == x.stride() or (dense and tokens_are_flattenable(x.shape, stride, x.spec.split))


def _longest(tensors: list[Tensor]) -> int:
    return max(range(len(tensors)), key=lambda i: (split_of(tensors[i]) is not None, int(tensors[i].numel())))


def _longest_split(tensors: list[Tensor]) -> TokenSplit | None:
    return split_of(tensors[_longest(tensors)])


def _has_legacy_empty(a: Arguments) -> bool:
    """Return whether a `cat` includes a tensor of shape (0,), which torch accepts beside any other shape."""
    return any(x.shape == (0,) for x in a["tensors"]) and any(x.ndim > 1 for x in a["tensors"])


def _cat(func: Any, a: Arguments) -> Tensor:
    """Concatenate along the tokens. Sharded inputs stay where they are, and a full input is split evenly."""
    dtype = a["tensors"][0].dtype
    for x in a["tensors"]:
        dtype = torch.promote_types(dtype, x.dtype)
    if _has_legacy_empty(a):  # torch skips a tensor of shape (0,)
        return torch.cat([x.to(dtype) for x in a["tensors"] if x.shape != (0,)], a["dim"])
    lead = _longest_split(a["tensors"])
    assert lead is not None
    dim, ranks, pieces = lead.start, Comm.find(lead.comm).size, []
    shape = torch.cat([torch.empty(tuple(map(int, x.shape)), device="meta") for x in a["tensors"]], dim).shape
    for x in (x for x in a["tensors"] if x.shape[dim]):
        split = split_of(x)
        if split is None or split[:3] != lead[:3]:
            split = lead._replace(runs=even_runs(int(math.prod(x.shape[dim : lead.stop])), ranks))
        pieces.append(
            (x.local if split == split_of(x) else shard_ops.local_shard(full_tensor(x, "cat"), split), split.runs)
        )
    runs = merge_runs(run for _, runs in pieces for run in runs)
    local = torch.cat([part for part, _ in pieces], dim).to(dtype)
    return from_local(local, tuple(shape), lead._replace(runs=runs))


def _padded(x: ShardedTensor, before: int, after: int, value: Any) -> Tensor:
    dim = x.spec.split.start
    fill = [x.local.new_full((*x.shape[:dim], n, *x.shape[dim + 1 :]), value) for n in (before, after)]
    return torch.cat([fill[0], x, fill[1]], dim)


def _pad(func: Any, a: Arguments) -> Tensor:
    index = 2 * (a["self"].ndim - 1 - a["self"].spec.split.start)
    return _padded(a["self"], a["pad"][index], a["pad"][index + 1], a["value"])


def _slice_backward(func: Any, a: Arguments) -> Tensor:
    total = a["input_sizes"][a["dim"]]
    kept = range(total)[a["start"] : a["end"]]
    return _padded(a["grad_output"], kept.start, total - kept.stop, 0)


def _sum(func: Any, a: Arguments) -> Tensor:
    """Compute a sum or mean over tokens: each rank sums its own, and the partial sums are all-reduced."""
    x, dims, name = a["self"], _reduced(a), func.overloadpacket.__name__
    (shape, _, _, dtype), split = x.spec.tensor_meta, x.spec.split
    tokens, others = range(split.start, split.stop), [d for d in dims if not split.start <= d < split.stop]
    dtype = a["dtype"] or dtype
    kept = [1 if dim in dims else n for dim, n in enumerate(shape)]
    if set(tokens) <= set(dims):
        partial = x.local.sum(dims, keepdim=True, dtype=accumulation_dtype(dtype))
    else:  # only some token dimensions are reduced, for example within each frame
        rows = (
            x.local.sum(others, keepdim=True, dtype=accumulation_dtype(dtype))
            if others
            else x.local.to(accumulation_dtype(dtype))
        )
        groups = torch.arange(math.prod(kept[split.start : split.stop]), device=rows.device)
        sizes = shape[split.start : split.stop]
        index = shard_ops.local_shard(
            groups.view(kept[split.start : split.stop]), split.with_start_dim(0), sizes
        ).flatten()
        rows = rows.flatten(split.start, split.stop - 1)
        partial = rows.new_zeros(*kept[: split.start], len(groups), *kept[split.stop :])
        partial = partial.index_add(split.start, index, rows).view(kept)
    result = shard_ops.sum_over_ranks(partial, split, name)
    if name == "mean":
        result = result / math.prod(shape[dim] for dim in dims)
    return result.to(dtype).view(kept if a.get("keepdim") else [n for dim, n in enumerate(shape) if dim not in dims])


def _in_two_stages(func: Any, a: Arguments) -> Tensor:
    """Reduce the other dimensions locally first, so that only one value for each token is gathered."""
    x, name = a.pop("self"), func.overloadpacket.__name__
    others = [dim for dim in _reduced(a | {"self": x}) if not x.spec.split.start <= dim < x.spec.split.stop]
    first = getattr(torch, {"max": "amax", "min": "amin"}.get(name, name))
    return func(full_tensor(first(x, dim=others, keepdim=True), name), **a)


def _empty_full(x: ShardedTensor) -> Tensor:
    return torch.empty_like(x.spec.tensor_meta.to_meta_tensor(), device=x.local.device)


def _draw(func: Any, a: Arguments) -> Tensor:
    """Every rank draws the full tensor that one device would, and keeps its shard, so the generators stay equal."""
    x = a.pop("self")
    drawn = func(_empty_full(x), **a)
    if not func.overloadpacket.__name__.endswith("_"):
        return redistribute(drawn, x.spec.split, "random")
    x.local.copy_(shard_ops.local_shard(drawn, x.spec.split))
    return x


def _dropout(func: Any, a: Arguments) -> tuple[Tensor, Tensor]:
    x, p = a["input"], a["p"]
    mask = redistribute(func(_empty_full(x).zero_(), p, True)[1], x.spec.split, "dropout")
    return x * mask * (0.0 if p == 1 else 1 / (1 - p)), mask
