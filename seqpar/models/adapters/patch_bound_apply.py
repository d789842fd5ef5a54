"""Reach an `autograd.Function` whose `apply` was bound before a followed call, as in `rotate = Rotate.apply`.

From torch 2.14 that name holds a C function, which passes by our patch of `Function.apply`. So each such value is
replaced by a function that looks `apply` up when it is called, and that otherwise does the same. The search covers the
globals of Python modules, the model's modules and processors and their classes, and what the functions and partials
among those hold. A Function that is bound anywhere else is given sharded tensors, which are exact under torch's
operators, and which raise if they are asked for their address.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from ...torch_private import patches


class BoundApplyPatcher:
    """Rebinds for one followed model. The replacements stay, since outside a followed call they change nothing."""

    def __init__(self) -> None:
        self._searched: object = None

    def patch(self, modules: Iterable[nn.Module]) -> None:
        """Search again only if the model has changed, or the program has imported something."""
        if not patches.binds_apply_in_c():
            return
        modules = list(modules)
        state = len(sys.modules), list(map(id, modules))
        if state == self._searched:
            return
        self._searched = state
        for name, python_module in list(sys.modules.items()):
            if type(python_module) is types.ModuleType and not name.startswith(("torch.", "seqpar")):
                _rebind_entries(vars(python_module), seen=None)
        objects = [x for module in modules for x in (module, vars(module).get("processor")) if hasattr(x, "__dict__")]
        seen: set[int] = set()
        for each in objects:
            _rebind_entries(vars(each), seen)
        for cls in {base for each in objects for base in type(each).__mro__}:
            if not cls.__module__.startswith(("torch.", "builtins")):
                _rebind_class(cls, seen)


def _apply_now(cls: Any, *args: Any, **kwargs: Any) -> Any:
    return cls.apply(*args, **kwargs)


def _rebound(value: Any, seen: set[int] | None) -> Any:
    """Return the replacement of a bound `apply`, and any other value as it is.

    With `seen`, the ids of the values that have been searched, it also rebinds inside a function or a partial.
    """
    if (cls := patches.class_of_bound_apply(value)) is not None:
        return functools.partial(_apply_now, cls)
    if seen is None or id(value) in seen:
        return value
    seen.add(id(value))
    if type(value) is types.FunctionType:
        _rebind_closure(value, seen)
    elif type(value) is functools.partial:
        args = tuple(_rebound(x, seen) for x in value.args)
        keywords = {name: _rebound(x, seen) for name, x in value.keywords.items()}
        value.__setstate__((_rebound(value.func, seen), args, keywords, vars(value)))  # type: ignore[attr-defined]
    return value


def _rebind_entries(namespace: dict[str, Any], seen: set[int] | None) -> None:
    for name, value in list(namespace.items()):
        if (new := _rebound(value, seen)) is not value:
            namespace[name] = new


def _rebind_class(cls: type, seen: set[int]) -> None:
    for name, attribute in list(vars(cls).items()):
        value = attribute.__func__ if type(attribute) is staticmethod else attribute
        if (new := _rebound(value, seen)) is not value:
            setattr(cls, name, staticmethod(new))


def _rebind_closure(function: Callable[..., Any], seen: set[int]) -> None:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the cell is empty
            cell.cell_contents = _rebound(cell.cell_contents, seen)
