"""Find the activations that a call leaves behind for a loss, as in `self.features = x` or `features.append(x)`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from ...torch_private import base_of
from ..sharded.tensor import ShardedTensor

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_MAX_DEPTH = 4  # this limit also ends a reference cycle


class KeptTensors:
    """Watches the attributes of some modules and of their processors, and the lists and dicts among some arguments.

    Only a tensor that has a gradient and is new counts, so a cache that the call writes to in place does not.
    """

    def __init__(self, modules: Iterable[nn.Module] = (), arguments: Any = ()) -> None:
        self._modules, self._arguments = list(modules), arguments
        self._before = {id(x): x for _, _, x in self._slots()}

    def new_tensors(self) -> list[Tensor]:
        return [x for _, _, x in self._slots() if self._is_new(x)]

    def gather(self, gather: Callable[[Tensor], Tensor]) -> None:
        """Replace each new sharded tensor by the full one, whose gradient can be averaged over the ranks."""
        for holder, key, x in list(self._slots()):
            if not (isinstance(x, ShardedTensor) and self._is_new(x)):
                continue
            # One that retains its gradient is kept for that gradient, which a copy would not receive.
            if not x.is_retained() and not isinstance(holder, tuple):
                holder[key] = gather(x)

    def _is_new(self, x: Tensor) -> bool:
        """A view of a parameter is no activation. FSDP1 puts new ones on its modules in each call."""
        return id(x) not in self._before and base_of(x).grad_fn is not None

    def _slots(self) -> Iterator[tuple[Any, Any, Tensor]]:
        """Yield each tensor with its container and its key, in an order that the ranks share."""
        yield from _slots_in(self._arguments, 0)
        for module in self._modules:
            own = vars(module)
            yield from _slots_in(own, 0, [name for name in own if name not in _OF_EVERY_MODULE])
            yield from _slots_in(getattr(own.get("processor"), "__dict__", ()), 0)


def _slots_in(holder: Any, depth: int, keys: Iterable[Any] | None = None) -> Iterator[tuple[Any, Any, Tensor]]:
    if keys is None:
        keys = list(holder) if isinstance(holder, dict) else range(len(holder))
    for key in keys:
        value = holder[key]
        if isinstance(value, Tensor):
            yield holder, key, value
        elif isinstance(value, list | tuple | dict) and depth < _MAX_DEPTH:
            yield from _slots_in(value, depth + 1)
