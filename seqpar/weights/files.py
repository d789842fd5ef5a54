"""One set of weights as the user names it: a safetensors file or its shards, here or on the hub."""

import collections
import contextlib
import posixpath
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from seqpar_kernels.errors import UsageError

from .mapping import DTYPES, map_tensors
from .sources import Header, Source

INDEX = ".safetensors.index.json"


@dataclass(frozen=True)
class Files:
    source: Source
    names: tuple[str, ...]

    @staticmethod
    def locate(flag: str, given: str, name: str | None = None) -> "Files":
        """`given` is a file, a folder or a hub id, which a path inside it may follow. `name` is such a path too."""
        if not given:
            raise UsageError(f"{flag} is empty")
        refuse_gguf(flag, name or given)
        path, (owner, _, rest) = Path(given).expanduser(), given.partition("/")
        repository, _, inside = rest.partition("/")
        if path.is_dir():
            source, inside = Source(flag, path.absolute()), ""
        elif path.exists() or (given.endswith(".safetensors") and (not inside or Path(owner).expanduser().is_dir())):
            if name not in (None, path.name):
                raise UsageError(f"{flag} {given!r} is a file already, so {name!r} cannot be looked for in it")
            return Files(Source(flag, path.absolute().parent), (path.name,))
        else:
            source = Source.on_hub(flag, f"{owner}/{repository}" if owner and rest else given, None, [])
        inside = posixpath.join(inside, name or "").strip("/")
        return Files(source, (inside,)) if inside.endswith(".safetensors") else _the_one_in(source, inside, given)

    @staticmethod
    def indexed(source: Source, index: str) -> "Files":
        shards = sorted(set(source.read_json(index).get("weight_map", {}).values()))
        if not shards:
            raise UsageError(f"{source.flag}: {source.folder / index} lists no weights")
        return Files(source, tuple(posixpath.join(posixpath.dirname(index), name) for name in shards))

    def __str__(self) -> str:
        name = self.names[0] if len(self.names) == 1 else posixpath.dirname(self.names[0])
        return posixpath.join(self.source.hub_id or str(self.source.folder), name)

    def refusal(self, reason: str) -> UsageError:
        return UsageError(f"{self.source.flag} {self}: {reason}")

    def fetch(self) -> None:
        self.source.fetch(self.names)

    def header(self) -> Header:
        merged = Header({}, {})
        for name in self.names:
            header = self.source.header(name)
            if repeated := merged.tensors.keys() & header.tensors.keys():
                raise self.refusal(f"{min(repeated)} is in two of its files")
            merged.tensors.update(header.tensors)
            merged.metadata.update(header.metadata)
        return merged

    def outlines(self) -> dict[str, Tensor]:
        """Its tensors without their data, from the headers. A dtype that is not read comes as int8."""
        return {
            key: torch.empty(shape, dtype=DTYPES.get(dtype, torch.int8), device="meta")
            for key, (dtype, shape) in self.header().tensors.items()
        }

    def mapped(self) -> dict[str, Tensor]:
        """Nothing is read until it is used, and all ranks share the pages.

        Each tensor has a mapping of its own, which ends once the tensor has been cast, moved or sharded.
        """
        self.header()  # refuses a file that is damaged
        return {key: x for name in self.names for key, x in map_tensors(self.source.folder / name).items()}


def check_disk_space(files: Sequence[Files]) -> None:
    """Refuse a download that the disk of the hub's cache has no room for. What the cache holds is not counted."""
    missing: dict[Source, set[str]] = collections.defaultdict(set)
    for each in files:
        if each.source.hub_id is not None:
            missing[each.source] |= {name for name in each.names if not (each.source.folder / name).exists()}
    blobs = {blob: size for source, names in missing.items() if names for blob, size in source.blobs(names).items()}
    if not blobs:
        return
    cache = next(iter(blobs)).parents[2]
    # Another rank may be downloading already. What it writes between these two lines must not count against us.
    free = shutil.disk_usage(cache).free
    needed = sum(max(0, size - _downloaded_bytes(blob)) for blob, size in blobs.items())
    if needed > free:
        raise UsageError(
            f"the download needs {needed / 1e9:.1f} GB more in {cache}, and its disk has {free / 1e9:.1f} GB free; "
            "make room, or set HF_HUB_CACHE to a folder on a larger disk"
        )


def _downloaded_bytes(blob: Path) -> int:
    """An unfinished download lies beside its blob, under a longer name."""
    sizes = [0]
    for path in blob.parent.glob(f"{blob.name}*"):
        with contextlib.suppress(FileNotFoundError):  # it has just been finished, and renamed
            sizes.append(path.stat().st_size)
    return blob.stat().st_size if blob.exists() else max(sizes)


def refuse_gguf(flag: str, name: str) -> None:
    if name.lower().endswith(".gguf"):
        raise UsageError(
            f"{flag}: GGUF is not read ({name}); pass a safetensors file in 16 bits or scaled fp8 as "
            "--transformer-weights-path, and add --quantization fp8 to save memory"
        )


def _the_one_in(source: Source, folder: str, given: str) -> Files:
    below = [name for name in source.names() if not folder or name.startswith(f"{folder}/")]
    beside = [name for name in below if posixpath.dirname(name) == folder]
    if len(indexes := [name for name in beside if name.endswith(INDEX)]) == 1:
        source.fetch(indexes)
        return Files.indexed(source, indexes[0])
    nearest, every = ([name for name in names if name.endswith(".safetensors")] for names in (beside, below))
    if len(found := nearest or every) == 1:
        return Files(source, (found[0],))
    if not found:
        for name in below:
            refuse_gguf(source.flag, name)
        raise UsageError(f"{source.flag} {given!r} holds no safetensors file{f' in {folder}' * bool(folder)}")
    listing = ", ".join(every[:8]) + ", ..." * (len(every) > 8)
    raise UsageError(f"{source.flag} {given!r} holds {len(every)} safetensors files; add one to the path: {listing}")
