"""The patches of torch: of checkpoints, `autograd.Function` and the hooks on saved tensors.

Each is tried once before it is trusted.
"""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor

from . import _find, _Missing, _needs

T = TypeVar("T")
SavedTensorHooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]
"""A function that packs a tensor that autograd saves, and one that unpacks it."""


class _Patch:
    """Replaces one attribute of a class until `undo` is called."""

    def __init__(self, replacement: Any) -> None:
        self._replacement = replacement
        self._is_installed = False
        self.owner: Any = None
        self.original: Any = None  # None if the class only inherited the attribute
        self.callback: Any = None

    def install(self, owner: type, name: str, callback: Callable[..., Any]) -> Callable[[], None]:
        self.callback = callback
        if not self._is_installed:
            self.owner = owner
            self.original = vars(owner).get(name)
            self._is_installed = True
            setattr(owner, name, self._replacement)

        def undo() -> None:
            if vars(owner).get(name) is not self._replacement:
                return  # another library has patched over ours and calls it, so it must stay
            self._is_installed = False
            if self.original is None:
                delattr(owner, name)
            else:
                setattr(owner, name, self.original)

        return undo


def _init_checkpoint_frame(self: Any, *args: Any, **kwargs: Any) -> None:
    _checkpoint_patch.original(self, *args, **kwargs)
    self.recompute_fn, may_stop_early = _checkpoint_patch.callback(self.recompute_fn)
    self.early_stop = self.early_stop and may_stop_early


def _apply_function(cls: Any, *args: Any, **kwargs: Any) -> Any:
    patch = _function_patch
    apply = super(patch.owner, cls).apply if patch.original is None else patch.original.__get__(None, cls)
    return patch.callback(cls, apply, args, kwargs)


def _enter_saved_tensors_hooks(self: Any) -> None:
    _saving_patch.original(self)
    hooks = _top_hooks(True)
    if hooks is not None and (adapted := _saving_patch.callback(hooks)) is not hooks:
        _pop_hooks()
        _push_hooks(*adapted)


_OFFLOADING = "offloading a followed model's activations"
_top_hooks = _find("torch._C._autograd:_top_saved_tensors_default_hooks", _OFFLOADING)
_push_hooks = _find("torch._C._autograd:_push_saved_tensors_default_hooks", _OFFLOADING)
_pop_hooks = _find("torch._C._autograd:_pop_saved_tensors_default_hooks", _OFFLOADING)
_saving_patch = _Patch(_enter_saved_tensors_hooks)
_checkpoint_patch, _function_patch = _Patch(_init_checkpoint_frame), _Patch(classmethod(_apply_function))
_WATCHING = "following, attention-only mode or training by a plan"

# Where `apply` can be patched. Up to torch 2.13, `Function.apply` calls the one of the class beneath it, so a patch
# there also reaches an `apply` that was bound earlier. From 2.14, `Function.apply` is the C function itself.
_FUNCTION_CLASSES = ("torch.autograd.function:_SingleLevelFunction", "torch.autograd:Function")


@_needs(_WATCHING, "torch.utils.checkpoint:_CheckpointFrame")
def patch_checkpoints(adapt: Callable[[Callable[..., Any]], tuple[Callable[..., Any], bool]]) -> Callable[[], None]:
    """Pass each new non-reentrant checkpoint's recompute function through `adapt`, and return how to undo that.

    `adapt` returns the function to run in its place, and whether the recomputation may stop early.
    """
    if not _checkpoint_patch_works():
        _Missing("a checkpoint that recomputes through _CheckpointFrame.recompute_fn", _WATCHING)()
    return _checkpoint_patch.install(torch.utils.checkpoint._CheckpointFrame, "__init__", adapt)


def patch_autograd_functions(around: Callable[..., Any]) -> Callable[[], None]:
    """Call `around(cls, apply, args, kwargs)` for each `autograd.Function.apply`, and return how to undo that."""
    if (owner := _function_class_to_patch()) is None:
        _Missing("an autograd.Function whose apply can be patched", _WATCHING)()
    return _function_patch.install(owner, "apply", around)


