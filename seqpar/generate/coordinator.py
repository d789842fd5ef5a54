"""Keep the processes that prepare a model in step.

Usually one process prepares it and then starts the ranks. Under torchrun every rank checks and downloads for itself,
since nodes may see different files, and after each step the ranks check that they agree.
"""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch.distributed as dist

from ..comm import distributed
from ..comm.agreement import RankReport, all_gather_json, require_agreement

T = TypeVar("T")
HEARTBEAT_SECONDS = 5.0
SILENCE_SECONDS = 600.0


class Coordinator:
    """For one process that prepares the model alone, and so has nothing to coordinate."""

    rank = 0

    def run(self, step: Callable[[], T], fields: Callable[[T], Mapping[str, object]] = lambda _: {}) -> T:
        """`step()` in each process. If any raises ValueError, or the `fields` of their results differ, all raise."""
        return step()

    def all_gather(self, value: Any) -> list[Any]:
        """Every process's `value`, which must be plain JSON data."""
        return [value]

    def close(self) -> None:
        pass


class RankCoordinator(Coordinator):
    """For ranks that torchrun has started. One of them may take hours longer over a step than another.

    The others wait by polling torch.distributed's store, because a collective would time out, and under NCCL it spins.
    In place of a timeout each rank sends a heartbeat, so that the others do not wait for one that has died.
    """

    def __init__(self, device: str) -> None:
        self._world = distributed.world(device)
        self.rank = self._world.rank
        assert dist.group.WORLD is not None
        self._store = dist.PrefixStore("seqpar", dist.group.WORLD.get_group_store())
        self._closed = threading.Event()
        self._heartbeat = threading.Thread(target=self._send_heartbeats, daemon=True)
        self._heartbeat.start()

    def run(self, step: Callable[[], T], fields: Callable[[T], Mapping[str, object]] = lambda _: {}) -> T:
        failure = None
        try:
            result = step()
        except ValueError as error:
            failure = error

        def report() -> RankReport:
            if failure is not None:
                raise failure
            return fields(result), ()

        self._barrier()
        require_agreement(self._world, "seqpar generate", report)
        return result

    def all_gather(self, value: Any) -> list[Any]:
        self._barrier()
        return all_gather_json(self._world, value)

    def counter(self) -> Callable[[], int]:
        """Every rank calls this. Each call of the result, on any rank, returns the next number, starting from 0."""
        name = self.all_gather(secrets.token_hex(8))[0]
        return lambda: self._store.add(name, 1) - 1

    def close(self) -> None:
        self._closed.set()
        self._heartbeat.join()

    def _barrier(self) -> None:
        size = self._world.size
        goal = -(-self._store.add("arrivals", 1) // size) * size  # the count once all have reached this barrier
        start = checked = time.monotonic()
        counts = self._heartbeat_counts()
        while self._store.add("arrivals", 0) < goal:
            time.sleep(min(0.1, 0.001 + (time.monotonic() - start) / 10))
            if time.monotonic() - checked > SILENCE_SECONDS:
                before = counts
                counts = self._heartbeat_counts()
                checked = time.monotonic()
                if silent := [n for n in range(size) if counts[n] == before[n] and n != self._world.rank]:
                    raise RuntimeError(f"rank {silent[0]} has given no sign of life for {SILENCE_SECONDS:g} s")

    def _heartbeat_counts(self) -> list[int]:
        return [self._store.add(f"heartbeat {rank}", 0) for rank in range(self._world.size)]

    def _send_heartbeats(self) -> None:
        with contextlib.suppress(RuntimeError):  # the store has gone, which the main thread will find out too
            while not self._closed.wait(HEARTBEAT_SECONDS):
                self._store.add(f"heartbeat {self._world.rank}", 1)
