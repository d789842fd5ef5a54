"""Images are made while their client waits."""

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
from .job_queue import Line, Stopped, Task
from .limits import IMAGES_KEPT
from .records import Ids
from .request_parser import Orders, count

_ID = re.compile(r"image_[0-9a-f]{32}")
_WATCH_SECONDS = 0.2


class Images:
    def __init__(self, folder: Path, orders: Orders, line: Line) -> None:
        self._folder, self._orders, self._line, self._ids = folder, orders, line, Ids("image")
        for path in folder.glob(".image_*.part"):  # left by a server that was killed
            path.unlink()

    async def generate(self, fields: Mapping[str, Any], has_left: Callable[[], Awaitable[bool]]) -> dict[str, Any]:
        """With no `response_format`, each image comes both ways, since clients differ in which they expect."""
        targets = [self._folder / f"{self._ids.new()}.png" for _ in range(count(fields))]
        tasks = [Task(order) for order in await run_in_threadpool(self._orders.images, fields, targets)]
        self._line.add(tasks)
        as_url, as_text = (fields.get("response_format", form) == form for form in ("url", "b64_json"))
        keep = False
        try:
            data = []
            for task, target in zip(tasks, targets):
                await _wait(task, has_left)
                image: dict[str, Any] = {"seed": task.outcome.result().seed}
                image |= {"url": f"/v1/images/{target.stem}/content"} if as_url else {}
                data.append(image | ({"b64_json": base64.b64encode(target.read_bytes()).decode()} if as_text else {}))
            keep = as_url
        finally:
            for task, target in zip(tasks, targets):
                self._line.cancel(task)
                task.outcome.add_done_callback(functools.partial(self._tidy, target.stem, keep))
        return {"created": int(time.time()), "data": data}

    def content(self, id: str) -> Path:
        if not (_ID.fullmatch(id) and (path := self._folder / f"{id}.png").exists()):
            raise ApiError(404, "not_found", f"there is no image with that id; only the last {IMAGES_KEPT} are kept")
        return path

    def _tidy(self, id: str, keep: bool, _: object) -> None:
        kept = sorted(path for path in self._folder.glob("image_*.png") if _ID.fullmatch(path.stem))
        for path in kept[:-IMAGES_KEPT] if keep else list(self._folder.glob(f"{id}.*")):
            path.unlink(missing_ok=True)


async def _wait(task: Task, has_left: Callable[[], Awaitable[bool]]) -> None:
    loop, done = asyncio.get_running_loop(), asyncio.Event()
    task.outcome.add_done_callback(lambda _: loop.call_soon_threadsafe(done.set))
    while not done.is_set():
        try:
            await asyncio.wait_for(done.wait(), _WATCH_SECONDS)
        except asyncio.TimeoutError:
            if await has_left():
                raise ApiError(400, "bad_request", "the client has left") from None
    if isinstance(error := task.outcome.exception(), Stopped):
        raise ApiError(503, "server_stopping", str(error))
    if error is not None:
        raise ApiError(500, "generation_failed", first_line(error))
