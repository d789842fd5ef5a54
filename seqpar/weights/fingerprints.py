"""Know a model by its contents, wherever it lies and whatever its files' times are, without reading its weights whole.

Files from the hub are known by their commit. A local file is known by its header and by samples of each tensor, which
tell any two trainings apart, but would miss a change to a few values.
"""

import functools
import hashlib
import os
from pathlib import Path

from .checkpoint import Checkpoint, Location
from .files import INDEX, WeightFiles, entries_of

_SAMPLES = 4
_SAMPLE_BYTES = 4096
_SMALL_FILES = (".json", ".txt", ".model", ".jinja")

Fingerprints = dict[tuple[str, str], str]
"""One for each part of a model, by its component and by a name that suits a message."""


def digest(value: object) -> str:
    """Of plain data, or of anything else whose `repr` shows its contents."""
    return hashlib.sha256(repr(value).encode(errors="backslashreplace")).hexdigest()[:32]


def of_weights(files: WeightFiles) -> str:
    """It does not depend on how the tensors are divided among the files."""
    if files.source.commit is not None:
        return digest((files.source.commit, files.names))
    try:
        paths = [files.source.folder / name for name in files.names]
        return digest(sorted(each for path in paths for each in _tensors(path, files.version())))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return "unreadable"  # if the weights are needed, loading them says what is wrong


def of_model(checkpoint: Checkpoint) -> Fingerprints:
    index = {name: x for name, x in checkpoint.index.items() if name == "_class_name" or not name.startswith("_")}
    parts = {("", "the model's index"): digest(sorted(index.items()))}
    for name, location in checkpoint.locations.items():
        parts[name, f"the {name}'s config"] = _of_small_files(location)
        if checkpoint.has_weights(name):
            parts[name, f"the {name}'s weights"] = of_weights(checkpoint.weights(name))
    return parts


def _of_small_files(location: Location) -> str:
    if location.source.commit is not None:
        return location.source.commit
    paths = [path for path in sorted(location.folder.glob("[!.]*")) if path.suffix in _SMALL_FILES and path.is_file()]
    return digest([hashlib.sha256(path.read_bytes()).digest() for path in paths if not path.name.endswith(INDEX)])


@functools.lru_cache(256)
def _tensors(path: Path, version: str) -> list[tuple[str, str]]:
    """Each tensor's name and digest. `version` makes the cache forget a file that has been saved again."""
    with path.open("rb") as file:
        tensors = []
        for name, (dtype, shape, start, end) in entries_of(path).items():
            length = min(_SAMPLE_BYTES, end - start)
            offsets = sorted({start + (end - start - length) * n // (_SAMPLES - 1) for n in range(_SAMPLES)})
            samples = b"".join(os.pread(file.fileno(), length, offset) for offset in offsets)
            tensors.append((name, digest((dtype, shape, hashlib.sha256(samples).digest()))))
    return tensors
