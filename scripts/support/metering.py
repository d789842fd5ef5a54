"""Count the tensor bytes that code keeps alive and sends, for benchmarks and for traces on fake tensors."""

import collections
import weakref
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from seqpar.torch_private import TorchDispatchMode, group_named, pytree


class Meter(TorchDispatchMode):
    """Measures the memory and the communication of the code that runs under it.

    `peak` is the most bytes alive at once, in the storages that operators created and those of `counted`.
    `sent` is the bytes that this rank sent to others through torch.distributed, by kind of collective.
    """

    def __init__(self, counted: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self.peak = 0
        self.sent: collections.Counter[str] = collections.Counter()
        self._storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        for x in counted:
            self._storages[id(x.untyped_storage())] = x.untyped_storage()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__module__.startswith("seqpar.") for kind in types):
            # Let the sharded tensor unwrap itself, and count the operations on its shard.
            return NotImplemented
        result = func(*args, **kwargs or {})
        if "c10d" in func.namespace:
            self._count_sent(func.__name__.partition(".")[0], args)
        given, made = _storages((args, kwargs)), _storages(result)
        if new := {key: storage for key, storage in made.items() if key not in given}:
            self._storages.update(new)
            # Summed anew, since FSDP2 frees and refills storages by resizing them.
            self.peak = max(self.peak, sum(storage.nbytes() for storage in list(self._storages.values())))
        return result

    def _count_sent(self, name: str, args: Any) -> None:
        if name == "send":
            self.sent["point-to-point"] += sum(x.nbytes for x in args[0])
        elif name in ("alltoall_base_", "all_to_all_single"):
            eager = name == "alltoall_base_"
            group = dist.ProcessGroup.unbox(args[2]) if eager else group_named(args[3])
            x, sizes = (args[1], args[4]) if eager else (args[0], args[2])
            kept = sizes[group.rank()] / max(sum(sizes), 1) if sizes else 1 / group.size()
            self.sent["all-to-all"] += round(x.nbytes * (1 - kept))
        elif name in ("_allgather_base_", "allgather_"):
            whole, own = (sum(x.nbytes for x in pytree.tree_leaves(side)) for side in args[:2])
            self.sent["all-gather"] += whole - own
        elif name == "all_gather_into_tensor":
            self.sent["all-gather"] += args[0].nbytes * (args[1] - 1)


def _storages(tree: Any) -> dict[int, Any]:
    # Wrappers such as DTensor hold no memory of their own.
    tensors = (x for x in pytree.tree_leaves(tree) if isinstance(x, Tensor) and not hasattr(x, "__tensor_flatten__"))
    return {id(storage): storage for storage in (x.untyped_storage() for x in tensors)}
