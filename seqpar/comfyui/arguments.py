"""Give each further rank its own copy of a call's arguments, on its own GPU.

ComfyUI's patches travel among those arguments, as closures and objects that may keep state. The first rank gets the
originals, and the others get new copies for each call, so such state advances once, as it does on one GPU.
"""

import copy
import enum
import functools
import numbers
import pathlib
import types
import uuid
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..models.sharded.tensor import ShardedTensor
from . import hooks

_IMMUTABLE = (
    *(numbers.Number, str, bytes, range, slice, frozenset, enum.Enum, uuid.UUID, pathlib.PurePath, types.NoneType),
    *(torch.dtype, torch.Size, type, types.ModuleType, types.BuiltinFunctionType, types.EllipsisType),
)


def copied_to(arguments: Any, source: torch.device, target: torch.device) -> Any:
    """What is on `source` goes to `target`, and what is on the host stays there."""

    def convert(x: Tensor, path: str) -> Tensor:
        return x.to(target if x.device == source else x.device, copy=True)

    return _Copier(convert, {source: target}).copy(arguments, "")


def check_nothing_kept(arguments: Any) -> None:
    """After a call, refuse a patch that has kept one rank's part of an activation, as a cache of keys would."""

    def check(x: Tensor, path: str) -> Tensor:
        if isinstance(x, ShardedTensor):
            raise hooks.refusal(f"{path} keeps an activation from one call to the next")
        return x

    _Copier(check, {}).copy(arguments, "")


def patches_in(arguments: Any) -> frozenset[object]:
    """The code of every patch among the arguments, whatever its settings are."""
    copier = _Copier(lambda x, _: x, {})
    copier.copy(arguments, "")
    return frozenset(copier.code)


class _Copier:
    """A deep copy that also copies closures, and whose errors name the place. `copy.deepcopy` does neither."""

    def __init__(self, convert: Callable[[Tensor, str], Tensor], devices: dict[torch.device, torch.device]) -> None:
        self._convert = convert
        self._devices = devices
        self._copies: dict[int, tuple[Any, Any]] = {}  # with the original, which keeps its id unique
        self.code: set[object] = set()
        self._models = nn.Module, hooks.find("ModelPatcher")

    def copy(self, value: Any, path: str) -> Any:
        if isinstance(value, _IMMUTABLE):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, self._new_copy(value, path)
        return self._copies[id(value)][1]

    def _new_copy(self, value: Any, path: str) -> Any:
        if callable(value):
            self.code.add(getattr(value, "__code__", type(value)))
        if isinstance(value, Tensor):
            return self._convert(value, path)
        if isinstance(value, torch.device):
            return self._devices.get(value, value)
        if isinstance(value, self._models):
            raise hooks.refusal(f"{path} holds a model of its own ({type(value).__name__}), which is on one GPU")
        if isinstance(value, tuple):
            items = [self.copy(x, f"{path}[{index}]") for index, x in enumerate(value)]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.copy(value.__self__, _named(path, value.__self__)))
        if isinstance(value, functools.partial):
            function, args, keywords = self.copy((value.func, value.args, value.keywords), path)
            return functools.partial(function, *args, **keywords)
        if isinstance(value, types.FunctionType):
            return self._function(value, f"{path} ({value.__qualname__})")
        if isinstance(value, dict | list) or hasattr(value, "__dict__"):
            return self._container(value, path)
        try:
            return copy.deepcopy(value)  # such as a NumPy array, a set or a generator of random numbers
        except TypeError:
            raise hooks.refusal(f"{path} is a {type(value).__name__}, which cannot be copied") from None

    def _container(self, value: Any, path: str) -> Any:
        twin = copy.copy(value)
        if twin is value:  # an object that is meant to be shared, such as a logger
            return value
        self._copies[id(value)] = value, twin  # first, since its contents may refer to it
        items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        for key, item in items:
            twin[key] = self.copy(item, f"{path}[{key!r}]" if path else str(key))
        for name, attribute in getattr(value, "__dict__", {}).items():
            vars(twin)[name] = self.copy(attribute, f"{_named(path, value)}.{name}")
        return twin

    def _function(self, function: types.FunctionType, path: str) -> types.FunctionType:
        originals = function.__closure__ or ()
        # Two closures that share a variable must share its copy too.
        is_new = [id(cell) not in self._copies for cell in originals]
        cells = tuple(self._copies.setdefault(id(cell), (cell, types.CellType()))[1] for cell in originals)
        twin = types.FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
        self._copies[id(function)] = function, twin
        for name, original, cell, must_fill in zip(function.__code__.co_freevars, originals, cells, is_new):
            if must_fill and original != types.CellType():  # an empty cell is a variable that has no value yet
                cell.cell_contents = self.copy(original.cell_contents, f"{path}.{name}")
        parts = function.__defaults__, function.__kwdefaults__, vars(function)
        twin.__defaults__, twin.__kwdefaults__, twin.__dict__ = self.copy(parts, path)
        return twin


def _named(path: str, value: Any) -> str:
    return f"{path} ({type(value).__name__})"
