"""Image jobs. Unlike a video, an image is made while its client waits for the answer."""

import asyncio
import base64
import functools
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from ..errors import ApiError, first_line
from ..limits import IMAGES_KEPT
from ..request_parser import RequestParser
from .queue import JobQueue, QueueEntry, ServerStopped
from .records import IdGenerator

_ID = re.compile(r"image_[0-9a-f]{32}(\.[0-9]{1,9})?")
IsDisconnected = Callable[[], Awaitable[bool]]
_POLL_SECONDS = 0.2


class ImageJobs:
    def __init__(self, folder: Path, parser: RequestParser, queue: JobQueue) -> None:
        self._folder = folder
        self._parser = parser
        self._queue = queue
        self._ids = IdGenerator("image")
        for path in folder.glob(".image_*.part"):  # left by a server that was killed
            path.unlink()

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
        self._queue.add(entries)
        return entries

    async def answer(
        self, entries: list[QueueEntry], response_format: str | None, url_prefix: str, is_disconnected: IsDisconnected
    ) -> dict[str, Any]:
        """With no `response_format`, each image comes as a URL and as base64, since clients expect either."""
        as_url, as_base64 = (response_format in (None, form) for form in ("url", "b64_json"))
        keep = False
        try:
            data = []
            for entry in entries:
                await _wait(entry, is_disconnected)
                result = entry.outcome.result()
                for path in (path for path in result.paths if path.suffix == ".png"):  # a pipeline may make several
                    image: dict[str, Any] = {"seed": result.seed} | (
                        {"warning": result.mismatch} if result.mismatch else {}
                    )
                    image |= {"url": f"{url_prefix}/v1/images/{path.stem}/content"} if as_url else {}
                    data.append(
                        image | ({"b64_json": base64.b64encode(path.read_bytes()).decode()} if as_base64 else {})
                    )
            keep = as_url
        finally:
            for entry in entries:
                self._queue.cancel(entry)
                entry.outcome.add_done_callback(functools.partial(self._delete_old_files, entry.name, keep))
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
    if isinstance(error := entry.outcome.exception(), ServerStopped):
        raise ApiError(503, "server_stopping", str(error))
    if error is not None:
        raise ApiError(500, "generation_failed", first_line(error))
