"""One set of weights as the user names it: a safetensors file or its shards, here or on the hub."""

import collections
import filecmp
import posixpath
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from seqpar_kernels.errors import UsageError

from ..options.spelling import OptionError, spell
from .mapping import DTYPES, map_tensors
from .sources import Header, Source

INDEX = ".safetensors.index.json"


@dataclass(frozen=True)
class WeightFiles:
    source: Source
    names: tuple[str, ...]

    @staticmethod
    def locate(option: str, given: str, name: str | None = None) -> "WeightFiles":
        """`given` is a file, a folder, or a hub id with an optional path after it. `name` is a path inside `given`."""
        if not given:
            raise OptionError(option, "is empty")
        refuse_gguf(option, name or given)
        path, (owner, _, rest) = Path(given).expanduser(), given.partition("/")
        repository, _, inside = rest.partition("/")
        if path.is_dir():
            source, inside = Source(option, path.absolute()), ""
        elif path.exists() or (given.endswith(".safetensors") and (not inside or Path(owner).expanduser().is_dir())):
            if name not in (None, path.name):
                raise OptionError(option, f"{given!r} is a file already, so {name!r} cannot be looked for in it")
            return WeightFiles(Source(option, path.absolute().parent), (path.name,))
        else:
            source = Source.on_hub(option, f"{owner}/{repository}" if owner and rest else given, None, [])
        inside = posixpath.join(inside, name or "").strip("/")
        return (
            WeightFiles(source, (inside,))
            if inside.endswith(".safetensors")
            else _only_weights_in(source, inside, given)
        )

    @staticmethod
    def from_index(source: Source, index: str) -> "WeightFiles":
        shards = sorted(set(source.read_json(index).get("weight_map", {}).values()))
        if not shards:
            raise source.error(f"{source.folder / index} lists no weights")
        return WeightFiles(source, tuple(posixpath.join(posixpath.dirname(index), name) for name in shards))

    def __str__(self) -> str:
        name = self.names[0] if len(self.names) == 1 else posixpath.dirname(self.names[0])
        return posixpath.join(self.source.hub_id or str(self.source.folder), name)

    def error(self, reason: str) -> OptionError:
        return OptionError(self.source.option, f"{self}: {reason}")

    def version(self) -> str:
        """A text that changes when the files do: a repository's commit, or the sizes and times of local files."""
        paths = [self.source.folder / name for name in self.names]
        stats = (path.stat() for path in paths if path.exists())
        return self.source.commit or " ".join(f"{x.st_size}:{x.st_mtime_ns}" for x in stats)

    def fetch(self) -> None:
        self.source.fetch(self.names)

    def has_same_contents(self, other: "WeightFiles") -> bool:
        """Files in different places are downloaded and compared only if their headers are equal."""
        ours, theirs = ([(x.source.folder / name).resolve() for name in x.names] for x in (self, other))
        if ours == theirs:
            return True
        if len(ours) != len(theirs) or self.header() != other.header():
            return False
        self.fetch()
        other.fetch()
        return all(filecmp.cmp(a, b, shallow=False) for a, b in zip(ours, theirs))

    def is_quantized(self) -> bool:
        """Whether it stores matrices in 8 bits."""
        return any(x.ndim == 2 and x.itemsize == 1 for x in self.meta_tensors().values())

    def header(self) -> Header:
        merged = Header({}, {})
        for name in self.names:
            header = self.source.header(name)
            if repeated := merged.tensors.keys() & header.tensors.keys():
                raise self.error(f"{min(repeated)} is in two of its files")
            merged.tensors.update(header.tensors)
            merged.metadata.update(header.metadata)
        return merged

    def meta_tensors(self) -> dict[str, Tensor]:
        """Its tensors on the meta device, from the headers. A dtype that is not read comes as int8."""
        return {
            key: torch.empty(shape, dtype=DTYPES.get(dtype, torch.int8), device="meta")
            for key, (dtype, shape) in self.header().tensors.items()
        }

    def map_tensors(self) -> dict[str, Tensor]:
        """Its tensors, memory-mapped: nothing is read until it is used, and all ranks share the pages.

        Each tensor has a mapping of its own, which ends once the tensor has been cast, moved or sharded.
        """
        self.header()  # refuses a file that is damaged
        return {key: x for name in self.names for key, x in map_tensors(self.source.folder / name).items()}


def check_disk_space(files: Sequence[WeightFiles]) -> None:
    """Refuse a download that the disk of the hub's cache has no room for. What the cache holds is not counted.

    The client never resumes an unfinished file, so one counts in full.
    """
    missing: dict[Source, set[str]] = collections.defaultdict(set)
    for each in files:
        if each.source.hub_id is not None:
            missing[each.source] |= {name for name in each.names if not (each.source.folder / name).exists()}
    sizes: dict[tuple[str | None, str], int] = {}
    for source in filter(missing.get, missing):
        sizes |= {(source.hub_id, name): size for name, size in source.sizes_to_download(missing[source]).items()}
    needed = sum(sizes.values())
    if not needed:
        return
    cache = next(iter(missing)).folder.parents[2]
    free = shutil.disk_usage(cache).free
    if needed > free:
        raise UsageError(
            f"the download needs {needed / 1e9:.1f} GB more in {cache}, and its disk has {free / 1e9:.1f} GB free; "
            "make room, or set HF_HUB_CACHE to a folder on a larger disk"
        )


def refuse_gguf(option: str, name: str) -> None:
    if name.lower().endswith(".gguf"):
        raise OptionError(
            option,
            f": GGUF is not read ({name}); pass a safetensors file in 16 bits or scaled fp8 as "
            f"{spell('transformer_weights_path')}, and add {spell('quantization', 'fp8')} to save memory",
        )


def _only_weights_in(source: Source, folder: str, given: str) -> WeightFiles:
    """The one set of weights in `folder` of the source, or else beneath it. None, or several, is an error."""
    below = [name for name in source.names() if not folder or name.startswith(f"{folder}/")]
    beside = [name for name in below if posixpath.dirname(name) == folder]
    if len(indexes := [name for name in beside if name.endswith(INDEX)]) == 1:
        source.fetch(indexes)
        return WeightFiles.from_index(source, indexes[0])
    nearest, every = ([name for name in names if name.endswith(".safetensors")] for names in (beside, below))
    if len(found := nearest or every) == 1:
        return WeightFiles(source, (found[0],))
    if not found:
        for name in below:
            refuse_gguf(source.option, name)
        raise OptionError(source.option, f"{given!r} holds no safetensors file{f' in {folder}' if folder else ''}")
    listing = ", ".join(every[:8]) + (", ..." if len(every) > 8 else "")
    raise OptionError(source.option, f"{given!r} holds {len(every)} safetensors files; add one to the path: {listing}")
