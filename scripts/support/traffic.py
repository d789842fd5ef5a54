"""Count the kernels that code launches and the bytes that they read and write, on tensors without data."""

import collections
import math
from typing import Any

from torch import Tensor

from seqpar.torch_private import TorchDispatchMode, pytree

_NO_KERNEL = {"device", "detach", "_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty"}


class Traffic(TorchDispatchMode):
    """`launches` and `moved_bytes` are by the operator's name."""

    def __init__(self, is_counting: bool = True) -> None:
        super().__init__()
        self.is_counting = is_counting
        self.launches: collections.Counter[str] = collections.Counter()
        self.moved_bytes: collections.Counter[str] = collections.Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        if not self.is_counting or func.is_view or name in _NO_KERNEL:
            return result
        tensors = [x for x in pytree.tree_leaves((args, result)) if isinstance(x, Tensor)]
        if name == "copy_" or name.startswith("new_"):  # the first argument is not read
            tensors = tensors[1:]
        elif name == "conv_input":  # it reads and writes the cache, and its input too if it keeps the sum
            tensors += [args[4], args[0]] if args[6] else [args[4]]
        elif name == "int8_linear":  # the library first launches a kernel that reads the input and writes its codes
            self.launches["its rounding"] += 1
            self.moved_bytes["its rounding"] += 3 * args[0].numel()
        self.launches[name] += 1
        self.moved_bytes[name] += sum(map(_distinct_bytes, tensors))
        return result

    def bytes_outside(self, names: set[str]) -> int:
        """The bytes of all the operators but these and attention."""
        return sum(size for name, size in self.moved_bytes.items() if name not in names and "attention" not in name)


def _distinct_bytes(x: Tensor) -> int:
    return x.itemsize * math.prod(size for size, stride in zip(x.shape, x.stride()) if stride)
