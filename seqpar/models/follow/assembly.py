"""Keep on shards a stream that the model allocates, and then fills and updates by slices.

Such a tensor starts as a plain one, because a buffer that only some ranks allocate must never be sharded. It becomes a
sharded tensor in place when sharded tokens are first written to it, which all ranks do together.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqpar_kernels.contract import needs_grad

from ... import torch_private
from ..sharded.tensor import is_split_by_heads, redistribute, split_of
from .split_policy import SplitPolicy

_ALLOCATIONS = {torch.empty, torch.zeros, torch.ones, torch.full, torch.empty_like, torch.zeros_like}
_ALLOCATIONS |= {Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full}
_SLICES = {Tensor.__getitem__, Tensor.narrow, torch.narrow}
WRITES = {Tensor.__setitem__, Tensor.copy_, Tensor.add_, Tensor.__iadd__, Tensor.addcmul_, Tensor.sub_, Tensor.__isub__}
WATCHED = _ALLOCATIONS | _SLICES | WRITES

_MAX_DIMS = 3  # a tensor with more is a video or a cache of keys, which is better left whole


class _Slice(NamedTuple):
    base: Tensor
    function: Callable[..., Tensor]
    arguments: tuple[Any, ...]


class Assembler:
    """Watches the allocations of one call.

    It knows a tensor by the identity of its storage, since `swap_tensors` refuses one that has a weak reference, and a
    strong one would keep its memory.
    """

    def __init__(self, split_policy: SplitPolicy) -> None:
        self._split_policy = split_policy
        self._allocated: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()
        self._last_slice: tuple[int, _Slice] | None = None  # with the id of the tensor that it made

    def note(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """Remember the result of an allocation, or the latest slice of one."""
        if type(result) is not Tensor or "out" in kwargs or not 1 < result.ndim <= _MAX_DIMS:
            return
        if func in _ALLOCATIONS and result.layout == torch.strided:
            self._allocated[id(result)] = result.untyped_storage()
        elif func in _SLICES and not kwargs and self._is_allocated(args[0]) and all(map(_is_slicing, args[1:])):
            self._last_slice = id(result), _Slice(args[0], func, args[1:])

    def shard_target(self, func: Callable[..., Any], args: tuple[Any, ...]) -> None:
        """If this write puts sharded tokens into an allocated tensor, or into a slice of one, shard that tensor."""
        target, last, self._last_slice = args[0], self._last_slice, None
        if type(target) is not Tensor or (func is Tensor.__setitem__ and not _is_slicing(args[1])):
            return
        sliced = last[1] if last is not None and last[0] == id(target) and _makes(last[1], target) else None
        stream = target if sliced is None else sliced.base
        dim = _token_dim(stream, args[1:]) if self._is_allocated(stream) else None
        if dim is None or not torch_private.has_no_other_alias(stream, None if sliced is None else target):
            return
        with torch.inference_mode(stream.is_inference()):
            split = self._split_policy.split(dim, dim + 1, stream.shape[dim])
            sharded = redistribute(stream, split, "a stream that is filled by slices")
        if sliced is not None:
            torch.utils.swap_tensors(target, torch.empty(0))  # the slice must let go of its base first
        torch.utils.swap_tensors(stream, sharded)
        if sliced is not None:
            torch.utils.swap_tensors(target, sliced.function(stream, *sliced.arguments))

    def _is_allocated(self, x: Any) -> bool:
        storage = self._allocated.get(id(x))
        if storage is None or type(x) is not Tensor or x.layout != torch.strided:
            return False
        return storage is x.untyped_storage()


def _makes(sliced: _Slice, x: Tensor) -> bool:
    """Return whether `x` is that slice, and not a later tensor that has its id."""
    return x.is_set_to(sliced.function(sliced.base, *sliced.arguments))


def _token_dim(stream: Tensor, operands: tuple[Any, ...]) -> int | None:
    """Return the dimension of `stream` that gets the tokens of a sharded operand, or None if it should stay whole."""
    values = [x for x in operands if isinstance(x, Tensor)]
    value = next((x for x in values if split_of(x) is not None and not is_split_by_heads(x)), None)
    if value is None or (split := split_of(value)) is None or needs_grad(stream, *values):
        return None
    dim = split.start + stream.ndim - value.ndim
    has_rows = split.stop == split.start + 1 < value.ndim and dim >= 0 and stream.shape[dim] >= value.shape[split.start]
    return dim if has_rows and stream.is_contiguous() and stream.device == value.device else None


def _is_slicing(index: Any) -> bool:
    parts = index if type(index) is tuple else (index,)
    return all(type(part) in (slice, int) or part is Ellipsis for part in parts)
