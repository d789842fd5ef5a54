"""flash-attn and FlexAttention in a followed model.

A model calls these by a name of its own, which no mode sees, so each such name is bound to a stand-in. Outside a
followed call the stand-in calls the function. Inside one, each rank calls it for its share of the heads or of the
queries, so that every option keeps its meaning and its saving.
"""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from ... import torch_private
from .. import running
from . import flash, flex
from .follower import Follower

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
_FLEX_MODULE = "torch.nn.attention.flex_attention"

Serve = Callable[[Follower, Callable[..., Any], dict[str, Any]], Any]


class Finder:
    """Looks again only when the model has changed, or the program has imported something."""

    def __init__(self) -> None:
        self._looked: Any = None

    def bind_stand_ins(self, modules: Iterable[nn.Module]) -> None:
        modules = list(modules)
        state = len(sys.modules), [id(sys.modules.get(name)) for name in _FLASH_MODULES], list(map(id, modules))
        if state == self._looked:
            return
        self._looked, served = state, _served()
        holders: list[Any] = [
            x for x in list(sys.modules.values()) if type(x) is types.ModuleType and _may_call(x.__name__)
        ]
        holders += [x for module in modules for x in (module, vars(module).get("processor")) if hasattr(x, "__dict__")]
        for names in [holder.__dict__ for holder in holders if served]:
            for name, value in list(names.items()):
                if type(value) is types.FunctionType and not hasattr(value, "stands_for"):
                    inner = torch_private.uncompiled(value)
                    if inner in served or getattr(inner, "stands_for", None) in served:
                        names[name] = _stand_in(value, served[getattr(inner, "stands_for", inner)])


def _may_call(module: str) -> bool:
    """torch's compilers know FlexAttention by identity, and flash-attn's entries may call each other."""
    return module == _FLEX_MODULE or not module.startswith(("torch.", "seqpar.", "seqpar_kernels."))


def _served() -> dict[Any, Serve]:
    found: dict[Any, Serve] = {}
    places: list[tuple[str, str, Serve]] = [
        (module, name, flash.serve) for module in _FLASH_MODULES for name in _FLASH_NAMES
    ]
    places += [("sageattention", name, _whole) for name in _SAGE_NAMES]
    for module, name, serve in [*places, (_FLEX_MODULE, "flex_attention", flex.serve)]:
        function = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        if function is not None:
            found[getattr(function, "stands_for", function)] = serve
    return found


def _whole(follower: Follower, function: Callable[..., Any], given: dict[str, Any]) -> Any:
    """For kernels in C++ that no operator or autograd function stands around."""
    follower.count_hidden(list(given.values()))
    return follower.shielded(function, (), given, function.__name__)


@functools.cache
def _stand_in(function: Callable[..., Any], serve: Serve) -> Callable[..., Any]:
    signature = inspect.signature(function)

    @torch_private.eager
    def served(follower: Follower, compiling: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = dict(signature.bind(*args, **kwargs).arguments)
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                given |= given.pop(name, {})
            elif parameter.kind is parameter.VAR_POSITIONAL and given.pop(name, ()):
                return follower.shielded(function, args, kwargs, function.__name__)
        with follower.aside():
            return serve(follower, _compiled(function) if compiling and serve is flex.serve else function, given)

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        scope = running.current()
        if isinstance(scope, Follower) and not scope.paused:
            return served(scope, torch.compiler.is_compiling(), args, kwargs)
        return function(*args, **kwargs)

    functools.update_wrapper(stand_in, function, updated=())
    stand_in.stands_for = function  # type: ignore[attr-defined]
    return stand_in


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Our stand-in breaks the graph, and FlexAttention outside one would build every score."""
    return torch.compile(function, dynamic=False)
