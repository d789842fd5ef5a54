"""Under torchrun each rank checks and downloads for itself, since nodes may see different files, and then all agree."""

import contextlib
import dataclasses
import hashlib
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch.distributed as dist
from PIL.Image import Image

from ...comm import distributed
from ...comm.agreement import Report, agree, share
from ...options.declarations import Request, Setup, flag
from ...planning.hardware import Hardware
from ..job import Job
from ..prepare import Model, locate
from ..resolver import new_seed

T = TypeVar("T")
PULSE_SECONDS = 5.0
SILENCE_SECONDS = 600.0


class Together:
    """Steps that may take one rank hours longer than another.

    The others wait by polling torch.distributed's store: a collective would time out, and under NCCL it spins.
    In place of a timeout each rank has a pulse, so that one that has died is not waited for.
    """

    def __init__(self, device: str) -> None:
        self._world = distributed.world(device)
        assert dist.group.WORLD is not None
        self._store = dist.PrefixStore("seqpar", dist.group.WORLD.get_group_store())
        self._closed = threading.Event()
        self._pulse = threading.Thread(target=self._beat, daemon=True)
        self._pulse.start()

    def close(self) -> None:
        self._closed.set()
        self._pulse.join()

    def locate(self, setup: Setup) -> Model:
        def fields(model: Model) -> dict[str, object]:
            return _fields(setup) | {"mesh": model.degrees, "--revision": model.checkpoint.source.commit}

        model = self.each(lambda: locate(setup), fields)
        if model.hardware is None:
            return model
        weakest = Hardware.weakest(Hardware(*node) for node in share(self._world, model.hardware))
        return dataclasses.replace(model, hardware=weakest)

    def fetch(self, fetch: Callable[[], Model]) -> Model:
        return self.each(fetch, lambda model: {"the memory plan": model.memory})

    def resolve(self, resolve: Callable[[int], list[Job]]) -> list[Job]:
        """`resolve` is given rank 0's seed, for requests that have none."""
        self._meet()
        seed = share(self._world, new_seed())[0]

        def fields(jobs: list[Job]) -> dict[str, object]:
            every = repr([_fields(job.request) for job in jobs]).encode()
            return _fields(jobs[0].request) | {"the requests' digest": hashlib.sha256(every).hexdigest()[:16]}

        return self.each(lambda: resolve(seed), fields)

    def each(self, work: Callable[[], T], fields: Callable[[T], Mapping[str, object]] = lambda _: {}) -> T:
        """`work()` on each rank. If it is refused on any, or its `fields` differ, all raise the same error."""
        refusal = None
        try:
            result = work()
        except ValueError as error:
            refusal = error

        def report() -> Report:
            if refusal is not None:
                raise refusal
            return fields(result), ()

        self._meet()
        agree(self._world, "seqpar generate", report)
        return result

    def _meet(self) -> None:
        size = self._world.size
        goal = -(-self._store.add("arrivals", 1) // size) * size
        start = checked = time.monotonic()
        pulses = self._pulses()
        while self._store.add("arrivals", 0) < goal:
            time.sleep(min(0.1, 0.001 + (time.monotonic() - start) / 10))
            if time.monotonic() - checked > SILENCE_SECONDS:
                before, pulses, checked = pulses, self._pulses(), time.monotonic()
                if silent := [n for n in range(size) if pulses[n] == before[n] and n != self._world.rank]:
                    raise RuntimeError(f"rank {silent[0]} has given no sign of life for {SILENCE_SECONDS:g} s")

    def _pulses(self) -> list[int]:
        return [self._store.add(f"pulse {rank}", 0) for rank in range(self._world.size)]

    def _beat(self) -> None:
        with contextlib.suppress(RuntimeError):  # the store has gone, which the main thread will find too
            while not self._closed.wait(PULSE_SECONDS):
                self._store.add(f"pulse {self._world.rank}", 1)


def _fields(settings: Setup | Request) -> dict[str, Any]:
    """What must be alike on every node. Paths need not be, but the images that they hold must."""
    fields = {}
    for name, value in vars(settings).items():
        if isinstance(value, Image):
            fields[flag(name)] = f"an image with digest {hashlib.sha256(value.tobytes()).hexdigest()[:16]}"
        elif "path" in name or name == "from_latents":
            fields[flag(name)] = f"given {len(value) if isinstance(value, tuple) else int(bool(value))} times"
        else:
            fields[flag(name)] = value
    return fields
