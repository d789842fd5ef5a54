"""Where files come from: a folder here, or a hub repository at one commit. Headers are read without the weights."""

import contextlib
import glob
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from seqpar_kernels.errors import UsageError

from .log import muted

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Entry(NamedTuple):
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]


class Header(NamedTuple):
    tensors: dict[str, Entry]
    metadata: dict[str, str]


@dataclass(frozen=True)
class Source:
    flag: str  # the one that named it
    folder: Path  # of a repository, its snapshot in the hub's cache, which is named after the commit
    hub_id: str | None = None

    @staticmethod
    def on_hub(flag: str, hub_id: str, revision: str | None, small_files: list[str]) -> "Source":
        """Resolves `revision`, once: a branch can move before the weights are fetched."""
        if not HUB_ID.fullmatch(hub_id):
            raise UsageError(f"{flag} {hub_id!r} is neither on this machine nor a hub id")
        import huggingface_hub

        with _asking_the_hub(flag, hub_id), muted():  # it warns if no file is asked for
            folder = huggingface_hub.snapshot_download(hub_id, revision=revision, allow_patterns=small_files)
        return Source(flag, Path(folder), hub_id)

    @property
    def commit(self) -> str | None:
        return None if self.hub_id is None else self.folder.name

    def names(self) -> list[str]:
        """Of all its files. Where the hub cannot be reached, of those that were fetched before."""
        if self.hub_id is not None:
            import huggingface_hub

            with contextlib.suppress(UsageError), _asking_the_hub(self.flag, self.hub_id):
                return sorted(huggingface_hub.list_repo_files(self.hub_id, revision=self.commit))
        return sorted(path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file())

    def read_json(self, name: str) -> dict[str, Any]:
        """Of a file that has been fetched."""
        try:
            content = json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise UsageError(f"{self.flag}: {self.folder / name} cannot be read: {reason}") from None
        if not isinstance(content, dict):
            raise UsageError(f"{self.flag}: {self.folder / name} holds no JSON object")
        return content

    def fetch(self, names: Iterable[str], patterns: Iterable[str] = ()) -> None:
        if self.hub_id is not None:
            import huggingface_hub

            wanted = [*map(glob.escape, names), *patterns]
            with _asking_the_hub(self.flag, self.hub_id):
                huggingface_hub.snapshot_download(self.hub_id, revision=self.commit, allow_patterns=wanted)

    def header(self, name: str) -> Header:
        """Of a safetensors file, whether or not it has been fetched."""
        import safetensors

        path = self.folder / name
        if self.hub_id is not None and not path.exists():
            import huggingface_hub

            with _asking_the_hub(self.flag, f"{self.hub_id}/{name}"):
                found = huggingface_hub.parse_safetensors_file_metadata(self.hub_id, name, revision=self.commit)
            return Header({key: Entry(x.dtype, tuple(x.shape)) for key, x in found.tensors.items()}, found.metadata)
        if not path.is_file():
            raise UsageError(f"{self.flag}: there is no {path}; only safetensors weights are loaded")
        try:
            with safetensors.safe_open(path, "pt") as file:
                parts = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (not a dict)
                tensors = {key: Entry(x.get_dtype(), tuple(x.get_shape())) for key, x in parts.items()}
                return Header(tensors, file.metadata() or {})
        except (OSError, safetensors.SafetensorError) as error:
            raise UsageError(f"{self.flag}: {path} is damaged, or is not a safetensors file: {error}") from None


@contextlib.contextmanager
def _asking_the_hub(flag: str, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub client raises many kinds
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise UsageError(f"{flag} {what!r} is not on this machine, and the hub did not give it ({reason})") from None
