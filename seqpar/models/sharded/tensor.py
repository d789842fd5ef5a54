"""`ShardedTensor`, and conversions to and from it that bypass autograd."""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ... import torch_private
from ...comm import Comm
from ...torch_private import eager
from ...torch_private.selective import hidden_from_policy
from .. import origins
from . import shard_ops
from .spec import DeferredView, ShardSpec, TensorMeta, TokenSplit, dense_spec, make_spec, over_same_dims


@dataclass(slots=True)
class SharedStorage:
    """The state that a sharded tensor shares with its views."""

    local: Tensor
    spec: ShardSpec
    comm: Comm  # this reference keeps the group alive for as long as the tensor
    # Once code has asked for the tensor's memory, this full storage holds the values in place of `local`.
    exposed: Tensor | None = None
    is_cache: bool = False  # whether `shard_cache` made it

    @hidden_from_policy
    def expose(self) -> Tensor:
        """Gather the values into a full storage, which holds them from now on."""
        if self.exposed is None:
            tensor_meta = _base(self.spec)
            with torch.no_grad():
                values = shard_ops.gather(self.local, tensor_meta, self.spec.split, "raw memory")
                self.exposed = values.new_empty(tensor_meta.extent())
                _without_broadcast(self._full_view()).copy_(_without_broadcast(values, tensor_meta.stride))
        return self.exposed

    @hidden_from_policy
    def unexpose(self) -> None:
        """Copy this rank's values back into `local`, and drop the full storage."""
        if self.exposed is not None:
            with torch.no_grad():
                _without_broadcast(self.local).copy_(
                    _without_broadcast(shard_ops.local_shard(self._full_view(), self.spec.split), self.local.stride())
                )
            self.exposed = None

    def _full_view(self) -> Tensor:
        assert self.exposed is not None
        return self.exposed.as_strided(*_base(self.spec)[:3])


class ShardedTensor(Tensor):
    """A tensor that reports its full shape, and holds only this rank's tokens in `local`.

    Autograd runs above it, so the graph is the same as on one device, and the backward pass runs on shards too.
    """

    local: Tensor
    spec: ShardSpec
    store: SharedStorage
    dispatch: ClassVar[Callable[..., Any]]  # set by `dispatch.py`, which imports this module

    __torch_function__ = torch_private.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: Any, local: Tensor, spec: ShardSpec, store: SharedStorage | None = None, like: Any = None
    ) -> "ShardedTensor":
        """For a view, `store` is that of its base. `like` replaces the spec's shape and strides with symbolic ones."""
        shape, stride, offset, dtype = spec.tensor_meta
        if like is not None:
            shape, stride = like
        self = torch_private.wrapper(cls, shape, stride, offset, dtype, local.device)
        self.local, self.spec, self.store = local, spec, store or SharedStorage(local, spec, Comm.find(spec.split.comm))
        return self

    def __init__(self, *args: Any) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return ShardedTensor.dispatch(func, types, args, kwargs or {})

    def as_subclass(self, cls: Any) -> Any:
        """torch calls this to give a result the class of an operand, such as a weight. A sharded result stays so."""
        return self

    # torch.compile needs the next three methods.

    @eager
    def __tensor_flatten__(self) -> tuple[list[str], tuple[TokenSplit, DeferredView | None]]:
        self.store.unexpose()
        return ["local"], (self.spec.split, self.spec.deferred)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, shape: Any, stride: Any) -> "ShardedTensor":
        split, deferred = context
        local = inner["local"]
        dtype = (
            local.dtype if deferred is None else apply_deferred_views(deferred.base.to_meta_tensor(), deferred).dtype
        )
        tensor_meta = TensorMeta(tuple(map(int, shape)), tuple(map(int, stride)), 0, dtype)
        return ShardedTensor(local, make_spec(tensor_meta, split, deferred), None, (shape, stride))

    def __coerce_same_metadata_as_tangent__(self, context: Any, kind: type | None = None) -> Tensor:
        return redistribute(self, None if kind is Tensor else context[0], "backward")

    # A user's gradient hook, and `retain_grad`, get the full gradient.

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> Any:
        if origins.is_library(hook):
            return super().register_hook(hook)
        return super().register_hook(lambda grad: hook(full_tensor(grad, "a hook")))

    def retain_grad(self) -> None:
        alive, passes = weakref.ref(self), itertools.count()

        def keep(grad: Tensor) -> None:
            grad, x = full_tensor(grad, "retain_grad"), alive()
            if x is not None:
                x.grad = x.grad + grad if next(passes) and x.grad is not None else grad.clone()

        if not self.is_leaf and not self.is_retained():
            vars(self)["retained"] = super().register_hook(keep)

    def is_retained(self) -> bool:
        return "retained" in vars(self)

    # Code that asks for the tensor's memory gets that of the full tensor, and its writes take effect.

    def data_ptr(self) -> int:
        return super().data_ptr() if torch_private.is_tracing() else self.materialize().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return super().untyped_storage() if torch_private.is_tracing() else self.materialize().untyped_storage()

    @eager
    def numpy(self, *, force: bool = False) -> Any:
        return self.materialize().requires_grad_(self.requires_grad).numpy(force=force)

    @eager
    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.materialize().__dlpack__(*args, **kwargs)

    @eager
    @hidden_from_policy
    def materialize(self) -> Tensor:
        """Return a plain view of the full storage, which from now on holds the values of this tensor and its views."""
        shape, stride, offset, dtype = self.spec.tensor_meta
        storage = self.store.expose().untyped_storage()
        return torch.empty(0, dtype=dtype, device=self.local.device).set_(storage, offset, shape, stride)

    @eager
    def tolist(self) -> Any:
        return redistribute(self, None, "tolist").tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return redistribute(self, None, "deepcopy").requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return redistribute(self, None, "pickle").requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else super().__format__(spec)

    def __repr__(self) -> str:  # type: ignore[override]
        """This does not communicate, because a debugger or a log line may call it on one rank only."""
        shape, _, _, dtype = self.spec.tensor_meta
        return f"Sharded(shape={shape}, dtype={dtype}, on this rank: {self.spec.local_shape})"


