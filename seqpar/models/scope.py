"""The torch function mode that is active during a model's call, and how other code finds it."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import torch_private
from .call import ModelCall
from .sdpa_call import SDPA
from .stats import ATTENTION, CONVOLUTIONS, PRODUCTS, opaque_attention_work

_thread = threading.local()
SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_INTERCEPTED = {SET_DATA, SDPA, torch_private.linear, F.multi_head_attention_forward, *CONVOLUTIONS, *PRODUCTS}


def may_be_intercepted(func: Any) -> bool:
    """Return whether a scope may have to do more than call `func`. It runs for every torch function, so it is quick."""
    return func in _INTERCEPTED or type(func) in torch_private.OPERATOR_TYPES


class CallScope(TorchFunctionMode):
    """Sees every torch function in one call of a model, and again when a checkpoint recomputes a part of that call."""

    follows = False
    watches_autograd = True  # whether it needs to see checkpoints and autograd functions

    def __init__(self, call: ModelCall) -> None:
        super().__init__()
        self.call = call
        self.is_entered = False  # whether this scope is on torch's stack of function modes
        # The mode sets this to what must be in force whenever a part of the call runs or is recomputed.
        self.context: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Make this the thread's current scope, set up its context, and enter it unless it is already current."""
        outer, _thread.scope = current_scope(), self
        try:
            with self.context(), contextlib.nullcontext() if outer is self else self.entered():
                yield
        finally:
            _thread.scope = outer

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Push this scope on torch's stack of function modes."""
        before, self.is_entered = self.is_entered, True
        try:
            with self:
                yield
        finally:
            self.is_entered = before

    def for_recomputation(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `function` so that it runs in this scope, whether it is called now or in the backward pass."""

        def run(*args: Any, **kwargs: Any) -> Any:
            with self.active():
                return function(*args, **kwargs)

        return run

    def apply(self, cls: type, apply: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Called in place of an `autograd.Function`'s `apply`, which is passed as `apply`."""
        return apply(*args, **kwargs)

    def count_opaque_attention(self, inputs: Sequence[Any]) -> None:
        """Count a call of code that we cannot see into as unsharded attention, if its inputs look like q, k and v."""
        work = opaque_attention_work([x for x in inputs if isinstance(x, Tensor)])
        self.call.stats.count(ATTENTION, work, spread=self.call.mesh.size == 1)

    @contextlib.contextmanager
    def counting_opaque_attention(self, inputs: Sequence[Any]) -> Iterator[None]:
        """Like `count_opaque_attention` for the code in the block, unless an attention inside it is counted."""
        before = self.call.stats.attention_so_far()
        yield
        if self.call.stats.attention_so_far() == before:
            self.count_opaque_attention(inputs)

    def run_unchanged(self, func: Callable[..., Any], types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a torch function that this scope does not change, but keep the scope on for any model code inside it."""
        if func is Tensor.unflatten:  # Dynamo cannot trace the method under a mode
            return torch.unflatten(*args, **kwargs)
        if func is F.multi_head_attention_forward and hasattr(torch.overrides, "redispatch_function"):
            with self:  # it calls SDPA inside, where a mode is normally off
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        if torch.compiler.is_dynamo_compiling() and torch_private.is_traced_checkpoint(func):
            # Dynamo traces a checkpoint's function with this mode off, and there it refuses any side effect, even one
            # that is undone at once.
            def body(*inner: Any, **options: Any) -> Any:
                return torch_private.allow_side_effects(self._under, args[0], inner, options)

            return func(body, *args[1:], **kwargs)
        return func(*args, **kwargs)

    def _under(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self:
            return function(*args, **kwargs)


def current_scope() -> CallScope | None:
    """Return the scope of the model call that this thread is in, if any."""
    return getattr(_thread, "scope", None)


def is_followed() -> bool:
    """Return whether all ranks now run the same operators on sharded tensors, so that results may stay sharded."""
    scope = current_scope()
    return (scope is not None and scope.follows) or torch_private.in_backward() or torch_private.is_tracing()


@dataclass
class CurrentCall:
    """The scope of a model's call in progress, or of the call whose backward pass is running.

    The wrappers and hooks that seqpar puts on submodules read it, and do nothing while it is None.
    """

    scope: CallScope | None = None
    _open: list[CallScope] = field(default_factory=list)

    @contextlib.contextmanager
    def set_to(self, scope: CallScope) -> Iterator[None]:
        """Calls nest if the whole model is checkpointed, and those that share a backward pass end in any order."""
        self._open.append(scope)
        self.scope = scope
        try:
            yield
        finally:
            del self._open[max(index for index, other in enumerate(self._open) if other is scope)]
            self.scope = self._open[-1] if self._open else None
