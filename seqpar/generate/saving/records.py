"""The hidden record that each result has in its folder. `--config` and `--resume` go by it.

A record knows its result by the result's digest. It holds no path, no file's time and no line's number, so both may be
moved to another folder or machine. It is written before the result gets its name, so no result is ever without one.
"""

import contextlib
import dataclasses
import glob
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import disk

VERSION = 1
SUFFIX = ".seqpar.json"


@dataclass(frozen=True)
class Origin:
    """The request that a result was made for, and the run that made it."""

    stored: dict[str, Any]  # the settings that `--config` reads
    key: str  # a digest of all that decides the result, but a drawn seed
    drawn_seed: int | None = None  # of the request's first output, if the request gave no seed
    shot_list: str | None = None  # the name of the file of requests, if there was one
    was_resuming: bool = False


@dataclass(frozen=True)
class Record:
    name: str  # that the result was meant to get
    size: int
    digest: str
    origin: Origin
    supersedes: list[str] = field(default_factory=list)  # the keys of the earlier takes of that name

    def write(self, path: Path) -> None:
        fields = {"version": VERSION, **dataclasses.asdict(self)}
        disk.write_atomically(path, (json.dumps(fields, indent=2) + "\n").encode())


def read_all(folder: Path, stem: str = "") -> dict[Path, Record]:
    """The folder's records, or those of results whose names start with `stem`. A damaged one is left out."""
    records = {}
    for path in sorted(folder.glob(f".{glob.escape(stem)}*{SUFFIX}")):
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
            fields = json.loads(path.read_bytes())
            if fields.pop("version") == VERSION:
                record = Record(**fields | {"origin": Origin(**fields["origin"])})
                if all(isinstance(text, str) for text in (record.name, record.digest, record.origin.key)):
                    records[path] = record
    return records


def find(result: Path) -> Record | None:
    """The record of a result, which may have been renamed since."""
    size = disk.size_of(result)
    same_size = [record for record in read_all(result.resolve().parent).values() if record.size == size]
    digest = disk.digest_of(result) if same_size else None
    matching = [record for record in same_size if record.digest == digest]
    return min(matching, key=lambda record: record.name != result.name, default=None)
