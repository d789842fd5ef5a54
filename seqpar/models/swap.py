"""Put a behaviour around an object's `__call__`, by swapping its class for a subclass, as FSDP2 does.

Unlike a hook or a patched `forward`, this survives fullgraph compiles, checkpointing, deepcopy and offloading.
"""

import functools
from collections.abc import Callable
from typing import Any

Behaviour = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Called with (the object, its original `__call__`, args, kwargs)."""

_SLOT = "_seqpar_behaviour"


@functools.cache  # one subclass a class, so that compiled code is shared between blocks
def _subclass(cls: Any, forward_too: bool) -> type:
    def wrapper(name: str) -> Callable[..., Any]:
        original = getattr(cls, name)

        @functools.wraps(original)
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            behaviour = getattr(self, _SLOT, None)  # offloading may still hold this method after `detach`
            if behaviour is None:
                return original(self, *args, **kwargs)
            return behaviour(self, functools.partial(original, self), args, kwargs)

        return method

    # The names stay: diffusers and transformers save them in configs and look things up by them.
    members = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__, _SLOT: None}
    members |= {name: wrapper(name) for name in ("__call__", "forward")[: 1 + forward_too]}
    return type(cls)(cls.__name__, (cls,), members | {"_seqpar_original": cls})


def attach(target: Any, behaviour: Behaviour, forward_too: bool = False) -> None:
    if not hasattr(type(target), _SLOT):
        target.__class__ = _subclass(target.__class__, forward_too)
    target.__dict__[_SLOT] = behaviour


def detach(target: Any) -> None:
    target.__dict__.pop(_SLOT, None)
    # If another subclass has come on top since (FSDP's), ours stays beneath it and does nothing.
    if "_seqpar_original" in vars(type(target)):
        target.__class__ = type(target)._seqpar_original


def is_attached(target: Any) -> bool:
    return _SLOT in vars(target)
