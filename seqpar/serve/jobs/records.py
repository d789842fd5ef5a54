"""Video jobs on disk. Every file is written atomically.

ID.json is the record that clients see, and ID.mp4 the video. Until a job has ended, ID.request holds what is needed to
run it after a restart: request.json, and the uploads.
"""

import contextlib
import json
import logging
import re
import secrets
import shutil
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import pydantic

from ...generate.inputs import Upload
from ...generate.saving import disk

log = logging.getLogger("seqpar")
VERSION = 1
ID = re.compile(r"video_[0-9a-f]{32}")
STOPPED = "the server stopped before this job was done"
Record = dict[str, Any]


class IdGenerator:
    """Makes ids that sort by age, so that a listing can continue after an id whose job has been deleted."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._last = 0
        self._lock = threading.Lock()

    def new(self) -> str:
        with self._lock:
            self._last = max(self._last + 1, time.time_ns())
            return f"{self._prefix}_{self._last:016x}{secrets.token_hex(8)}"


class _RecordShape(pydantic.BaseModel):
    """What the server itself reads of a record. Its other keys are passed on as they are."""

    version: Literal[1]
    id: str
    status: Literal["queued", "in_progress", "completed", "failed"]
    created_at: int


class StoredRequest(pydantic.BaseModel):
    version: Literal[1] = 1
    fields: dict[str, Any]  # all but the uploads
    uploads: list[tuple[str, str]]  # each one's field and name. Its file is named by its position in this list
    attempts: int = 0  # how often it has been started, not counting runs that SIGTERM ended
    # Earlier releases stored neither of these.
    options: dict[str, Any] | None = None  # the request's options, with the server's defaults and LoRAs
    model_key: str | None = None  # of the model that it was accepted for


class RecordStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        for path in folder.glob(".video_*.part"):  # left by a server that was killed
            path.unlink(missing_ok=True)

    def video(self, id: str) -> Path:
        return self.folder / f"{id}.mp4"

    def read_all(self) -> dict[str, Record]:
        records = {}
        for path in sorted(path for path in self.folder.glob("video_*.json") if ID.fullmatch(path.stem)):
            try:
                record = json.loads(path.read_bytes())
                json.dumps(record, allow_nan=False, ensure_ascii=False).encode()  # as it will be for each answer
                if _RecordShape.model_validate(record).id != path.stem:
                    raise ValueError("it has another id")
                records[path.stem] = record
            except (OSError, ValueError, RecursionError):
                log.warning(
                    "seqpar: %s is damaged, or is not a record of version %d; it is left as it is", path, VERSION
                )
        for path in self.folder.glob("video_*.request"):
            if ID.fullmatch(path.stem) and not path.with_suffix(".json").exists():  # the job was never accepted
                self.remove(path.stem)
        return records

    def write(self, record: Record) -> None:
        self._write(record["id"], f"{record['id']}.json", (json.dumps(record, indent=2) + "\n").encode())

    def write_request(self, id: str, request: StoredRequest, uploads: Sequence[Upload] = ()) -> None:
        for index, upload in enumerate(uploads):
            self._write(id, f"{id}.request/{index}", upload.data)
        self._write(id, f"{id}.request/request.json", json.dumps(request.model_dump()).encode())

    def read_request(self, id: str) -> StoredRequest | None:
        """None if there is none, as for a job of an earlier release."""
        with contextlib.suppress(OSError, ValueError):
            return StoredRequest.model_validate(json.loads((self.folder / f"{id}.request/request.json").read_bytes()))
        return None

    def read_fields(self, id: str, request: StoredRequest) -> dict[str, Any]:
        """The fields with their uploads."""
        fields = dict(request.fields)
        for index, (field, name) in enumerate(request.uploads):
            fields[field] = (*fields.get(field, ()), Upload(name, (self.folder / f"{id}.request/{index}").read_bytes()))
        return fields

    def remove_request(self, id: str) -> None:
        shutil.rmtree(self.folder / f"{id}.request", ignore_errors=True)

    def latents(self, id: str) -> list[Path]:
        """Those that the job's earlier attempts have left."""
        return sorted(self.folder.glob(f"{id}.*.latents.safetensors"))

    def remove(self, id: str) -> None:
        """Delete the job's files: the record first, and then the video and anything else that it has."""
        for path in [self.folder / f"{id}.json", *self.folder.glob(f"{id}.*"), *self.folder.glob(f".{id}.*")]:
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)

    def _write(self, id: str, name: str, data: bytes) -> None:
        disk.write_atomically(self.folder / name, data, self.folder / f".{id}.{secrets.token_hex(4)}.part")
