"""Intercept flash-attn, FlexAttention and SageAttention in a followed model.

torch's function modes do not see these functions, so every name that refers to one is rebound to a wrapper. Outside a
followed call, the wrapper just calls the function. Inside one, each rank calls it on its share of the heads or of the
queries, so that every option keeps its meaning and its saving. A function that has been declared token-wise is
rebound here too.
"""

import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ... import torch_private
from ..follow import declarations
from ..follow.follower import FollowScope
from ..scope import current_scope
from . import flash, flex

_FLASH_MODULES = (
    "flash_attn",
    "flash_attn.flash_attn_interface",
    "flash_attn.cute",
    "flash_attn.cute.interface",
    "flash_attn_interface",
    "flash_attn_3.flash_attn_interface",
)
_FLASH_NAMES = [
    f"flash_attn{kind}{packed}_func" for kind in ("", "_varlen") for packed in ("", "_kvpacked", "_qkvpacked")
]
_SAGE_NAMES = [
    f"sageattn{kind}"
    for kind in ("", "_varlen", "_qk_int8_pv_fp16_triton", "_qk_int8_pv_fp16_cuda", "_qk_int8_pv_fp8_cuda")
]
_ATTENTION_NAMES = {*_FLASH_NAMES, *_SAGE_NAMES}
_FLEX_MODULE = "torch.nn.attention.flex_attention"

Handler = Callable[[FollowScope, Callable[..., Any], dict[str, Any]], Any]


_patchers: "weakref.WeakSet[AttentionPatcher]" = weakref.WeakSet()  # those whose models need the patches
_originals: dict[Callable[..., Any], Callable[..., Any]] = {}  # for each wrapper, the function that it replaces


class AttentionPatcher:
    """Patches the names for one followed model. Names in Python modules are restored when the last model is removed."""

    def __init__(self) -> None:
        self._searched: Any = None
        self._modules: list[nn.Module] = []

    def patch(self, modules: Iterable[nn.Module]) -> None:
        """Search again only if the model has changed, or the program has imported something."""
        modules = list(modules)
        imported = len(sys.modules), [id(sys.modules.get(name)) for name in _FLASH_MODULES]
        state = imported, len(declarations.functions), list(map(id, modules))
        if self in _patchers and state == self._searched:
            return
        _patchers.add(self)
        self._searched, self._modules = state, modules
        if not ((handlers := _handlers()) or declarations.functions):
            return
        for namespace, name, function in _functions_in([*_python_modules(), *_with_processors(modules)]):
            target = function.func if isinstance(function, functools.partial) else function
            if function in declarations.functions:
                namespace[name] = declarations.functions[function]
                _originals[namespace[name]] = function
            elif not hasattr(target, "seqpar_original"):
                inner = torch_private.uncompiled(target)
                if (handler := handlers.get(getattr(inner, "seqpar_original", inner))) is not None:
                    namespace[name] = (_wrap if target is function else _wrap_partial)(function, handler)

    def restore(self) -> None:
        if self not in _patchers:
            return
        _patchers.discard(self)
        holders = [*_with_processors(self._modules), *([] if _patchers else _python_modules())]
        # This also finds a wrapper that was imported under a new name since the last search.
        for namespace, name, function in _functions_in(holders):
            if function in _originals:
                namespace[name] = _originals[function]
        self._modules = []
        for other in _patchers:  # it may share a submodule or a processor with this model
            other._searched = None


def calls_attention(function: Any, depth: int = 2) -> bool:
    """Return whether `function` names an attention function that we intercept, itself or through its helpers."""
    function = function.func if isinstance(function, functools.partial) else function
    if not isinstance(function, types.FunctionType):
        return False
    names = function.__code__.co_names
    is_wrapper = hasattr(function, "seqpar_original") and function not in declarations.functions.values()
    if is_wrapper or not _ATTENTION_NAMES.isdisjoint(names):
        return True
    return depth > 0 and any(calls_attention(function.__globals__.get(name), depth - 1) for name in names)


def _python_modules() -> list[Any]:
    return [x for x in list(sys.modules.values()) if type(x) is types.ModuleType and _may_call(x.__name__)]


def _with_processors(modules: list[nn.Module]) -> list[Any]:
    return [x for module in modules for x in (module, vars(module).get("processor")) if hasattr(x, "__dict__")]


def _functions_in(holders: list[Any]) -> Iterator[tuple[dict[str, Any], str, Callable[..., Any]]]:
    """Yield the namespace, name and value of each attribute of these objects that is a function or its partial."""
    for holder in holders:
        for name, value in list(holder.__dict__.items()):
            if type(value.func if type(value) is functools.partial else value) is types.FunctionType:
                yield holder.__dict__, name, value


def _may_call(module: str) -> bool:
    """Return whether to patch names in this Python module. torch's are skipped, because its compilers recognise
    FlexAttention by identity.
    """
    return module == _FLEX_MODULE or not module.startswith(("torch.", "seqpar.", "seqpar_kernels."))


def _handlers() -> dict[Any, Handler]:
    """Map each attention function that the program has imported to the handler that spreads it."""
    found: dict[Any, Handler] = {}
    entries: list[tuple[str, str, Handler]] = [
        (module, name, flash.run_flash_attn) for module in _FLASH_MODULES for name in _FLASH_NAMES
    ]
    entries += [("sageattention", name, flash.run_sage_attention) for name in _SAGE_NAMES]
    for module, name, handler in [*entries, (_FLEX_MODULE, "flex_attention", flex.run_flex_attention)]:
        function = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        if function is not None:
            found[getattr(function, "seqpar_original", function)] = handler
    return found


@functools.cache
def _wrap_partial(partial: Any, handler: Handler) -> Callable[..., Any]:
    wrapper = functools.partial(_wrap(partial.func, handler), *partial.args, **partial.keywords)
    _originals[wrapper] = partial
    return wrapper


@functools.cache
def _wrap(function: Callable[..., Any], handler: Handler) -> Callable[..., Any]:
    signature = inspect.signature(function)

    @torch_private.eager
    def intercepted(follower: FollowScope, compiling: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = dict(signature.bind(*args, **kwargs).arguments)
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                given |= given.pop(name, {})
            elif parameter.kind is parameter.VAR_POSITIONAL and given.pop(name, ()):
                return follower.run_gathered(function, args, kwargs, function.__name__)
        with follower.working_on_shards():
            return handler(
                follower, _compiled(function) if compiling and handler is flex.run_flex_attention else function, given
            )

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        scope = current_scope()
        if isinstance(scope, FollowScope) and not scope.paused:
            return intercepted(scope, torch.compiler.is_compiling(), args, kwargs)
        return function(*args, **kwargs)

    functools.update_wrapper(wrapper, function, updated=())
    wrapper.seqpar_original = function  # type: ignore[attr-defined]
    _originals[wrapper] = function
    return wrapper


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Our wrapper breaks the compiled graph, and uncompiled FlexAttention would build the whole score matrix."""
    return torch.compile(function, dynamic=False)
