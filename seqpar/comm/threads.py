"""Ranks that are threads of one process, each with its own GPU. They need no NCCL, no store and no pickling.

A message is one copy from the sender's buffer to the receiver's. Whichever of the two posts it second launches that
copy, on streams of its own, after an event from each. Waiting for a transfer makes the rank's stream wait for the copy,
so the host only ever waits for the other thread, and never for a GPU.
"""

import collections
import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from seqpar_kernels.errors import UsageError

from .base import Comm, Transfer

T = TypeVar("T")


class _Aborted(BaseException):
    """Ends a rank after another has failed. It is no `Exception`, so that a model's own fallbacks do not catch it."""


@dataclass(eq=False)
class _End:
    """One rank's side of a message."""

    buffer: Tensor  # as bytes
    ready: Any  # on a GPU, the event after which the buffer may be read or written
    is_copied: bool = False
    copied: Any = None  # on a GPU, the event that follows the copy


class ThreadRanks:
    """The ranks, and the messages between them. It can run further jobs after one that has failed."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.devices = list(devices)
        self.bytes_sent = [0] * len(devices)
        # The threads last as long as this object, because cuDNN keeps its plans for each thread.
        self._threads = [ThreadPoolExecutor(1, f"seqpar rank {rank}") for rank in range(1, len(devices))]
        self._streams: dict[tuple[int, int], list[Any]] = {}  # from one rank to another, on each of their GPUs
        self._changed = threading.Condition()
        self._unmatched: dict[object, collections.deque[_End]] = collections.defaultdict(collections.deque)
        self._held: set[_End] = set()  # their buffers may not be freed until their ranks have waited
        self._running: set[int] = set()
        self._waiting: dict[int, list[_End]] = {}
        self._error: BaseException | None = None

    def comm(self, rank: int, name: str, members: Sequence[int]) -> Comm:
        """Return `rank`'s communicator for a group. Messages in groups of different names do not mix."""
        return _ThreadComm(self, rank, (name, *members), members)

    def run(self, job: Callable[[int], T]) -> list[T]:
        """Run `job(rank)` on every rank, with rank 0 on this thread. If any fails, all stop, and its error is raised.

        The other threads take on this one's inference mode and grad mode.
        """
        modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        results: dict[int, T] = {}

        def run_rank(rank: int) -> None:
            device = self.devices[rank]
            try:
                on_own_gpu = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
                with on_own_gpu, torch.inference_mode(modes[0]), torch.set_grad_enabled(modes[1]):
                    results[rank] = job(rank)
            except BaseException as error:  # such as a request to cancel, which reaches only one of the threads
                self._fail(error)
            finally:
                with self._changed:
                    self._running.discard(rank)
                    self._changed.notify_all()

        self._running, self._error = set(range(len(self.devices))), None
        others = [thread.submit(run_rank, rank) for rank, thread in enumerate(self._threads, 1)]
        run_rank(0)
        wait(others)
        self._drop_messages()
        if self._error is None:
            return [results[rank] for rank in range(len(self.devices))]
        try:
            raise self._error
        finally:
            self._error = None  # its traceback holds the ranks' tensors

    def post(
        self, rank: int, group: object, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]
    ) -> Transfer[None]:
        """`sends` and `receives` are by the other rank."""
        device = self.devices[rank]
        ready = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
        messages = [(rank, peer, x) for peer, x in sends.items()] + [(peer, rank, x) for peer, x in receives.items()]
        ends = []
        with self._changed:
            if rank not in self._running:
                raise UsageError("a tensor that is spread over the GPUs was used after the model's call had ended")
            for source, target, x in messages:
                if x.numel():
                    ends.append(_End(x.detach().view(-1).view(torch.uint8), ready))
                    self._match(group, source, target, ends[-1], is_sender=source == rank)
            self._held.update(ends)
            self.bytes_sent[rank] += sum(x.nbytes for x in sends.values())
            self._changed.notify_all()
        return Transfer(lambda: self._wait(rank, ends))

    def _match(self, group: object, source: int, target: int, end: _End, is_sender: bool) -> None:
        if not (others := self._unmatched[group, source, target, not is_sender]):
            self._unmatched[group, source, target, is_sender].append(end)
            return
        sender, receiver = (end, others.popleft()) if is_sender else (others.popleft(), end)
        if len(sender.buffer) != len(receiver.buffer):
            sizes = f"rank {source} sends {len(sender.buffer)} bytes, and rank {target} expects {len(receiver.buffer)}"
            raise UsageError(f"the ranks are out of step: {sizes}")
        sender.copied = receiver.copied = self._copy(source, target, sender, receiver)
        sender.is_copied = receiver.is_copied = True

    def _copy(self, source: int, target: int, sender: _End, receiver: _End) -> Any:
        """Launch the copy, and return the event that follows it."""
        if sender.ready is None:
            receiver.buffer.copy_(sender.buffer)
            return None
        if (source, target) not in self._streams:
            self._streams[source, target] = [torch.cuda.Stream(self.devices[rank]) for rank in (source, target)]
        sending, receiving = self._streams[source, target]
        sending.wait_event(sender.ready)
        sending.wait_event(receiver.ready)
        # torch copies on the source's current stream, and ties that to the target's, so both must be ours.
        with torch.cuda.stream(receiving), torch.cuda.stream(sending):
            receiver.buffer.copy_(sender.buffer, non_blocking=True)
        return sending.record_event()

    def _wait(self, rank: int, ends: list[_End]) -> None:
        with self._changed:
            self._waiting[rank] = ends
            try:
                while not _are_copied(ends):
                    if self._error is not None:
                        raise _Aborted
                    if not any(_are_copied(self._waiting.get(other, [])) for other in self._running):
                        raise UsageError("the ranks are out of step: each has ended, or waits for another")
                    self._changed.wait()
            finally:
                del self._waiting[rank]
            self._held.difference_update(ends)
        for end in ends:
            if end.copied is not None:
                torch.cuda.current_stream(self.devices[rank]).wait_event(end.copied)

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._error = self._error or error

    def _drop_messages(self) -> None:
        """After a failure, copies that nobody has waited for may still be using their buffers."""
        for end in self._held:
            if end.copied is not None:
                end.copied.synchronize()
        self._held.clear()
        self._unmatched.clear()


