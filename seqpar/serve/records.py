"""Video jobs on disk: ID.json is the record that clients see, and ID.mp4 the video. Both are written atomically."""

import contextlib
import json
import logging
import re
import secrets
import threading
import time
from pathlib import Path
from typing import Any

log = logging.getLogger("seqpar")
VERSION = 1
ID = re.compile(r"video_[0-9a-f]{32}")
Record = dict[str, Any]


class IdGenerator:
    """Makes ids that sort by age, so that a listing can continue after an id whose job has been deleted."""

    def __init__(self, prefix: str) -> None:
        self._prefix, self._last, self._lock = prefix, 0, threading.Lock()

    def new(self) -> str:
        with self._lock:
            self._last = max(self._last + 1, time.time_ns())
            return f"{self._prefix}_{self._last:016x}{secrets.token_hex(8)}"


class RecordStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        for path in folder.glob(".video_*.part"):  # left by a server that was killed
            path.unlink()

    def video(self, id: str) -> Path:
        return self.folder / f"{id}.mp4"

    def read_all(self) -> dict[str, Record]:
        records = {}
        for path in sorted(path for path in self.folder.glob("video_*.json") if ID.fullmatch(path.stem)):
            try:
                record = json.loads(path.read_bytes())
                is_known = (record["version"], record["id"]) == (VERSION, path.stem) and "status" in record
            except (OSError, ValueError, KeyError, TypeError):
                is_known = False
            if is_known:
                records[path.stem] = record
            else:
                log.warning(
                    "seqpar: %s is damaged, or is not a record of version %d; it is left as it is", path, VERSION
                )
        return records

    def write(self, record: Record) -> None:
        partial = self.folder / f".{record['id']}.json.part"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            partial.write_text(json.dumps(record, indent=2) + "\n")
            partial.replace(self.folder / f"{record['id']}.json")
        except OSError:
            with contextlib.suppress(OSError):
                partial.unlink()
            raise

    def remove(self, id: str) -> None:
        """Delete the record, the video, and any latents that a failed decode has left."""
        for path in list(self.folder.glob(f"{id}.*")):
            path.unlink(missing_ok=True)
