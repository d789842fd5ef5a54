"""One set of weights as the user names it: a safetensors file, its shards or a GGUF file, here or on the hub."""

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

from ..options.spelling import OptionError
from .formats import gguf_header
from .formats.mapping import DTYPES, Entry, map_tensors, safetensors_entries
from .sources import Header, Source

INDEX = ".safetensors.index.json"
SUFFIXES = (".safetensors", gguf_header.SUFFIX)


@dataclass(frozen=True)
class WeightFiles:
    source: Source
    names: tuple[str, ...]

    @staticmethod
    def locate(option: str, given: str, name: str | None = None) -> "WeightFiles":
        """`given` is a file, a folder, or a hub id with an optional path after it. `name` is a path inside `given`."""
        if not given:
            raise OptionError(option, "is empty")
        path, (owner, _, rest) = Path(given).expanduser(), given.partition("/")
        repository, _, inside = rest.partition("/")
        if path.is_dir():
            source, inside = Source(option, path.absolute()), ""
        elif path.exists() or (given.endswith(SUFFIXES) and (not inside or Path(owner).expanduser().is_dir())):
            if name not in (None, path.name):
                raise OptionError(option, f"{given!r} is a file already, so {name!r} cannot be looked for in it")
            return WeightFiles(Source(option, path.absolute().parent), (path.name,))
        else:
            source = Source.on_hub(option, f"{owner}/{repository}" if owner and rest else given, None, [])
        inside = posixpath.join(inside, name or "").strip("/")
        return WeightFiles(source, (inside,)) if inside.endswith(SUFFIXES) else _only_weights_in(source, inside, given)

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

    @property
    def is_gguf(self) -> bool:
        return self.names[0].endswith(gguf_header.SUFFIX)

    def is_quantized(self) -> bool:
        """Whether it stores matrices in 8 bits or fewer."""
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
        stored = {key: _as_stored(*info) for key, info in self.header().tensors.items()}
        return {
            key: torch.empty(shape, dtype=DTYPES.get(dtype, torch.int8), device="meta")
            for key, (dtype, shape) in stored.items()
        }

    def map_tensors(self) -> dict[str, Tensor]:
        """Its tensors, memory-mapped: nothing is read until it is used, and all ranks share the pages.

        Each tensor has a mapping of its own, which ends once the tensor has been cast, moved or sharded.
        """
        self.header()  # refuses a file that is damaged
        tensors: dict[str, Tensor] = {}
        for path in (self.source.folder / name for name in self.names):
            entries = entries_of(path).items()
            tensors |= map_tensors(path, {key: Entry(*_as_stored(x.dtype, x.shape), *x[2:]) for key, x in entries})
        return tensors


def entries_of(path: Path) -> dict[str, Entry]:
    return gguf_header.read(path).entries if path.suffix == gguf_header.SUFFIX else safetensors_entries(path)


def _as_stored(dtype: str, shape: Sequence[int]) -> tuple[str, list[int]]:
    """A tensor in one of GGUF's quantised types comes as its bytes."""
    in_bytes = gguf_header.shape_in_bytes(dtype, tuple(shape))
    return (dtype, list(shape)) if in_bytes is None else ("U8", list(in_bytes))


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


def _only_weights_in(source: Source, folder: str, given: str) -> WeightFiles:
    """The one set of weights in `folder` of the source, or else beneath it. None, or several, is an error."""
    below = [name for name in source.names() if not folder or name.startswith(f"{folder}/")]
    beside = [name for name in below if posixpath.dirname(name) == folder]
    if len(indexes := [name for name in beside if name.endswith(INDEX)]) == 1:
        source.fetch(indexes)
        return WeightFiles.from_index(source, indexes[0])
    nearest, every = ([name for name in names if name.endswith(SUFFIXES)] for names in (beside, below))
    if len(found := nearest or every) == 1:
        return WeightFiles(source, (found[0],))
    if not found:
        raise OptionError(source.option, f"{given!r} holds no safetensors or GGUF file{folder and f' in {folder}'}")
    listing = ", ".join(every[:8]) + (", ..." if len(every) > 8 else "")
    raise OptionError(source.option, f"{given!r} holds {len(every)} weights files; add one to the path: {listing}")
