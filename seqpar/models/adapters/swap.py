"""Wrap an object's `__call__` by swapping its class for a subclass, as FSDP2 does.

Unlike a hook or a patched `forward`, this survives fullgraph compiles, checkpointing, deepcopy and offloading.
"""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

from seqpar_kernels.errors import UsageError

CallWrapper = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Called with (the object, its original `__call__`, args, kwargs)."""

_SLOT, _ORIGINAL = "_seqpar_wrapper", "_seqpar_original"


def _call_through_wrapper(self: Any, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    wrapper = getattr(self, _SLOT, None)  # offloading may still hold this method after `detach`
    if wrapper is None:
        return method(self, *args, **kwargs)
    return wrapper(self, functools.partial(method, self), args, kwargs)


@functools.lru_cache(maxsize=256)
def _around(method: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(method)(lambda self, /, *args, **kwargs: _call_through_wrapper(self, method, args, kwargs))


class _Forward:
    """A descriptor that wraps whichever `forward` the original class has at the moment.

    Some step caches assign their own `forward` to the class, and call the one that they found there.
    """

    def __init__(self, cls: Any) -> None:
        self._cls = cls

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        forward = self._cls.forward
        return forward if instance is None else types.MethodType(_around(forward), instance)


@functools.cache
def _metaclass(base: Any) -> type:
    def assign(cls: Any, name: str, value: Any) -> None:
        """Send `type(model).name = value` to the original class, which is the one that the user means."""
        if _ORIGINAL in vars(cls) and not name.startswith(("__", "_abc")):
            setattr(original(cls), name, value)
        else:
            base.__setattr__(cls, name, value)

    return type(base.__name__, (base,), {"__setattr__": assign})


@functools.cache  # one subclass for each class, so that blocks share their compiled code
def _subclass(cls: Any, forward_too: bool) -> type:
    method = cls.__call__

    @functools.wraps(method)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _call_through_wrapper(self, method, args, kwargs)

    # The names stay: diffusers and transformers save them in configs and look things up by them.
    members = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__, _SLOT: None}
    members |= {"__call__": call, "__reduce_ex__": _refuse_pickling, _ORIGINAL: cls}
    members |= {} if hasattr(cls, "__deepcopy__") else {"__deepcopy__": _deep_copy}
    members |= {} if hasattr(cls, "__copy__") else {"__copy__": _shallow_copy}
    members |= {"forward": _Forward(cls)} if forward_too else {}
    metaclass: Any = type(cls)
    return _metaclass(metaclass)(cls.__name__, (cls,), members)


def _refuse_pickling(self: Any, protocol: int) -> Any:
    raise UsageError(
        f"{type(self).__name__} is parallelized, so it cannot be pickled, as torch.save(model) does. "
        "Save its state_dict(), or call remove() on its handle first"
    )


def _state(self: Any) -> dict[str, Any]:
    return self.__getstate__() if hasattr(self, "__getstate__") else vars(self)


def _shallow_copy(self: Any) -> Any:
    twin = object.__new__(type(self))
    vars(twin).update(_state(self))
    return twin


def _deep_copy(self: Any, memo: dict[int, Any]) -> Any:
    twin = memo[id(self)] = object.__new__(type(self))
    vars(twin).update(copy.deepcopy(_state(self), memo))
    return twin


def attach(target: Any, wrapper: CallWrapper, forward_too: bool = False) -> None:
    """Route calls of `target` through `wrapper`. With `forward_too`, do the same for direct calls of `forward`."""
    if not hasattr(type(target), _SLOT):
        target.__class__ = _subclass(target.__class__, forward_too)
    target.__dict__[_SLOT] = wrapper


def detach(target: Any) -> None:
    target.__dict__.pop(_SLOT, None)
    # If another subclass, such as FSDP's, has been put on top since, ours stays beneath it and does nothing.
    target.__class__ = original(type(target))


def original(cls: type) -> type:
    """Return the class that `cls` replaced, or `cls` itself if it is not one of our subclasses."""
    return vars(cls).get(_ORIGINAL, cls)


def is_attached(target: Any) -> bool:
    return _SLOT in vars(target)
