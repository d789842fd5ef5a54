"""What a job says as it runs, and how long its stages take."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator

import torch

from .comm import Comm


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """For a library's warnings about what is being done on purpose."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


class Log:
    """Rank 0 speaks for the job."""

    def __init__(self, world: Comm) -> None:
        self._world = world
        self.timings: dict[str, float] = {}

    def __call__(self, message: str) -> None:
        if self._world.rank == 0:
            encoding = sys.stdout.encoding or "utf-8"  # a prompt may hold what the terminal cannot show
            print(f"seqpar: {message}".encode(encoding, "backslashreplace").decode(encoding), flush=True)

    def now(self) -> float:
        if self._world.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def record(self, stage: str, seconds: float, note: str = "") -> None:
        self.timings[stage.replace(" ", "_")] = seconds
        self(f"{stage}: {seconds:.2f} s{note}")

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = self.now()
        yield
        self.record(name, self.now() - start)
