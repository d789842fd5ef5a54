"""A `Comm` whose ranks are threads of one process, for property tests and for checking a large mesh on one GPU.

It exposes the mistakes that NCCL might. A receive buffer holds NaN until its transfer is waited for, completions are
delayed at random, and it is an error to change a send buffer in flight or to leave a transfer unfinished.
"""

import collections
import random
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from seqpar.comm.base import Comm, Transfer
from seqpar.mesh import Mesh

T = TypeVar("T")


class Network:
    """The state that the ranks of one in-process job share: the messages in flight, and any errors."""

    def __init__(self, size: int, device: torch.device, seed: int = 0, timeout: float = 120) -> None:
        self.size, self.device, self.seed, self.timeout = size, device, seed, timeout
        self._changed = threading.Condition()
        self._messages: dict[object, Tensor] = {}
        self._errors: list[BaseException] = []
        self.unfinished = [0] * size

    def run(self, job: Callable[[int], T]) -> list[T]:
        """Run `job(rank)` on one thread for each rank. If any of them raises, raise the first error."""
        results: dict[int, T] = {}

        def rank_main(rank: int) -> None:
            try:
                # CUDA's one autograd thread would block in one rank's backward pass, waiting for the others'.
                with torch.autograd.set_multithreading_enabled(False):
                    results[rank] = job(rank)
                if self.unfinished[rank]:
                    raise RuntimeError(f"rank {rank} never waited for {self.unfinished[rank]} transfers")
            except BaseException as error:
                with self._changed:
                    self._errors.append(error)
                    self._changed.notify_all()

        threads = [threading.Thread(target=rank_main, args=(rank,), daemon=True) for rank in range(self.size)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if self._errors:
            raise self._errors[0]
        return [results[rank] for rank in range(self.size)]

    def post(self, address: object, message: Tensor) -> None:
        with self._changed:
            self._messages[address] = message
            self._changed.notify_all()

    def collect(self, address: object) -> Tensor:
        with self._changed:
            self._changed.wait_for(lambda: address in self._messages or self._errors, self.timeout)
            if address not in self._messages:
                raise RuntimeError("another rank failed" if self._errors else f"nothing arrived at {address}")
            return self._messages.pop(address)


class ThreadComm(Comm):
    def __init__(self, network: Network, name: str, members: Sequence[int], world_rank: int) -> None:
        super().__init__(members.index(world_rank), len(members), network.device)
        self._network, self._name, self._world_rank = network, (name, *members), world_rank
        self._counts: collections.Counter[tuple[str, int]] = collections.Counter()
        self._random = random.Random(f"{network.seed} {name} {world_rank}")

    def all_to_all(
        self, send: Tensor, send_sizes: Sequence[int], receive: Tensor, receive_sizes: Sequence[int]
    ) -> Transfer[None]:
        return self._post(dict(enumerate(send.split(send_sizes))), dict(enumerate(receive.split(receive_sizes))))

    def send_recv(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Transfer[None]:
        assert self.rank not in sends and self.rank not in receives, "a rank cannot send to itself"
        return self._post(*({peer: x for peer, x in side.items() if x.numel()} for side in (sends, receives)))

    def _address(self, direction: str, peer: int) -> object:
        self._counts[direction, peer] += 1
        ends = (self.rank, peer) if direction == "to" else (peer, self.rank)
        return self._name, *ends, self._counts[direction, peer]

    def _post(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Transfer[None]:
        sent = [(peer, _bytes(x), _bytes(x).clone()) for peer, x in sends.items()]
        for peer, _, copy in sent:
            self._network.post(self._address("to", peer), copy)
        expected = [(self._address("from", peer), _bytes(x).fill_(255)) for peer, x in receives.items()]  # NaN
        self._random.shuffle(expected)
        self._network.unfinished[self._world_rank] += 1

        def finish() -> None:
            if self._random.random() < 0.1:
                time.sleep(self._random.random() * 1e-3)
            for address, buffer in expected:
                message = self._network.collect(address)
                if message.shape != buffer.shape:
                    raise RuntimeError(f"{len(message)} bytes arrived for a buffer of {len(buffer)}")
                buffer.copy_(message)
            if not all(torch.equal(buffer, copy) for _, buffer, copy in sent):
                raise RuntimeError("a send buffer changed while it was in flight")
            self._network.unfinished[self._world_rank] -= 1

        return Transfer(finish)


def _bytes(x: Tensor) -> Tensor:
    assert x.is_contiguous(), "buffers must be contiguous"
    return x.detach().view(-1).view(torch.uint8) if x.numel() else x.new_empty(0, dtype=torch.uint8)


def run_in_threads(
    job: Callable[[Mesh], T], ulysses: int = 1, ring: int = 1, cfg: int = 1, device: str = "cpu", seed: int = 0
) -> list[T]:
    """Run `job(mesh)` on every rank of a mesh inside this process, and return the results in rank order."""
    network = Network(cfg * ring * ulysses, torch.empty(0, device=device).device, seed)
    ranks = torch.arange(network.size, device="cpu").view(1, cfg, ring, ulysses)

    def rank_main(rank: int) -> T:
        def connect(name: str, groups: list[list[int]]) -> Comm:
            return ThreadComm(network, name, next(group for group in groups if rank in group), rank)

        return job(Mesh(ranks, rank, connect))

    return network.run(rank_main)
