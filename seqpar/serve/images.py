"""Image jobs. Unlike a video, an image is made while its client waits for the answer."""

import asyncio
import base64
import functools
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from starlette.concurrency import run_in_threadpool

from .errors import ApiError, first_line
from .job_queue import JobQueue, QueueEntry, ServerStopped
from .limits import IMAGES_KEPT
from .records import IdGenerator
from .request_parser import RequestParser

_ID = re.compile(r"image_[0-9a-f]{32}")
_POLL_SECONDS = 0.2


class ImageJobs:
    def __init__(self, folder: Path, parser: RequestParser, queue: JobQueue) -> None:
        self._folder, self._parser, self._queue, self._ids = folder, parser, queue, IdGenerator("image")
        for path in folder.glob(".image_*.part"):  # left by a server that was killed
            path.unlink()

    async def generate(
        self, fields: Mapping[str, Any], is_disconnected: Callable[[], Awaitable[bool]]
    ) -> dict[str, Any]:
        """With no `response_format`, each image comes as a URL and as base64, since clients expect either."""
        targets = [self._folder / f"{self._ids.new()}.png" for _ in range(fields.get("n", 1))]
        entries = [QueueEntry(job) for job in await run_in_threadpool(self._parser.images, fields, targets)]
        self._queue.add(entries)
        as_url, as_base64 = (fields.get("response_format", form) == form for form in ("url", "b64_json"))
        keep = False
        try:
            data = []
            for entry, target in zip(entries, targets):
                await _wait(entry, is_disconnected)
                image: dict[str, Any] = {"seed": entry.outcome.result().seed}
                image |= {"url": f"/v1/images/{target.stem}/content"} if as_url else {}
                data.append(image | ({"b64_json": base64.b64encode(target.read_bytes()).decode()} if as_base64 else {}))
            keep = as_url
        finally:
            for entry, target in zip(entries, targets):
                self._queue.cancel(entry)
                entry.outcome.add_done_callback(functools.partial(self._delete_old_files, target.stem, keep))
        return {"created": int(time.time()), "data": data}

    def content(self, id: str) -> Path:
        if not (_ID.fullmatch(id) and (path := self._folder / f"{id}.png").exists()):
            raise ApiError(404, "not_found", f"there is no image with that id; only the last {IMAGES_KEPT} are kept")
        return path

    def _delete_old_files(self, id: str, keep: bool, _: object) -> None:
        """Delete this image unless a URL was given for it. If one was, delete the images past the number kept."""
        kept = sorted(path for path in self._folder.glob("image_*.png") if _ID.fullmatch(path.stem))
        for path in kept[:-IMAGES_KEPT] if keep else list(self._folder.glob(f"{id}.*")):
            path.unlink(missing_ok=True)


async def _wait(entry: QueueEntry, is_disconnected: Callable[[], Awaitable[bool]]) -> None:
    loop, done = asyncio.get_running_loop(), asyncio.Event()
    entry.outcome.add_done_callback(lambda _: loop.call_soon_threadsafe(done.set))
    while not done.is_set():
        try:
            await asyncio.wait_for(done.wait(), _POLL_SECONDS)
        except asyncio.TimeoutError:
            if await is_disconnected():
                raise ApiError(400, "bad_request", "the client has left") from None
    if isinstance(error := entry.outcome.exception(), ServerStopped):
        raise ApiError(503, "server_stopping", str(error))
    if error is not None:
        raise ApiError(500, "generation_failed", first_line(error))
