"""Run diffusers' converters on files that have the makers' key names, and find the tensors that a converter drops."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..logs import suppress_warnings
from ..torch_private import TorchDispatchMode, pytree
from .files import WeightFiles

Converter = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]


class Converted(NamedTuple):
    tensors: dict[str, Tensor]  # under diffusers' names
    origins: dict[str, frozenset[str]]  # for each of them, the file's keys that it was computed from


def convert(files: WeightFiles, tensors: Mapping[str, Tensor], converter: Converter) -> Converted:
    """Converters skip the keys that they do not know, often in silence. Here such a key is an error."""
    try:
        with suppress_warnings(), _Origins(tensors) as tracker:
            converted = dict(converter(dict(tensors)))
    except Exception as error:  # they raise many kinds
        raise files.error(f"diffusers cannot convert its keys ({type(error).__name__}: {error!s:.300})") from None
    origins = {key: tracker.of(x) for key, x in converted.items()}
    if dropped := sorted(tensors.keys() - tracker.read_as_numbers.union(*origins.values())):
        others = f"; the same goes for {len(dropped) - 1} more" if len(dropped) > 1 else ""
        raise files.error(f"{dropped[0]} has no place in this model{others}")
    return Converted(converted, origins)


class _Origins(TorchDispatchMode):  # type: ignore[misc,valid-type]
    """Records, for each tensor that is made under it, which of the file's tensors went into it."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._known = {id(x): (x, frozenset([key])) for key, x in tensors.items()}  # holding x keeps its id unique
        self._scalars = {key for key, x in tensors.items() if x.numel() == 1}
        self.read_as_numbers: set[str] = set()  # such as a LoRA's alpha

    def of(self, tensor: Tensor) -> frozenset[str]:
        return self._known.get(id(tensor), (None, frozenset()))[1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        keys = frozenset[str]().union(*map(self.of, pytree.tree_leaves((args, kwargs))))
        if func is torch.ops.aten._local_scalar_dense.default:
            self.read_as_numbers |= keys & self._scalars
        self._known |= {id(x): (x, keys) for x in pytree.tree_leaves(result) if isinstance(x, Tensor)}
        return result