def split_of(x: Tensor) -> TokenSplit | None:
    """Return the split of `x`, or None if it is a plain tensor or cannot be used without gathering."""
    described = isinstance(x, ShardedTensor) and x.spec.deferred is None and x.store.exposed is None
    return x.spec.split if described else None  # type: ignore[attr-defined]


def is_split_by_heads(x: Any) -> bool:
    return isinstance(x, ShardedTensor) and x.spec.split.by_heads


def can_change_dim(old: TokenSplit, new: TokenSplit) -> bool:
    """Return whether one all-to-all turns the split `old` into `new`, which is along another dimension."""
    return old.comm == new.comm and old.stop - old.start == new.stop - new.start == 1


def from_local(
    local: Tensor, shape: tuple[int, ...], split: TokenSplit, order: tuple[int, ...] | None = None
) -> ShardedTensor:
    """Wrap this rank's shard. `order` holds strides that order the dimensions in memory; the default is contiguous."""
    if type(local) is not Tensor and type(local).__torch_dispatch__ is Tensor.__torch_dispatch__:
        local = Tensor.as_subclass(local, Tensor)  # a weight's class has spread to this activation
    spec = dense_spec(shape, order, local.dtype, split)
    return ShardedTensor(shard_ops.with_strides(local, spec.local_stride), spec)


def full_tensor(x: Tensor, reason: str) -> Tensor:
    """Gather `x` into a plain tensor. `reason` names the operation for `Handle.explain`."""
    if not isinstance(x, ShardedTensor):
        return x
    if x.store.exposed is not None:
        return x.materialize()
    if 0 in x.spec.tensor_meta.shape:
        return x.local.new_empty(x.spec.tensor_meta.shape, dtype=x.dtype)
    return apply_deferred_views(full_base(x, reason), x.spec.deferred)


def full_base(x: ShardedTensor, reason: str) -> Tensor:
    """Gather the tensor that `x.local` is a shard of, without applying any deferred view."""
    return shard_ops.gather(x.local, _base(x.spec), x.spec.split, reason)


def redistribute(x: Tensor, split: TokenSplit | None, reason: str) -> Tensor:
    """Return the same values with another split, or as a full plain tensor if `split` is None."""
    old = split_of(x)
    if split is None:
        return full_tensor(x, reason)
    if split == old:
        return x
    shape = tuple(map(int, x.shape))
    if old is not None and isinstance(x, ShardedTensor):
        if old[:3] == split[:3]:
            return from_local(shard_ops.resplit(x.local, x.spec.tensor_meta, old, split), shape, split)
        if (wide := over_same_dims(old, split, shape)) is not None:
            moved = shard_ops.resplit(x.local.reshape(wide[0].local_shape(shape)), x.spec.tensor_meta, *wide)
            return from_local(moved.reshape(split.local_shape(shape)), shape, split)
        if can_change_dim(old, split):
            return from_local(shard_ops.change_shard_dim(x.local, x.spec.tensor_meta, old, split), shape, split)
    # This copies, because a view would keep the full tensor alive.
    return from_local(
        shard_ops.local_shard(full_tensor(x, reason), split).clone(memory_format=torch.contiguous_format), shape, split
    )


def _base(spec: ShardSpec) -> TensorMeta:
    return spec.deferred.base if spec.deferred else spec.tensor_meta


def apply_deferred_views(base: Tensor, deferred: DeferredView | None) -> Tensor:
    for step in deferred.steps if deferred else ():
        base = step(base)
    return base


def _without_broadcast(x: Tensor, stride: tuple[int, ...] | None = None) -> Tensor:
    """Keep one element of each dimension whose stride is 0, so that the result can be written to."""
    return x[tuple(slice(None if step else 1) for step in stride or x.stride())]
