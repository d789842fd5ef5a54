"""Video jobs. Each is queued, in progress, and then completed or failed, and is kept until a client deletes it."""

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
from .job_queue import JobQueue, QueueEntry, ServerStopped
from .records import ID, VERSION, IdGenerator, Record, RecordStore
from .request_parser import RequestParser

log = logging.getLogger("seqpar")


class VideoJobs:
    """A job's record is replaced and never changed in place, so a record that a route is sending stays consistent."""

    def __init__(self, folder: Path, parser: RequestParser, queue: JobQueue, limit: int) -> None:
        self._store, self._parser, self._queue, self._limit = RecordStore(folder), parser, queue, limit
        self._ids, self._lock = IdGenerator("video"), threading.RLock()
        self._records = self._store.read_all()
        self._entries: dict[str, QueueEntry] = {}
        for id, record in list(self._records.items()):
            if record["status"] in ("queued", "in_progress"):  # the server was killed, perhaps after saving it
                self._record_end(id, _COMPLETED if self._store.video(id).exists() else _failed(ServerStopped()))

    def create(self, fields: Mapping[str, Any], served_name: str) -> Record:
        self._check_room()  # before the work of decoding an upload, and again after it
        id = self._ids.new()
        draft = self._parser.video(fields, self._store.video(id))
        request, (height, width, frames, steps) = draft.job_awaiting_image.request, draft.job_awaiting_image.size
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
        entry = QueueEntry(draft, functools.partial(self._progress, id))
        entry.outcome.add_done_callback(functools.partial(self._finish, id))
        with self._lock:
            self._check_room()
            self._store.write(record)
            try:
                self._queue.add([entry])
            except ApiError:
                self._store.remove(id)
                raise
            self._records[id], self._entries[id] = record, entry
        return record

    def get(self, id: str) -> Record:
        if (record := self._records.get(id)) is None:
            raise ApiError(404, "not_found", "there is no video with that id")
        return record

    def page(self, after: str | None = None, limit: int = 20, order: str = "desc") -> dict[str, Any]:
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
        if not (path := self._store.video(id)).exists():
            raise ApiError(404, "not_found", "that video's file has been removed from the server")
        return path

    def delete(self, id: str) -> None:
        with self._lock:
            self.get(id)
            self._store.remove(id)
            del self._records[id]
            if id in self._entries:
                self._queue.cancel(self._entries[id])

    def _check_room(self) -> None:
        self._queue.check_room(1)
        if len(self._records) >= self._limit:
            raise ApiError(429, "storage_full", f"the server keeps at most {self._limit} video jobs; delete some")

    def _progress(self, id: str, done: int, steps: int) -> None:
        with self._lock:
            if id in self._records:  # the last percent is for decoding
                self._records[id] = self._records[id] | {"status": "in_progress", "progress": 99 * done // steps}

    def _finish(self, id: str, outcome: "Future[Result]") -> None:
        with self._lock:
            del self._entries[id]
            if id not in self._records:  # deleted, perhaps too late to cancel
                self._store.remove(id)
            elif (error := outcome.exception()) is None:
                self._record_end(id, _COMPLETED | {"timings": outcome.result().timings})
            else:
                self._record_end(id, _COMPLETED if self._store.video(id).exists() else _failed(error))

    def _record_end(self, id: str, changes: Record) -> None:
        record = self._records[id] | changes | {"completed_at": int(time.time())}
        try:
            self._store.write(record)
        except OSError as error:
            log.error("seqpar: the record of %s could not be saved: %s", id, error)
        self._records[id] = record


_COMPLETED: Record = {"status": "completed", "progress": 100}


def _failed(error: BaseException) -> Record:
    code = "server_stopped" if isinstance(error, ServerStopped) else "generation_failed"
    return {"status": "failed", "error": {"code": code, "message": first_line(error)}}
