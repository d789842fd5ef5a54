"""Show the "seqpar" logger on the console, and log the time that each stage of a request takes."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch

from .comm import Comm

log = logging.getLogger("seqpar")
_suppressing = threading.RLock()  # the factory is global, so two threads could otherwise restore each other's


class _Console(logging.Handler):
    """Writes progress to standard output, and warnings to standard error."""

    is_the_command_line = False

    def emit(self, record: logging.LogRecord) -> None:
        handlers = (*log.handlers, *logging.root.handlers)
        if not self.is_the_command_line and any(type(each) is logging.StreamHandler for each in handlers):
            return  # the program shows its log itself, so the line would appear twice
        stream = sys.stdout if record.levelno < logging.WARNING else sys.stderr
        encoding = stream.encoding or "utf-8"  # a prompt may hold characters that the terminal cannot show
        print(self.format(record).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


_console = _Console()


def show_on_console(is_the_command_line: bool = False) -> None:
    """A level that the program has set on the logger is kept, which is how it silences seqpar."""
    _console.is_the_command_line = is_the_command_line
    log.addHandler(_console)
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)


@contextlib.contextmanager
def suppress_warnings() -> Iterator[None]:
    """Hide what other libraries warn of in this thread, since they would warn about something we do on purpose.

    Setting the libraries' levels would not do, because they set their own when they are first imported.
    """
    thread = threading.get_ident()
    with _suppressing:
        make_record = logging.getLogRecordFactory()

        def make_hidden_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
            record = make_record(*args, **kwargs)
            if threading.get_ident() == thread and record.levelno <= logging.WARNING and record.name != log.name:
                record.levelno = logging.NOTSET - 1  # below the level of any handler
            return record

        logging.setLogRecordFactory(make_hidden_record)
        try:
            yield
        finally:
            logging.setLogRecordFactory(make_record)


class StageLog:
    """Call it with a message to log that on rank 0. `timings` holds the seconds of each stage so far."""

    def __init__(self, world: Comm) -> None:
        self._world = world
        self.timings: dict[str, float] = {}

    def __call__(self, message: str) -> None:
        if self._world.rank == 0:
            log.info("seqpar: %s", message)

    def now(self) -> float:
        """The time, once the GPU has finished the work that is queued on it."""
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
