"""A stand-in for the hub's client, over local folders, that records what is fetched."""

import fnmatch
import shutil
import types

from seqpar.generate.sources import Source


class Hub:
    def __init__(self, cache, monkeypatch):
        self.repositories, self.branches = {}, {"main": "c0ffee"}
        self.fetched, self.revisions, self._cache = [], [], cache
        monkeypatch.setattr("huggingface_hub.snapshot_download", self._snapshot)
        monkeypatch.setattr("huggingface_hub.parse_safetensors_file_metadata", self._header)
        monkeypatch.setattr("huggingface_hub.list_repo_files", self._names)

    @property
    def weights(self):
        return [name for name in self.fetched if not name.endswith(".json")]

    def _names(self, hub_id, revision=None):
        folder = self.repositories[hub_id]
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]

    def _snapshot(self, hub_id, revision, allow_patterns):
        self.revisions.append(commit := self.branches.get(revision or "main", revision))
        snapshot = self._cache / hub_id / commit
        for name in self._names(hub_id):
            if any(fnmatch.fnmatch(name, pattern) for pattern in allow_patterns) and not (snapshot / name).exists():
                (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(self.repositories[hub_id] / name, snapshot / name)
                self.fetched.append(name)
        self.branches["main"] += "0"  # it moves between any two calls
        return str(snapshot)

    def _header(self, hub_id, name, revision):
        return types.SimpleNamespace(**Source("", self.repositories[hub_id]).header(name)._asdict())
