"""`seqpar serve`: take the port and the folder, load the model, and answer until a signal comes."""

import asyncio
import contextlib
import fcntl
import os
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

import uvicorn

from seqpar_kernels.errors import UsageError

from .. import launch
from ..generate.workers.spawned import SpawnedWorkers
from ..options.declarations import LoadOptions, Request
from . import app
from .access import Access, is_loopback
from .job_queue import JobQueue
from .limits import Limits
from .request_parser import RequestParser

_LAST_REPLIES_SECONDS = 3


def serve(
    options: LoadOptions, defaults: Request, address: tuple[str, int], name: str | None, access: Access, limits: Limits
) -> None:
    """Jobs are kept in `defaults.output_path`."""
    if launch.already_started():
        raise UsageError("serve starts its own ranks, so that it can start them again; use --num-gpus, not torchrun")
    folder, name = Path(defaults.output_path).expanduser().absolute(), name or options.model_path or "built-in"
    with (
        _bound_socket(*address, access) as listener,
        _locked_folder(folder),
        contextlib.closing(SpawnedWorkers(options, defaults)) as workers,
        contextlib.closing(JobQueue(workers, limits.max_queued)) as queue,
    ):
        routes = app.create(RequestParser(workers, limits), queue, folder, name, access, limits)
        config = uvicorn.Config(routes, log_level="warning", timeout_graceful_shutdown=_LAST_REPLIES_SECONDS)
        listener.listen()
        host, port = listener.getsockname()[:2]
        print(f"seqpar: serving {name} on http://{f'[{host}]' if ':' in host else host}:{port}/v1", flush=True)
        _Server(config, queue.close).run([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, stop_jobs: Callable[[], None]) -> None:
        super().__init__(config)
        self._stop_jobs = stop_jobs

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.to_thread(self._stop_jobs)  # first, so that clients who wait for an image get an answer
        await super().shutdown(sockets)


@contextlib.contextmanager
def _bound_socket(host: str, port: int, access: Access) -> Iterator[socket.socket]:
    """The socket does not listen yet, so that clients are refused, not kept waiting, while the model loads."""
    if not 0 <= port < 2**16:
        raise UsageError(f"--port must be from 0 to 65535, got {port}")
    if access.is_local and not is_loopback(host):
        raise UsageError(f"--host {host} lets others in; add --api-key, or --allow-unauthenticated if that is meant")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:  # asyncio needs it for NODELAY
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind((host, port))
        except OSError as error:
            raise UsageError(f"--host {host} and --port {port} cannot be listened on: {error.strerror}") from None
        yield listener


@contextlib.contextmanager
def _locked_folder(folder: Path) -> Iterator[None]:
    """Lock the folder. A second server there would mark this one's unfinished jobs as failed."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise UsageError(f"--output-path {str(folder)!r} is not a writable folder: {error.strerror}") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"--output-path {str(folder)!r} is in use by another seqpar serve") from None
        except OSError:
            pass  # some network file systems have no locks
        if not os.access(folder, os.W_OK):
            raise UsageError(f"--output-path {str(folder)!r} is not a writable folder")
        yield
    finally:
        os.close(descriptor)
