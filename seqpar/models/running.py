"""The model call that this thread is in, and how it reaches code that runs apart from the model's `forward`."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import torch_private
from .ledger import ATTENTION, CONVOLUTIONS, PRODUCTS, hidden_attention
from .sdpa_call import SDPA

if TYPE_CHECKING:
    from .streams import Call

_thread = threading.local()
SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_NOTABLE = {SET_DATA, SDPA, F.linear, F.multi_head_attention_forward, *CONVOLUTIONS, *PRODUCTS}


def is_notable(func: Any) -> bool:
    """Whether a scope may have more to do than to call it. Most calls end here, so it is quick."""
    return func in _NOTABLE or type(func) in torch_private.OPERATOR_TYPES


class Scope(TorchFunctionMode):
    """Sees every torch function in one call of a model, and again wherever a checkpoint repeats a part of it."""

    follows = False

    def __init__(self, call: "Call") -> None:
        super().__init__()
        self.call = call

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        outer, _thread.scope = current(), self
        try:
            with self.call.surroundings(), contextlib.nullcontext() if outer is self else self.entered():
                yield
        finally:
            _thread.scope = outer

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        before, self.call.intercepting = self.call.intercepting, True
        try:
            with self:
                yield
        finally:
            self.call.intercepting = before

    def repeated(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, to be run now or in the backward pass."""

        def run(*args: Any, **kwargs: Any) -> Any:
            with self.active():
                return function(*args, **kwargs)

        return run

    def apply(self, cls: type, apply: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Stands in for an `autograd.Function`'s `apply`."""
        if not self.call.sharded and not cls.__module__.startswith(("torch.", "seqpar")):
            self.count_hidden(args)
        return apply(*args, **kwargs)

    def count_hidden(self, inputs: Sequence[Any]) -> None:
        """Code that we cannot see into runs whole, and may be attention."""
        work = hidden_attention([x for x in inputs if isinstance(x, Tensor)])
        self.call.ledger.count(ATTENTION, work, spread=self.call.mesh.size == 1)

    def plainly(self, func: Callable[..., Any], types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a function that is none of our business."""
        if func is Tensor.unflatten:  # Dynamo cannot trace the method under a mode
            return torch.unflatten(*args, **kwargs)
        if func is F.multi_head_attention_forward and hasattr(torch.overrides, "redispatch_function"):
            with self:  # it calls SDPA inside, where a mode is normally off
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        if torch.compiler.is_dynamo_compiling() and torch_private.is_traced_checkpoint(func):
            # Dynamo reads its function with this mode off, and refuses there even a change that is undone at once.
            def body(*inner: Any, **options: Any) -> Any:
                return torch_private.allow_side_effects(self._under, args[0], inner, options)

            return func(body, *args[1:], **kwargs)
        return func(*args, **kwargs)

    def _under(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self:
            return function(*args, **kwargs)


def current() -> Scope | None:
    return getattr(_thread, "scope", None)


def is_followed() -> bool:
    """Whether all ranks are now running the same operations on sharded tensors, so that their results may stay so."""
    scope = current()
    return (scope is not None and scope.follows) or torch_private.in_backward() or torch_private.is_tracing()


@functools.cache
def install() -> None:
    """torch shows neither checkpoints nor autograd functions to a mode. Outside our calls, both run as ever."""

    def checkpointed(function: Callable[..., Any]) -> tuple[Callable[..., Any], bool]:
        scope = current()
        if scope is None or torch_private.is_tracing():
            return function, True
        return scope.repeated(function), not scope.call.hooks_differ

    def applied(cls: type, apply: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        scope = current()
        if scope is None or torch_private.is_tracing():
            return apply(*args, **kwargs)
        if cls is torch.utils.checkpoint.CheckpointFunction:
            return apply(scope.repeated(args[0]), *args[1:], **kwargs)
        return scope.apply(cls, apply, args, kwargs)

    torch_private.watch_checkpoints(checkpointed)
    torch_private.watch_autograd_functions(applied)
