"""The results that one folder holds, and the records that say what each was made for."""

import collections
import contextlib
from pathlib import Path

from ..saving import disk, latents, records
from ..saving.records import Record


class Takes:
    def __init__(self, folder: Path) -> None:
        self._by_size: dict[int, list[Path]] = collections.defaultdict(list)
        self._digests: dict[Path, str] = {}
        self._by_key: dict[str, list[Record]] = collections.defaultdict(list)
        self._by_digest: dict[str, list[Record]] = collections.defaultdict(list)
        self.files: list[Path] = []
        for path in sorted(folder.iterdir()):
            if not path.name.endswith((".part", records.SUFFIX)):
                with contextlib.suppress(OSError):  # a broken link, or a folder that may not be read
                    self._by_size[disk.size_of(path)].append(path)
                    self.files.append(path)
        for record in records.read_all(folder).values():
            if not record.name.endswith(latents.ENDING):
                self.add(record)

    def add(self, record: Record) -> None:
        self._by_key[record.origin.key].append(record)
        self._by_digest[record.digest].append(record)

    def digest_of(self, path: Path) -> str:
        if path not in self._digests:
            self._digests[path] = disk.digest_of(path)
        return self._digests[path]

    def records_for(self, key: str) -> list[Record]:
        """Those of the request with that key, whether or not their results are still there."""
        return self._by_key[key]

    def results_for(self, key: str) -> dict[Path, Record]:
        """The files that were made for the request with that key, and that are unchanged."""
        same_size = ((path, record) for record in self._by_key[key] for path in self._by_size[record.size])
        return {path: record for path, record in same_size if self.digest_of(path) == record.digest}

    def record_of(self, path: Path) -> Record | None:
        """The record that was written for a file under its present name, if the file is unchanged."""
        return next((record for record in self._by_digest[self.digest_of(path)] if record.name == path.name), None)
