"""One set of weights as the user names it: a safetensors file or its shards, here or on the hub."""

import collections
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from seqpar_kernels.errors import UsageError

from .sources import Header, Source

INDEX = ".safetensors.index.json"
_FLOATS = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}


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
        """Its tensors without their data, from the headers. All that are not floating point come as int8."""
        return {
            key: torch.empty(shape, dtype=_FLOATS.get(dtype, torch.int8), device="meta")
            for key, (dtype, shape) in self.header().tensors.items()
        }

    def mapped(self) -> dict[str, Tensor]:
        """Nothing is read until it is used, and all ranks share the pages.

        Each block has a mapping of its own, which ends once the block has been cast, moved or sharded.
        """
        import safetensors

        tensors = {}
        for name in self.names:
            blocks = collections.defaultdict(list)
            for key in self.source.header(name).tensors:
                blocks[tuple(re.findall(r"blocks[._]\d+", key))].append(key)
            for keys in blocks.values():
                with safetensors.safe_open(self.source.folder / name, "pt") as file:
                    tensors.update({key: file.get_tensor(key) for key in keys})
        return tensors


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
