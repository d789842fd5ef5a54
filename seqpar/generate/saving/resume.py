"""The file by which `--resume` knows a batch's drawn seeds and its finished results.

It is JSON Lines, and lines are only ever added, so a run that is killed loses at most the line that it was writing.
Each has the `key` of one request and some fields. A later line's fields replace an earlier one's.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from .outputs import cache_folder

VERSION = 1


class ResumeEntry(NamedTuple):
    """The place of one request in that file."""

    path: Path
    key: str

    def add(self, **fields: Any) -> None:
        add_lines(self.path, {self.key: fields})


def paths_for(output_folder: Path) -> tuple[Path, Path]:
    """The file of a run that had no `--resume`, which leaves only results in the folder, and that of one that had."""
    name = hashlib.sha256(bytes(output_folder)).hexdigest()[:16]
    return cache_folder() / "batches" / f"{name}.jsonl", output_folder / ".seqpar-resume.jsonl"


def add_lines(path: Path, entries: dict[str, dict[str, Any]]) -> None:
    """Failing to write loses no result. It only means that a later `--resume` makes some again."""
    # Each line starts with its line break, which also ends any line that was cut short.
    lines = ("\n" + json.dumps({"version": VERSION, "key": key, **fields}) for key, fields in entries.items())
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            file.write("".join(lines))


def read(paths: Iterable[Path]) -> dict[str, dict[str, Any]]:
    """The fields of each request, by its key."""
    entries: dict[str, dict[str, Any]] = {}
    for line in (line for path in paths if path.is_file() for line in path.read_bytes().splitlines()):
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):  # it was cut short
            if (fields := json.loads(line)).pop("version") == VERSION:
                entries.setdefault(fields.pop("key"), {}).update(fields)
    return entries


def digest_of(result: Path) -> str:
    """Of a file, or of a folder of frames."""
    digest = hashlib.sha256()
    for path in sorted(result.iterdir()) if result.is_dir() else [result]:
        with path.open("rb") as file:
            while chunk := file.read(2**20):
                digest.update(chunk)
    return digest.hexdigest()