def _are_copied(ends: list[_End]) -> bool:
    return all(end.is_copied for end in ends)


class _ThreadComm(Comm):
    def __init__(self, ranks: ThreadRanks, rank: int, group: object, members: Sequence[int]) -> None:
        super().__init__(members.index(rank), len(members), ranks.devices[rank])
        self._ranks, self._group, self._members = ranks, group, members

    def all_to_all(
        self, send: Tensor, send_sizes: Sequence[int], receive: Tensor, receive_sizes: Sequence[int]
    ) -> Transfer[None]:
        return self._exchange(send.split(list(send_sizes)), receive.split(list(receive_sizes)))

    def all_gather(self, x: Tensor, whole: Tensor) -> Transfer[None]:
        return self._exchange([x] * self.size, whole.split([len(x)] * self.size))

    def send_recv(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Transfer[None]:
        sides = ({self._members[peer]: x for peer, x in side.items()} for side in (sends, receives))
        return self._ranks.post(self._members[self.rank], self._group, *sides)

    def _exchange(self, sent: Sequence[Tensor], received: Sequence[Tensor]) -> Transfer[None]:
        others = [peer for peer in range(self.size) if peer != self.rank]
        transfer = self.send_recv({peer: sent[peer] for peer in others}, {peer: received[peer] for peer in others})
        if received[self.rank].data_ptr() != sent[self.rank].data_ptr():
            received[self.rank].detach().copy_(sent[self.rank].detach())
        return transfer
