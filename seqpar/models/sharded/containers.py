"""Find and replace sharded tensors inside tuples, lists, dicts and other objects."""

import dataclasses
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from .tensor import ShardedTensor

_OPAQUE = (Tensor, nn.Module, type, types.ModuleType, types.FunctionType, str, int, float, types.NoneType)
_MAX_DEPTH = 8  # this limit also ends a reference cycle


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def replace_sharded(value: Any, replace: Callable[[Tensor], Tensor]) -> Any:
    """Apply `replace` to every sharded tensor in `value`.

    Tuples are rebuilt, but lists, dicts and other objects are changed in place, since other code may hold a reference
    to them.
    """
    return _replaced(value, replace, 0)[0]


def _replaced(value: Any, replace: Callable[[Tensor], Tensor], depth: int) -> tuple[Any, bool]:
    """Return the result, and whether it is a new object that the caller must store."""
    if isinstance(value, ShardedTensor):
        return replace(value), True
    if isinstance(value, _OPAQUE) or depth >= _MAX_DEPTH:
        return value, False
    if isinstance(value, tuple):
        found = [_replaced(x, replace, depth + 1) for x in value]
        if True not in [new for _, new in found]:
            return value, False
        items = [x for x, _ in found]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items), True
    if isinstance(value, (list, dict)):
        for key, old in list(value.items() if isinstance(value, dict) else enumerate(value)):
            item, new = _replaced(old, replace, depth + 1)
            if new:
                value[key] = item
        return value, False
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    for name in fields or list(getattr(value, "__dict__", ())):
        item, new = _replaced(getattr(value, name, None), replace, depth + (1 if fields else 2))
        if new:
            object.__setattr__(value, name, item)
    return value, False
