"""A tensor that shows its whole shape and holds this rank's tokens.

Autograd runs above it, so the graph is the one-device graph, and the backward pass is followed like the forward one.
"""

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
from .. import origins
from . import parts
from .layout import Deferred, Form, Geometry, Split, dense_form, form_of


@dataclass(slots=True)
class Store:
    """What a sharded tensor and its views share."""

    local: Tensor
    form: Form
    comm: Comm  # kept alive for as long as the tensor
    exposed: Tensor | None = None  # the whole storage, which holds the values once someone has asked for its address

    def expose(self) -> Tensor:
        if self.exposed is None:
            geometry = _base(self.form)
            with torch.no_grad():
                whole = parts.gather(self.local, geometry, self.form.split, "raw memory")
                self.exposed = whole.new_empty(geometry.extent())
                _distinct(self._whole()).copy_(_distinct(whole, geometry.stride))
        return self.exposed

    def settle(self) -> None:
        """Go back to holding a part."""
        if self.exposed is not None:
            with torch.no_grad():
                _distinct(self.local).copy_(_distinct(parts.cut(self._whole(), self.form.split), self.local.stride()))
            self.exposed = None

    def _whole(self) -> Tensor:
        assert self.exposed is not None
        return self.exposed.as_strided(*_base(self.form)[:3])


class Sharded(Tensor):
    local: Tensor
    form: Form
    store: Store
    dispatch: ClassVar[Callable[..., Any]]  # `dispatch.run`

    __torch_function__ = torch_private.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, local: Tensor, form: Form, store: Store | None = None, like: Any = None) -> "Sharded":
        """`store` is the base's, for a view. `like` overrides the form's shape and strides with symbolic ones."""
        shape, stride, offset, dtype = form.geometry
        if like is not None:
            shape, stride = like
        self = torch_private.wrapper(cls, shape, stride, offset, dtype, local.device)
        self.local, self.form, self.store = local, form, store or Store(local, form, Comm.find(form.split.comm))
        return self

    def __init__(self, *args: Any) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return Sharded.dispatch(func, types, args, kwargs or {})

    # What torch.compile needs.

    @eager
    def __tensor_flatten__(self) -> tuple[list[str], tuple[Split, Deferred | None]]:
        self.store.settle()
        return ["local"], (self.form.split, self.form.deferred)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, shape: Any, stride: Any) -> "Sharded":
        split, deferred = context
        local = inner["local"]
        dtype = local.dtype if deferred is None else replayed(deferred.base.meta(), deferred).dtype
        geometry = Geometry(tuple(map(int, shape)), tuple(map(int, stride)), 0, dtype)
        return Sharded(local, form_of(geometry, split, deferred), None, (shape, stride))

    def __coerce_same_metadata_as_tangent__(self, context: Any, kind: type | None = None) -> Tensor:
        return moved(self, None if kind is Tensor else context[0], "backward")

    # Users see whole gradients.

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> Any:
        if origins.is_library(hook):
            return super().register_hook(hook)
        return super().register_hook(lambda grad: hook(whole(grad, "a hook")))

    def retain_grad(self) -> None:
        alive, passes = weakref.ref(self), itertools.count()

        def keep(grad: Tensor) -> None:
            grad, x = whole(grad, "retain_grad"), alive()
            if x is not None:
                x.grad = x.grad + grad if next(passes) and x.grad is not None else grad.clone()

        if not self.is_leaf and "retained" not in vars(self):
            vars(self)["retained"] = super().register_hook(keep)

    # Code that wants memory gets that of the whole tensor, and what it writes there counts.

    def data_ptr(self) -> int:
        return super().data_ptr() if torch_private.is_tracing() else self.in_memory().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return super().untyped_storage() if torch_private.is_tracing() else self.in_memory().untyped_storage()

    @eager
    def numpy(self, *, force: bool = False) -> Any:
        return self.in_memory().requires_grad_(self.requires_grad).numpy(force=force)

    @eager
    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.in_memory().__dlpack__(*args, **kwargs)

    @eager
    def in_memory(self) -> Tensor:
        """A plain view of the whole storage, which from now on holds the values of this tensor and of its views."""
        shape, stride, offset, dtype = self.form.geometry
        storage = self.store.expose().untyped_storage()
        return torch.empty(0, dtype=dtype, device=self.local.device).set_(storage, offset, shape, stride)

    @eager
    def tolist(self) -> Any:
        return moved(self, None, "tolist").tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return moved(self, None, "deepcopy").requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return moved(self, None, "pickle").requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else super().__format__(spec)

    def __repr__(self) -> str:  # type: ignore[override]
        """It sends nothing: a debugger or a log line may ask on one rank."""
        shape, _, _, dtype = self.form.geometry
        return f"Sharded(shape={shape}, dtype={dtype}, on this rank: {self.form.local_shape})"


def split_of(x: Tensor) -> Split | None:
    """None if `x` cannot be used without gathering, or is whole."""
    described = isinstance(x, Sharded) and x.form.deferred is None and x.store.exposed is None
    return x.form.split if described else None  # type: ignore[attr-defined]


def from_part(local: Tensor, shape: tuple[int, ...], split: Split, order: tuple[int, ...] | None = None) -> Sharded:
    """`order` are strides that order the dimensions in memory; by default the tensor is contiguous."""
    form = dense_form(shape, order, local.dtype, split)
    return Sharded(parts.strided(local, form.local_stride), form)


def whole(x: Tensor, why: str) -> Tensor:
    if not isinstance(x, Sharded):
        return x
    if x.store.exposed is not None:
        return x.in_memory()
    if 0 in x.form.geometry.shape:
        return x.local.new_empty(x.form.geometry.shape, dtype=x.dtype)
    return replayed(whole_base(x, why), x.form.deferred)


def whole_base(x: Sharded, why: str) -> Tensor:
    """The whole of which `x.local` is a part."""
    return parts.gather(x.local, _base(x.form), x.form.split, why)


def moved(x: Tensor, split: Split | None, why: str) -> Tensor:
    """The same values with another split, or whole."""
    old = split_of(x)
    if split is None:
        return whole(x, why)
    if split == old:
        return x
    shape = tuple(map(int, x.shape))
    if old is not None and isinstance(x, Sharded):
        if old[:3] == split[:3]:
            return from_part(parts.resplit(x.local, x.form.geometry, old, split), shape, split)
        if old.stop - old.start == split.stop - split.start == 1:
            return from_part(parts.regroup(x.local, x.form.geometry, old, split), shape, split)
    # A copy: a view would keep the whole tensor alive.
    return from_part(parts.cut(whole(x, why), split).clone(memory_format=torch.contiguous_format), shape, split)


def _base(form: Form) -> Geometry:
    return form.deferred.base if form.deferred else form.geometry


def replayed(base: Tensor, deferred: Deferred | None) -> Tensor:
    for step in deferred.steps if deferred else ():
        base = step(base)
    return base


def _distinct(x: Tensor, stride: tuple[int, ...] | None = None) -> Tensor:
    """Without the repeats that expanding made."""
    return x[tuple(slice(None if step else 1) for step in stride or x.stride())]
