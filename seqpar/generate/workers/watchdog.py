"""Find ranks that are frozen. A long step or a long load is not a stall, since a thread sends heartbeats meanwhile."""

import contextlib
import os
import signal
import threading
import time
from multiprocessing.connection import Connection

import psutil

_HEARTBEAT_SECONDS = 0.25
_WATCH_SECONDS = 0.5
_STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
_SUSPECT_SECONDS = 5  # of silence, after which the ranks are reported as stalled, though they are not yet replaced


def start_heartbeats(connection: Connection) -> None:
    """Call it in each rank. They may share the connection, because such short messages are written atomically."""

    def send() -> None:
        with contextlib.suppress(OSError):
            while True:
                connection.send(os.getpid())
                time.sleep(_HEARTBEAT_SECONDS)

    threading.Thread(target=send, daemon=True).start()


class Watchdog:
    """Kills the launcher's process group if one of its processes shows no sign of life for `timeout` seconds.

    For a rank, a sign of life is a heartbeat or some use of the CPU. Any other process, and a rank that is still
    starting, counts as alive unless it is stopped.
    """

    def __init__(self, launcher: int, heartbeats: Connection, timeout: float) -> None:
        self._launcher = psutil.Process(launcher)
        self._heartbeats = heartbeats
        self._timeout = timeout
        self._ranks: frozenset[int] = frozenset()  # the process ids that have sent a heartbeat
        self._last_signs: dict[int, tuple[float, float]] = {}  # when each process last showed life, and its CPU time
        self._longest_silence = 0.0
        self._seconds_watched = 0.0  # which stands still while this process is suspended, perhaps with the ranks
        self.stall: str | None = None  # why the processes were killed
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def is_responsive(self) -> bool:
        try:
            statuses = {psutil.Process(pid).status() for pid in self._ranks}
        except psutil.Error:
            return False
        return self._longest_silence < _SUSPECT_SECONDS and not statuses & {*_STOPPED, psutil.STATUS_ZOMBIE}

    def _watch(self) -> None:
        with self._heartbeats, contextlib.suppress(EOFError, OSError, psutil.NoSuchProcess):  # they have ended
            while self._launcher.is_running():
                time.sleep(_WATCH_SECONDS)
                self._seconds_watched += _WATCH_SECONDS
                self._longest_silence = self._measure_silence()
                if self._longest_silence > self._timeout:
                    self.stall = f"a rank showed no sign of life for {self._timeout:g} s"
                    os.killpg(self._launcher.pid, signal.SIGKILL)
                    return

    def _measure_silence(self) -> float:
        heard = set()
        signs = {}
        while self._heartbeats.poll():
            heard.add(self._heartbeats.recv())
        self._ranks |= heard
        now = self._seconds_watched
        for process in (self._launcher, *self._launcher.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                pid = process.pid
                cpu_seconds = sum(process.cpu_times()[:2])
                when, earlier_seconds = self._last_signs.get(pid, (now, cpu_seconds))
                is_active = pid in heard or cpu_seconds != earlier_seconds
                is_alive = is_active or (pid not in self._ranks and process.status() not in _STOPPED)
                signs[pid] = now if is_alive else when, cpu_seconds
        self._last_signs = signs
        return max((now - when for when, _ in signs.values()), default=0.0)
