"""The `Comm` interface, and the collectives that are built from it."""

import itertools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from ..torch_private.selective import hidden_from_policy

T = TypeVar("T")
U = TypeVar("U")


class Transfer(Generic[T]):
    """An asynchronous transfer. Until `wait` returns, do not read its receive buffers or write its send buffers."""

    def __init__(self, finish: Callable[[], T]) -> None:
        self._finish: Callable[[], T] | None = finish

    def wait(self) -> T:
        finish, self._finish = self._finish, None  # dropping the callback releases the buffers
        assert finish is not None, "a transfer is waited for once"
        return finish()

    def then(self, use: Callable[[T], U]) -> "Transfer[U]":
        """Return a transfer whose `wait` waits for this one and applies `use` to its result."""
        return Transfer(lambda: use(self.wait()))


def join_transfers(transfers: Sequence[Transfer[T]]) -> Transfer[list[T]]:
    """Return one transfer that waits for all of these in order, and yields their results."""
    return Transfer(lambda: [transfer.wait() for transfer in transfers])


class KeyedObject:
    """An object that can be looked up by its integer `key`, so that it can be passed to a torch custom op."""

    _keys = itertools.count()
    _alive: ClassVar[weakref.WeakValueDictionary[int, Any]] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self.key = next(KeyedObject._keys)
        KeyedObject._alive[self.key] = self

    @staticmethod
    def find(key: int) -> Any:
        return KeyedObject._alive[key]

    def __deepcopy__(self: T, memo: dict[int, Any]) -> T:
        return self  # a deep copy of a model must communicate with the same ranks


class Comm(KeyedObject, ABC):
    """A communicator for a group of ranks.

    All members must post the same transfers in the same order, and all buffers must be contiguous.
    """

    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        super().__init__()
        self.rank, self.size, self.device = rank, size, device

    @abstractmethod
    def all_to_all(
        self, send: Tensor, send_sizes: Sequence[int], receive: Tensor, receive_sizes: Sequence[int]
    ) -> Transfer[None]:
        """Send consecutive chunks of the flat `send` to each rank, and receive likewise. Sizes count elements."""

    @abstractmethod
    def send_recv(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Transfer[None]:
        """Send and receive point to point. The keys are the ranks of other members. Empty tensors are skipped."""

    def all_gather(self, x: Tensor, whole: Tensor) -> Transfer[None]:
        """Gather every rank's equally long, flat `x` into `whole`. `x` may be this rank's slice of `whole`."""
        sizes = [len(x)] * self.size
        return self.all_to_all(x.repeat(self.size), sizes, whole, sizes)

    @hidden_from_policy
    def gather(self, x: Tensor, dim: int, lengths: Sequence[int]) -> Tensor:
        """Concatenate every rank's `x` along `dim`. `lengths` gives each rank's size in that dimension."""
        if self.size == 1:
            return x.clone(memory_format=torch.contiguous_format)
        x = x.movedim(dim, 0)
        padded = x.new_empty(self.size, max(lengths), *x.shape[1:])
        padded[self.rank, : len(x)] = x
        if padded.numel():
            self.all_gather(padded[self.rank].view(-1), padded.view(-1)).wait()
        if min(lengths) == max(lengths):
            return padded.flatten(0, 1).movedim(0, dim).contiguous()
        return torch.cat([part[:length].movedim(0, dim) for part, length in zip(padded, lengths)], dim).contiguous()

    @hidden_from_policy
    def all_to_all_rows(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Do a blocking all-to-all along dimension 0. `sent` and `received` count the rows for each rank."""
        arrived, width = rows.new_empty(sum(received), *rows.shape[1:]), rows.shape[1:].numel()
        send_sizes, receive_sizes = [n * width for n in sent], [n * width for n in received]
        self.all_to_all(rows.contiguous().view(-1), send_sizes, arrived.view(-1), receive_sizes).wait()
        return arrived

    def sum(self, x: Tensor) -> Tensor:
        """Return the sum of every rank's `x`, as an all-reduce does."""
        return self.gather(x.unsqueeze(0), 0, [1] * self.size).sum(0, dtype=x.dtype)

    def broadcast(self, x: Tensor, source: int = 0) -> Tensor:
        """Return the `x` of rank `source`. The other ranks pass a tensor of the same shape and dtype."""
        lengths = [int(rank == source) for rank in range(self.size)]
        return self.gather(x.unsqueeze(0)[: lengths[self.rank]], 0, lengths)[0]


class SingleRankComm(Comm):
    """A group of one rank, which needs no process group."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(0, 1, device)

    def all_to_all(
        self, send: Tensor, send_sizes: Sequence[int], receive: Tensor, receive_sizes: Sequence[int]
    ) -> Transfer[None]:
        receive.copy_(send)
        return self.send_recv({}, {})

    def send_recv(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Transfer[None]:
        return Transfer(lambda: None)
