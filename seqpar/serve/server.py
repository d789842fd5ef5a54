"""`seqpar serve`: take the port and the folder, load the model, and answer until a signal comes."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import uvicorn

from seqpar_kernels.errors import UsageError

from .. import launch
from ..families.base import LoadConfig
from ..generate.workers.replicas import Replicas
from ..logs import log
from ..options.declarations import LoadOptions, Request
from . import app, descriptions
from .access import Access, is_loopback
from .jobs.folder import JobFolder
from .jobs.images import ImageJobs
from .jobs.queue import JobQueue
from .jobs.videos import VideoJobs
from .limits import Limits
from .request_parser import Allowed, RequestParser

_LAST_REPLIES_SECONDS = 3


class Address(NamedTuple):
    host: str
    port: int
    root_path: str  # the prefix under which a proxy shows the server, if any


def serve(
    options: LoadOptions,
    defaults: Request,
    address: Address,
    name: str | None,
    access: Access,
    allowed: Allowed,
    limits: Limits,
) -> None:
    """Jobs are kept in `defaults.output_path`."""
    if launch.already_started():
        raise UsageError("serve starts its own ranks, so that it can start them again; use --num-gpus, not a launcher")
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(_bound_socket(address.host, address.port, access))
        folder = stack.enter_context(contextlib.closing(JobFolder(Path(defaults.output_path).expanduser().absolute())))
        replicas = stack.enter_context(contextlib.closing(Replicas(options, defaults, None, limits.stall_timeout)))
        name = name or _public_name(replicas.config)
        parser = RequestParser(replicas, limits, allowed)
        queue = stack.enter_context(contextlib.closing(JobQueue(replicas.workers, folder, limits.max_queued)))
        queue.wait_until_started(replicas.expected)
        videos = VideoJobs(folder, parser, queue, limits.max_kept)
        images = ImageJobs(folder.path, parser, queue, limits.max_images)
        folder.chores.append(images.delete_expired)
        card = descriptions.model_card(name, replicas, allowed)
        routes = app.create(videos, images, queue, card, access, limits, address.root_path)
        config = uvicorn.Config(routes, log_level="warning", timeout_graceful_shutdown=_LAST_REPLIES_SECONDS)
        listener.listen()
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        log.info("seqpar: serving %s on %s/v1 and its page on %s/", name, url, url)
        _Server(config, queue.close).run([listener])


def _public_name(config: LoadConfig) -> str:
    """The model's hub id, or the name of its folder without the path that leads to it."""
    given = config.options.model_path
    return config.checkpoint.source.hub_id or (os.path.basename(os.path.abspath(given)) if given else "built-in")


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
