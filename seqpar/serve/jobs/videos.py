"""Video jobs. Each is queued, in progress, and then completed or failed, and is kept until a client deletes it."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from seqpar_kernels.errors import UsageError

from ...generate.inputs import Upload
from ...generate.job import Job
from ...generate.results import Result
from ...generate.saving.outputs import FolderNotWritable, remove_latents
from ...generate.workers.queue import MAX_ATTEMPTS, QueueClosed, QueueEntry
from ..errors import ApiError, cannot_store, first_line, invalid, without_folders
from ..fields import VIDEO_UPLOADS
from ..request_parser import RequestParser
from .folder import JobFolder
from .queue import JobQueue
from .records import ID, STOPPED, VERSION, IdGenerator, Record, RecordStore, StoredRequest

log = logging.getLogger("seqpar")


class VideoJobs:
    """A job's record is replaced and never changed in place, so a record that a route is sending stays consistent."""

    def __init__(self, folder: JobFolder, parser: RequestParser, queue: JobQueue, limit: int) -> None:
        self._folder = folder
        self._parser = parser
        self._queue = queue
        self._limit = limit
        self._store = RecordStore(folder.path)
        self._ids = IdGenerator("video")
        self._lock = threading.RLock()
        self._records = {id: _without_paths(record) for id, record in self._store.read_all().items()}
        self._entries: dict[str, QueueEntry] = {}
        self._unsaved: set[str] = set()  # the jobs whose last record has not reached the disk
        folder.chores.append(self._save_records)
        with self._lock:
            entries = [self._recover(id) for id in list(self._records)]
            queue.add([entry for entry in entries if entry is not None], were_accepted=True)

    def create(self, fields: Mapping[str, Any], served_name: str) -> Record:
        self._check_room()  # before the work of decoding an upload, and again after it
        id = self._ids.new()
        fields = self._parser.with_defaults(fields)
        job, options = self._parser.video(fields, self._store.video(id))
        uploads: list[tuple[str, Upload]] = [
            (field, x) for field in VIDEO_UPLOADS.values() for x in fields.pop(field, ())
        ]
        names = [(field, upload.name) for field, upload in uploads]
        stored = StoredRequest(fields=fields, uploads=names, options=options, model_key=job.model_key)
        request = job.request
        height, width, frames, steps = job.size
        record = {"version": VERSION, "id": id, "object": "video", "model": fields.get("model", served_name)}
        record |= {"status": "queued", "progress": 0, "created_at": int(time.time())}
        record |= dict.fromkeys(("completed_at", "expires_at", "error", "timings"))
        record |= {"prompt": request.prompt, "user": fields.get("user"), "seed": request.seed, "fps": request.fps}
        record |= _size_keys((frames, height, width), request.fps) | {"num_inference_steps": steps}
        record["settings"] = {name: value for name, value in fields.items() if name not in ("model", "user")}
        record["inputs"] = {field: [x.name for other, x in uploads if other == field] for field, _ in uploads}
        try:
            self._store.write_request(id, stored, [upload for _, upload in uploads])
            with self._lock:
                self._check_room()
                self._store.write(record)
                self._queue.add([entry := self._entry(id, stored)])
                self._records[id] = record
                self._entries[id] = entry
        except (ApiError, OSError) as error:
            self._store.remove(id)
            raise error if isinstance(error, ApiError) else cannot_store(error.strerror) from None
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
        return self._store.video(id)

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
        if self._folder.problem is not None and not self._folder.check():
            raise cannot_store(self._folder.problem)

    def _recover(self, id: str) -> QueueEntry | None:
        """Deal with a job that an earlier server has left. Returns its entry if it is still to run."""
        if self._records[id]["status"] not in ("queued", "in_progress"):
            self._store.remove_request(id)
        elif self._store.video(id).exists():  # that server was killed just after saving it
            for path in self._store.latents(id):
                remove_latents(path)
            self._record_end(id, _COMPLETED)
        elif (stored := self._store.read_request(id)) is None:
            self._record_end(id, _failed(QueueClosed()))
        elif stored.attempts >= MAX_ATTEMPTS:
            self._record_end(
                id, _failed(RuntimeError("it was cut short twice, the second time when the server was killed"))
            )
        elif (obstacle := self._obstacle(id, stored)) is not None:
            warning = f"this server cannot make it, and keeps it for one that can: {obstacle}"
            log.warning("seqpar: %s: %s", id, warning)
            self._records[id] = self._records[id] | {"warning": warning}
        else:
            self._entries[id] = self._entry(id, stored)
        return self._entries.get(id)

    def _obstacle(self, id: str, stored: StoredRequest) -> str | None:
        """Why this server's model cannot make a job that an earlier server has accepted, if it cannot."""
        try:
            self._job(id, stored)
        except (UsageError, ApiError) as error:
            return None if isinstance(error, FolderNotWritable) else first_line(error)
        except OSError:  # an upload has gone, which its attempt will report
            pass
        return None

    def _job(self, id: str, stored: StoredRequest) -> Job:
        fields, target = self._store.read_fields(id, stored), self._store.video(id)
        if stored.options is not None and stored.model_key is not None:
            return self._parser.accepted_video(stored.options, stored.model_key, fields, target)
        # An earlier release stored only the fields. The record has the size that they were accepted with.
        record = self._records[id]
        size = {name: record[name] for name in ("size", "num_frames") if name in record}
        return self._parser.video(fields | size, target, is_limited=False).job

    def _entry(self, id: str, stored: StoredRequest) -> QueueEntry:
        def make_job() -> Job:
            job = self._job(id, stored)
            earlier = self._store.latents(id)
            return job.finishing_from(earlier[0]) if earlier else job

        def save_attempts(attempts: int) -> None:
            with self._lock, contextlib.suppress(OSError):  # then it may get one more try than it should
                if id in self._records:
                    self._store.write_request(id, stored.model_copy(update={"attempts": attempts}))

        entry = QueueEntry(id, make_job, functools.partial(self._progress, id), save_attempts, stored.attempts)
        entry.outcome.add_done_callback(functools.partial(self._finish, id))
        return entry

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
                result = outcome.result()
                made = _size_keys(result.shape, self._records[id].get("fps")) | {"timings": result.timings}
                self._record_end(id, _COMPLETED | made | ({"warning": result.mismatch} if result.mismatch else {}))
            elif not isinstance(error, QueueClosed):  # if it is, the record on disk says queued, and stays so
                self._record_end(id, _COMPLETED if self._store.video(id).exists() else _failed(error))

    def _record_end(self, id: str, changes: Record) -> None:
        self._records[id] = self._records[id] | changes | {"completed_at": int(time.time())}
        self._unsaved.add(id)
        self._save_records()
        if id in self._unsaved:
            log.error("seqpar: the record of %s could not be saved; it will be once the folder has room", id)

    def _save_records(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            for id in list(self._unsaved):
                if id in self._records:
                    self._store.write(self._records[id])
                    self._store.remove_request(id)
                self._unsaved.remove(id)


_COMPLETED: Record = {"status": "completed", "progress": 100}


def _size_keys(shape: tuple[int, int, int], fps: float | None) -> Record:
    frames, height, width = shape
    return {"size": f"{width}x{height}", "seconds": f"{frames / (fps or 1):g}", "num_frames": frames}


def _failed(error: BaseException) -> Record:
    if isinstance(error, QueueClosed):
        return {"status": "failed", "error": {"code": "server_stopped", "message": STOPPED}}
    return {"status": "failed", "error": {"code": "generation_failed", "message": first_line(error)}}


def _without_paths(record: Record) -> Record:
    """Earlier releases put the model's path in a record, and paths in its error. The file itself is left as it is."""
    if isinstance(model := record.get("model"), str):
        record = record | {"model": without_folders(model.rstrip("/")) if model.startswith("/") else model}
    if isinstance(error := record.get("error"), dict) and isinstance(error.get("message"), str):
        record = record | {"error": error | {"message": without_folders(error["message"])}}
    return record
