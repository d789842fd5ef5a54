"""The life of a video job: queued, in progress, and then completed or failed, until it is deleted."""

import functools
import logging
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from ..generate.results import Result
from .errors import ApiError, first_line, invalid
from .job_queue import Line, Stopped, Task
from .records import ID, VERSION, Ids, Record, Records
from .request_parser import Orders

log = logging.getLogger("seqpar")


class Videos:
    """A record is replaced, never changed, so one that has been handed out stays consistent."""

    def __init__(self, folder: Path, orders: Orders, line: Line, limit: int) -> None:
        self._disk, self._orders, self._line, self._limit = Records(folder), orders, line, limit
        self._ids, self._lock = Ids("video"), threading.RLock()
        self._records = self._disk.read_all()
        self._tasks: dict[str, Task] = {}
        for id, record in list(self._records.items()):
            if record["status"] in ("queued", "in_progress"):  # its server was killed, perhaps just after the video
                self._end(id, _COMPLETED if self._disk.video(id).exists() else _failed(Stopped()))

    def create(self, fields: Mapping[str, Any], served_name: str) -> Record:
        self._check_room()  # before the work of decoding an upload, and again after it
        id = self._ids.new()
        order = self._orders.video(fields, self._disk.video(id))
        request, (height, width, frames, steps) = order.waiting.request, order.waiting.extent
        seconds = (
            frames / (request.fps or 1) if "num_frames" in fields or "seconds" not in fields else fields["seconds"]
        )
        record = {"version": VERSION, "id": id, "object": "video", "model": fields.get("model", served_name)}
        record |= {"status": "queued", "progress": 0, "created_at": int(time.time())}
        record |= dict.fromkeys(("completed_at", "expires_at", "error", "timings"))
        record |= {
            "prompt": request.prompt,
            "size": f"{width}x{height}",
            "seconds": f"{seconds:g}",
            "user": fields.get("user"),
        }
        record |= {"seed": request.seed, "num_frames": frames, "fps": request.fps, "num_inference_steps": steps}
        task = Task(order, functools.partial(self._progress, id))
        task.outcome.add_done_callback(functools.partial(self._finish, id))
        with self._lock:
            self._check_room()
            self._disk.write(record)
            try:
                self._line.add([task])
            except ApiError:
                self._disk.remove(id)
                raise
            self._records[id], self._tasks[id] = record, task
        return record

    def get(self, id: str) -> Record:
        if (record := self._records.get(id)) is None:
            raise ApiError(404, "not_found", "there is no video with that id")
        return record

    def page(self, after: str | None = None, limit: int = 20, order: str = "desc") -> dict[str, Any]:
        if not 0 <= limit <= 100:
            raise invalid("limit", "must be from 0 to 100")
        if order not in ("asc", "desc"):
            raise invalid("order", "must be asc or desc")
        if after is not None and not ID.fullmatch(after):
            raise invalid("after", "must be the id of a video")
        records = self._records.copy()
        rest = sorted(id for id in records if after is None or (id > after if order == "asc" else id < after))
        ids = (rest if order == "asc" else rest[::-1])[:limit]
        ends = {"first_id": ids[0] if ids else None, "last_id": ids[-1] if ids else None}
        return {"object": "list", "data": [records[id] for id in ids], **ends, "has_more": len(rest) > limit}

    def content(self, id: str) -> Path:
        if (status := self.get(id)["status"]) != "completed":
            raise ApiError(404, "not_ready", f"that video has no content, as its status is {status}")
        if not (path := self._disk.video(id)).exists():
            raise ApiError(404, "not_found", "that video's file has been removed from the server")
        return path

    def delete(self, id: str) -> None:
        with self._lock:
            self.get(id)
            self._disk.remove(id)
            del self._records[id]
            if id in self._tasks:
                self._line.cancel(self._tasks[id])

    def _check_room(self) -> None:
        self._line.check_room(1)
        if len(self._records) >= self._limit:
            raise ApiError(429, "storage_full", f"the server keeps at most {self._limit} video jobs; delete some")

    def _progress(self, id: str, done: int, steps: int) -> None:
        with self._lock:
            if id in self._records:  # the last percent is for decoding
                self._records[id] = self._records[id] | {"status": "in_progress", "progress": 99 * done // steps}

    def _finish(self, id: str, outcome: "Future[Result]") -> None:
        with self._lock:
            del self._tasks[id]
            if id not in self._records:  # deleted, perhaps too late to cancel
                self._disk.remove(id)
            elif (error := outcome.exception()) is None:
                self._end(id, _COMPLETED | {"timings": outcome.result().timings})
            else:
                self._end(id, _COMPLETED if self._disk.video(id).exists() else _failed(error))

    def _end(self, id: str, changes: Record) -> None:
        record = self._records[id] | changes | {"completed_at": int(time.time())}
        try:
            self._disk.write(record)
        except OSError as error:
            log.error("seqpar: the record of %s could not be saved: %s", id, error)
        self._records[id] = record


_COMPLETED: Record = {"status": "completed", "progress": 100}


def _failed(error: BaseException) -> Record:
    code = "server_stopped" if isinstance(error, Stopped) else "generation_failed"
    return {"status": "failed", "error": {"code": code, "message": first_line(error)}}
