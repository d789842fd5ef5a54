"""A record of the operators that a piece of code launches."""

from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Launch(NamedTuple):
    name: str
    values: int  # in its largest tensor


class Launches(TorchDispatchMode):
    """Every operator on a GPU tensor, except views and allocations. A copy to the host is named "to_host"."""

    def __init__(self, device="cuda"):
        super().__init__()
        self._device = device
        self.seen = []

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and skipping would import the compiler, which takes seconds

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.__name__.partition(".")[0]
        tensors = [x for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor)]
        if any(x.device.type == self._device for x in tensors) and not (
            func.is_view or "empty" in name or name in ("device", "_unsafe_view")
        ):
            if name in ("_to_copy", "copy_") and result.is_cpu:
                name = "to_host"
            self.seen.append(Launch(name.removeprefix("_scaled_dot_product_"), max(x.numel() for x in tensors)))
        return result

    def names(self):
        return {launch.name for launch in self.seen}
