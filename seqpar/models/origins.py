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
    prefixes = tuple(f"{name}." for name in (*libraries, "contextlib"))
    return all(f"{module}.".startswith(prefixes) for module in modules_of(function))
