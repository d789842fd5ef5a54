"""The folder that keeps a server's jobs: its lock, and whether it can still be written to."""

import contextlib
import fcntl
import os
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO

from seqpar_kernels.errors import UsageError

_CHECK_SECONDS = 0.5


class JobFolder:
    """Only one server may use a folder, because a second would take over the first one's unfinished jobs.

    `problem` says why no result could be saved now, or is None. A thread keeps it current.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._closed = threading.Event()
        self._checking = threading.Lock()
        self._descriptor: int | None = None
        self.problem: str | None = None
        self.needs: dict[object, int] = {}  # the bytes that each job waits for, if an attempt has lacked them
        self.chores: list[Callable[[], object]] = []  # the thread calls each before each check
        with contextlib.suppress(OSError):  # the check will say what is wrong
            path.mkdir(parents=True, exist_ok=True)
        if not self.check() or not path.is_dir():
            self.close()
            raise UsageError(
                f"--output-path {str(path)!r} is not a writable folder: {self.problem or 'it cannot be made'}"
            )
        threading.Thread(target=self._keep_checking, daemon=True).start()

    @property
    def needed_bytes(self) -> int:
        return max(self.needs.copy().values(), default=0)

    def check(self) -> bool:
        with self._checking:
            try:
                # A folder that has been removed is made again by the next write, and then needs a new lock.
                nearest = next(path for path in (self.path, *self.path.parents) if path.exists())
                if nearest == self.path and not self._closed.is_set():
                    self._lock()
                with tempfile.TemporaryFile(dir=nearest, buffering=0, prefix=".") as file:
                    file.write(bytes(4096))
                    _reserve(file, self.needed_bytes)
                self.problem = None
            except BlockingIOError:
                self.problem = "it is in use by another seqpar serve"
            except OSError as error:
                self.problem = error.strerror
            return self.problem is None

    def close(self) -> None:
        self._closed.set()
        with self._checking:
            self._unlock()

    def _lock(self) -> None:
        if self._descriptor is not None and os.path.samestat(os.fstat(self._descriptor), self.path.stat()):
            return
        self._unlock()
        self._descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._unlock()
            raise
        except OSError:
            pass  # some network file systems have no locks

    def _unlock(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None

    def _keep_checking(self) -> None:
        while not self._closed.wait(_CHECK_SECONDS):
            for chore in self.chores:
                chore()
            self.check()


def _reserve(file: IO[bytes], size: int) -> None:
    """Only taking the room shows that it is there, since a quota may allow less than is free."""
    if size and hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
    elif size:
        with open(file.fileno(), "wb", closefd=False) as buffered:
            buffered.write(bytes(size))
