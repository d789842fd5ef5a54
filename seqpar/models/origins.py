"""Find out which package a callable's code comes from."""

import functools
import types
from collections.abc import Iterator
from typing import Any

_LIBRARIES = (
    "torch",
    "diffusers",
    "transformers",
    "accelerate",
    "peft",
    "torchao",
    "bitsandbytes",
    "deepspeed",
    "seqpar",
)


def modules_of(function: Any) -> Iterator[str]:
    """Yield the names of the modules that define `function` and everything that it wraps.

    This reads a function's globals, because `functools.wraps` overwrites its `__module__`.
    """
    if isinstance(function, functools.partial):
        yield from modules_of(function.func)
    elif isinstance(function, types.MethodType):
        yield from modules_of(function.__func__)
    elif isinstance(function, types.FunctionType):
        yield function.__globals__.get("__name__", "")
    else:
        yield type(function).__module__
    if (wrapped := getattr(function, "__wrapped__", None)) is not None:
        yield from modules_of(wrapped)


def is_library(function: Any, libraries: tuple[str, ...] = _LIBRARIES) -> bool:
    """Return whether `function`, and everything that it wraps, is defined in these packages or modules."""
    return all(_is_in(module, libraries) for module in modules_of(function))


def beneath_libraries(function: Any) -> Any:
    """Return the function that is left once a method is unbound, and the libraries' wrappers are taken off."""
    function = getattr(function, "__func__", function)
    wrapped = getattr(function, "__wrapped__", None)
    is_wrapper = wrapped is not None and _is_in(next(modules_of(function)), _LIBRARIES)
    return beneath_libraries(wrapped) if is_wrapper else function


def _is_in(module: str, libraries: tuple[str, ...]) -> bool:
    return f"{module}.".startswith(tuple(f"{name}." for name in (*libraries, "contextlib")))
