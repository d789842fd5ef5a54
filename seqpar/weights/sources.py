"""Where files come from: a local folder, or a hub repository at one commit. A header is read without its weights."""

import contextlib
import functools
import glob
import json
import re
import tempfile
import urllib.parse
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from seqpar_kernels.errors import UsageError

from ..logs import suppress_warnings
from ..options.spelling import OptionError
from . import hub
from .formats import gguf_header

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_GGUF_HEADER_BYTES = 2**24  # its size is stated nowhere, and with a vocabulary it takes up to about 10 MB


class TensorInfo(NamedTuple):
    dtype: str  # as safetensors or GGUF spells it
    shape: tuple[int, ...]


class Header(NamedTuple):
    """What the start of a weights file says about its contents."""

    tensors: dict[str, TensorInfo]
    metadata: dict[str, str]


@dataclass(frozen=True)
class Source:
    option: str  # the option through which the user named it
    folder: Path  # for a repository, its snapshot in the hub's cache, which is named after the commit
    hub_id: str | None = None

    @staticmethod
    def on_hub(option: str, hub_id: str, revision: str | None, small_files: list[str]) -> "Source":
        """Download `small_files`, and pin `revision` to a commit: a branch can move before the weights are fetched."""
        if not HUB_ID.fullmatch(hub_id):
            raise OptionError(option, f"{hub_id!r} is neither on this machine nor a hub id")
        with suppress_warnings():  # it warns if no file is asked for
            return Source(option, _download(option, hub_id, revision, small_files), hub_id)

    @property
    def commit(self) -> str | None:
        return None if self.hub_id is None else self.folder.name

    def error(self, reason: str) -> OptionError:
        return OptionError(self.option, f": {reason}")

    def names(self) -> list[str]:
        """The paths of all its files. If the hub cannot be reached, they are those that were downloaded before."""
        if self.hub_id is not None:
            import huggingface_hub

            request = functools.partial(huggingface_hub.list_repo_files, self.hub_id, revision=self.commit)
            with contextlib.suppress(UsageError):
                return sorted(hub.with_retries(self.option, self.hub_id, request))
        return sorted(path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file())

    def read_json(self, name: str) -> dict[str, Any]:
        """The JSON object in a file that is already on this machine."""
        try:
            content = json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise self.error(f"{self.folder / name} cannot be read: {reason}") from None
        if not isinstance(content, dict):
            raise self.error(f"{self.folder / name} holds no JSON object")
        return content

    def fetch(self, names: Iterable[str], patterns: Iterable[str] = ()) -> None:
        if self.hub_id is not None:
            _download(self.option, self.hub_id, self.commit, [*map(glob.escape, names), *patterns])

    def header(self, name: str) -> Header:
        """The header of a weights file, whether or not the file has been downloaded."""
        import safetensors

        path = self.folder / name
        if self.hub_id is not None and not path.exists():
            return self._header_on_hub(self.hub_id, name)
        if not path.is_file():
            raise self.error(f"there is no {path}; only safetensors and GGUF weights are loaded")
        if name.endswith(gguf_header.SUFFIX):
            try:
                return _as_header(gguf_header.read(path))
            except (OSError, ValueError) as error:
                raise self.error(f"{path} is damaged, or is not a GGUF file: {error}") from None
        try:
            # For "pt" it would map the whole file as writable, which Linux refuses if the host has less memory.
            with safetensors.safe_open(path, "numpy") as file:
                parts = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (not a dict)
                tensors = {key: TensorInfo(x.get_dtype(), tuple(x.get_shape())) for key, x in parts.items()}
                return Header(tensors, file.metadata() or {})
        except (OSError, safetensors.SafetensorError) as error:
            raise self.error(f"{path} is damaged, or is not a safetensors file: {error}") from None

    def _header_on_hub(self, hub_id: str, name: str) -> Header:
        """The header is cached on disk, so that only the first rank or run on a machine asks the hub for it."""
        import huggingface_hub

        def read() -> Any:
            cached = self._cache / "seqpar_headers" / self.folder.name / f"{urllib.parse.quote(name, safe='')}.json"
            cached.parent.mkdir(parents=True, exist_ok=True)
            with huggingface_hub.utils.WeakFileLock(cached.with_suffix(".lock")):
                with contextlib.suppress(FileNotFoundError, ValueError):  # a run that was killed may leave half of it
                    return json.loads(cached.read_bytes())
                if name.endswith(gguf_header.SUFFIX):
                    header = _gguf_header_on_hub(huggingface_hub.hf_hub_url(hub_id, name, revision=self.commit))
                else:
                    found = huggingface_hub.parse_safetensors_file_metadata(hub_id, name, revision=self.commit)
                    tensors = {key: TensorInfo(x.dtype, tuple(x.shape)) for key, x in found.tensors.items()}
                    header = Header(tensors, found.metadata or {})
                cached.write_text(json.dumps(header))
                return header

        tensors, metadata = hub.with_retries(self.option, f"{hub_id}/{name}", read)
        return Header({key: TensorInfo(dtype, tuple(shape)) for key, (dtype, shape) in tensors.items()}, metadata)

    def sizes_to_download(self, names: Iterable[str]) -> dict[str, int]:
        """The bytes of those of these files whose contents the cache lacks, from any commit or any repository."""
        from huggingface_hub import snapshot_download

        assert self.hub_id is not None
        patterns = sorted(map(glob.escape, names))
        request = functools.partial(snapshot_download, self.hub_id, revision=self.commit, allow_patterns=patterns)
        files: Any = hub.with_retries(self.option, self.hub_id, lambda: request(dry_run=True))
        return {file.filename: file.file_size for file in files if file.will_download}

    @property
    def _cache(self) -> Path:
        """The repository's folder in the hub's cache, which holds `snapshots` and `blobs`."""
        return self.folder.parents[1]


def _as_header(found: gguf_header.GgufHeader) -> Header:
    return Header({key: TensorInfo(x.dtype, tuple(x.shape)) for key, x in found.entries.items()}, found.metadata)


def _gguf_header_on_hub(url: str) -> Header:
    """The `gguf` package reads only whole files, so it gets the file's start, followed by a hole of the right size."""
    from huggingface_hub import utils

    wanted = {"range": f"bytes=0-{_GGUF_HEADER_BYTES - 1}"}
    response = utils.get_session().get(url, headers=utils.build_hf_headers() | wanted, timeout=60)
    utils.hf_raise_for_status(response)
    size = response.headers.get("content-range", "").rpartition("/")[2] or len(response.content)
    with tempfile.NamedTemporaryFile() as file:
        file.write(response.content)
        file.truncate(int(size))
        found = gguf_header.read(Path(file.name))
    if found.size > len(response.content):
        raise ValueError("its header is too long to be read there; download the file, and pass its path")
    return _as_header(found)


def _download(option: str, hub_id: str, revision: str | None, patterns: list[str]) -> Path:
    """The snapshot's folder, once it holds the files that match."""
    from huggingface_hub import snapshot_download

    return Path(
        hub.with_retries(option, hub_id, lambda: snapshot_download(hub_id, revision=revision, allow_patterns=patterns))
    )
