"""Image jobs. Unlike a video, an image is made while its client waits for the answer."""

import asyncio
import base64
import contextlib
import functools
import math
import os
import re
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from ...generate.workers.queue import QueueClosed, QueueEntry
from ..errors import ApiError, first_line
from ..limits import IMAGE_SECONDS
from ..request_parser import RequestParser
from .queue import JobQueue
from .records import STOPPED, IdGenerator

_ID = re.compile(r"image_[0-9a-f]{32}(\.[0-9]{1,9})?")
IsDisconnected = Callable[[], Awaitable[bool]]
_POLL_SECONDS = 0.2


class ImageJobs:
    def __init__(self, folder: Path, parser: RequestParser, queue: JobQueue, limit: int) -> None:
        """At most `limit` images are kept for their URLs."""
        self._folder = folder
        self._parser = parser
        self._queue = queue
        self._ids = IdGenerator("image")
        for path in folder.glob(".image_*.part"):  # left by a server that was killed
            path.unlink()
        self._limit = limit
        self._lock = threading.Lock()
        kept = (path for path in folder.glob("image_*.png") if _ID.fullmatch(path.stem))
        # When each job's files are deleted. A job that is still being made has a place here, and no time yet.
        self._expiry = {path.name.partition(".")[0]: path.stat().st_mtime + IMAGE_SECONDS for path in kept}

    def submit(self, fields: Mapping[str, Any]) -> list[QueueEntry]:
        """Check the request, and queue a job for each of its `n` images, with consecutive seeds."""
        self._queue.check_room(count := fields.get("n", 1))
        fields = self._parser.with_defaults(fields)
        entries = []
        for seed in range(fields["seed"], fields["seed"] + count):
            id = self._ids.new()
            entries.append(
                QueueEntry(
                    id, functools.partial(self._parser.image, fields | {"seed": seed}, self._folder / f"{id}.png")
                )
            )
        entries[-1].make_job()  # it has the greatest seed, and otherwise they are alike
        with self._lock:
            reserved = [] if fields.get("response_format") == "b64_json" else entries
            if reserved and len(self._expiry) + len(reserved) > self._limit:
                advice = "ask for b64_json, or try again once some have expired"
                raise ApiError(429, "storage_full", f"the server keeps at most {self._limit} images by URL; {advice}")
            self._queue.add(entries)
            self._expiry |= dict.fromkeys((entry.name for entry in reserved), math.inf)
        return entries

    async def answer(
        self, entries: list[QueueEntry], response_format: str | None, url_prefix: str, is_disconnected: IsDisconnected
    ) -> dict[str, Any]:
        """With no `response_format`, each image comes as a URL and as base64, since clients expect either."""
        as_url, as_base64 = (response_format in (None, form) for form in ("url", "b64_json"))
        expires_at = None
        try:
            for entry in entries:
                await _wait(entry, is_disconnected)
            now = int(time.time())
            data = []
            for entry in entries:
                result = entry.outcome.result()
                for path in (path for path in result.paths if path.suffix == ".png"):  # a pipeline may make several
                    image: dict[str, Any] = {"seed": result.seed} | (
                        {"warning": result.mismatch} if result.mismatch else {}
                    )
                    if as_url:
                        image |= {
                            "url": f"{url_prefix}/v1/images/{path.stem}/content",
                            "expires_at": now + IMAGE_SECONDS,
                        }
                        os.utime(path)  # by which a later server knows when it expires
                    data.append(
                        image | ({"b64_json": base64.b64encode(path.read_bytes()).decode()} if as_base64 else {})
                    )
            expires_at = now + IMAGE_SECONDS if as_url else None
        finally:
            for entry in entries:
                self._queue.cancel(entry)
                entry.outcome.add_done_callback(functools.partial(self._keep_until, entry.name, expires_at))
        return {"created": now, "data": data}

    def content(self, id: str) -> Path:
        if not (_ID.fullmatch(id) and (path := self._folder / f"{id}.png").exists()):
            raise ApiError(404, "not_found", f"there is no image with that id; a URL lasts for {IMAGE_SECONDS} s")
        return path

    def delete_expired(self) -> None:
        now = time.time()
        with self._lock:
            expired = [id for id, expires_at in self._expiry.items() if expires_at < now]
        for id in expired:
            self._keep_until(id, None)

    def _keep_until(self, id: str, expires_at: float | None, _: object = None) -> None:
        """With None, the job's files and its hidden record are deleted now."""
        with self._lock:
            if expires_at is not None:
                self._expiry[id] = expires_at
                return
            self._expiry.pop(id, None)
        with contextlib.suppress(OSError):
            for path in [*self._folder.glob(f"{id}.*"), *self._folder.glob(f".{id}.*")]:
                path.unlink(missing_ok=True)


async def _wait(entry: QueueEntry, is_disconnected: IsDisconnected) -> None:
    loop = asyncio.get_running_loop()
    done = asyncio.Event()
    entry.outcome.add_done_callback(lambda _: loop.call_soon_threadsafe(done.set))
    while not done.is_set():
        try:
            await asyncio.wait_for(done.wait(), _POLL_SECONDS)
        except asyncio.TimeoutError:
            if await is_disconnected():
                raise ApiError(400, "bad_request", "the client has left") from None
    if isinstance(error := entry.outcome.exception(), QueueClosed):
        raise ApiError(503, "server_stopping", STOPPED)
    if error is not None:
        raise ApiError(500, "generation_failed", first_line(error))