def patch_saved_tensor_hooks(adapt: Callable[[SavedTensorHooks], SavedTensorHooks]) -> Callable[[], None]:
    """Pass each pair of hooks that is entered from now on through `adapt`, and return how to undo that.

    The patch only saves memory, so it is left out on a release of torch where it does not work.
    """
    if not _saving_patch_works():
        return lambda: None
    return _saving_patch.install(torch.autograd.graph.saved_tensors_hooks, "__enter__", adapt)


@contextlib.contextmanager
def adapting_current_hooks(adapt: Callable[[SavedTensorHooks], SavedTensorHooks]) -> Iterator[None]:
    """Inside the block, pass the saved-tensor hooks that are already in force, if any, through `adapt`."""
    hooks = _top_hooks(True) if _saving_patch_works() else None
    if hooks is None or (adapted := adapt(hooks)) is hooks:
        yield
        return
    with torch.autograd.graph.saved_tensors_hooks(*adapted):
        yield


def class_of_bound_apply(value: object) -> type | None:
    """Return the class if `value` is the C function behind `SomeFunction.apply`, which no patch of ours can reach."""
    if type(value) is types.BuiltinMethodType and value.__name__ == "apply":
        owner = value.__self__
        if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
            return owner
    return None


class _Negate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return -x


def binds_apply_in_c() -> bool:
    """Return whether this release of torch can bind an `apply` that our patch does not reach."""
    return _function_class_to_patch() is torch.autograd.Function


def _tried_once(check: Callable[[], T]) -> Callable[[], T]:
    """A check installs and removes its patch, so a second thread must wait for its answer and not repeat it."""
    cached, lock = functools.cache(check), threading.Lock()

    @functools.wraps(check)
    def answer() -> T:
        with lock:
            return cached()

    return answer


def _holds(check: Callable[[], bool]) -> bool:
    """Run a check of a patch. A new thread inherits none of the caller's modes, such as inference or fake tensors."""
    with ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(check)
    return outcome.exception() is None and outcome.result()


@_tried_once
def _function_class_to_patch() -> type | None:
    """Try the patch on each candidate, because a name can outlive the calls that used to pass through it."""

    def is_reached(owner: type) -> bool:
        seen = []

        def around(cls: type, apply: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            seen.append(cls)
            return apply(*args, **kwargs)

        undo = _function_patch.install(owner, "apply", around)
        try:
            result = _Negate.apply(torch.ones((), device="cpu", requires_grad=True))
        finally:
            undo()
        return _Negate in seen and result.item() == -1 and result.requires_grad

    candidates = (_find(name, _WATCHING) for name in _FUNCTION_CLASSES)
    return next((x for x in candidates if isinstance(x, type) and _holds(functools.partial(is_reached, x))), None)


@_tried_once
def _checkpoint_patch_works() -> bool:
    def recomputes_to_the_end() -> bool:
        events = []

        def sine(x: Tensor) -> Tensor:
            result = x.sin()
            events.append("end")
            return result

        def adapt(recompute: Callable[..., Any]) -> tuple[Callable[..., Any], bool]:
            def announced(*args: Any, **kwargs: Any) -> Any:
                events.append("again")
                return recompute(*args, **kwargs)

            return announced, False

        x = torch.ones((), device="cpu", requires_grad=True)
        undo = _checkpoint_patch.install(torch.utils.checkpoint._CheckpointFrame, "__init__", adapt)
        try:
            result = torch.utils.checkpoint.checkpoint(sine, x, use_reentrant=False, preserve_rng_state=False)
        finally:
            undo()
        _ = result.grad_fn._saved_self  # reading a saved tensor recomputes it, without starting autograd's threads
        return events == ["end", "again", "end"]

    return _holds(recomputes_to_the_end)


@_tried_once
def _saving_patch_works() -> bool:
    def reaches_autograd() -> bool:
        hooks, x = torch.autograd.graph.saved_tensors_hooks, torch.ones((), device="cpu", requires_grad=True)
        undo = _saving_patch.install(hooks, "__enter__", lambda given: (given[0], torch.neg))
        try:
            with hooks(Tensor.detach, Tensor.detach):
                result = x.sin()
        finally:
            undo()
        return result.grad_fn._saved_self.item() == -1 and _top_hooks(True) is None  # type: ignore[union-attr]

    return _holds(reaches_autograd)
