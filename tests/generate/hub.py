"""A stand-in for the hub's client, over local folders, that records what is asked and fetched, and can fail."""

import collections
import fnmatch
import hashlib
import shutil
import types

from seqpar.weights.sources import Source


class Hub:
    def __init__(self, cache, monkeypatch):
        self.repositories, self.branches = {}, {"main": "c0ffee"}
        self.fetched, self.revisions, self.cache = [], [], cache
        self.requests = collections.Counter()  # by the name of the client's function
        self.failures = collections.defaultdict(list)  # the errors that each function raises next
        for name, answer in {
            "snapshot_download": self._snapshot,
            "parse_safetensors_file_metadata": self._header,
            "list_repo_files": self._names,
        }.items():
            monkeypatch.setattr(f"huggingface_hub.{name}", self._serving(name, answer))

    @property
    def weights(self):
        return [name for name in self.fetched if not name.endswith(".json")]

    def blob(self, hub_id, name):
        """Where the cache keeps a file's content."""
        digest = hashlib.sha256((self.repositories[hub_id] / name).read_bytes()).hexdigest()
        return self._folder(hub_id) / "blobs" / digest

    def _folder(self, hub_id):
        return self.cache / f"models--{hub_id.replace('/', '--')}"

    def _serving(self, name, answer):
        def serve(*args, **kwargs):
            self.requests[name] += 1
            if self.failures[name]:
                raise self.failures[name].pop(0)
            return answer(*args, **kwargs)

        return serve

    def _names(self, hub_id, revision=None):
        folder = self.repositories[hub_id]
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]

    def _snapshot(self, hub_id, revision, allow_patterns, dry_run=False):
        if dry_run:
            names = [name for name in self._names(hub_id) if any(fnmatch.fnmatch(name, x) for x in allow_patterns)]
            return [self._file_info(hub_id, name) for name in names]
        self.revisions.append(commit := self.branches.get(revision or "main", revision))
        snapshot = self._folder(hub_id) / "snapshots" / commit
        for name in self._names(hub_id):
            if any(fnmatch.fnmatch(name, pattern) for pattern in allow_patterns) and not (snapshot / name).exists():
                blob = self.blob(hub_id, name)
                for path in (blob, snapshot / name):
                    path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(self.repositories[hub_id] / name, blob)
                (snapshot / name).symlink_to(blob)
                self.fetched.append(name)
        self.branches["main"] += "0"  # it moves between any two calls
        return str(snapshot)

    def _header(self, hub_id, name, revision):
        return types.SimpleNamespace(**Source("", self.repositories[hub_id]).header(name)._asdict())

    def _file_info(self, hub_id, name):
        size = (self.repositories[hub_id] / name).stat().st_size
        return types.SimpleNamespace(filename=name, file_size=size, will_download=not self.blob(hub_id, name).exists())
