"""The ways in which a request can end."""

from dataclasses import dataclass, field
from pathlib import Path

from ..media.values import Frames, Sound


@dataclass(frozen=True)
class Result:
    path: Path
    seed: int
    timings: dict[str, float]  # the seconds of each stage, and their "total"
    paths: tuple[Path, ...] = ()  # `path`, and any further files: other pictures, sound, or other tensors
    shape: tuple[int, int, int] = (0, 0, 0)  # the frames, height and width that were made
    mismatch: str | None = None  # says which option was not honoured, if the size or the length is another
    frames: Frames | None = field(default=None, repr=False, compare=False)  # these two only if they were asked for
    sound: Sound | None = field(default=None, repr=False, compare=False)
    peak_memory_bytes: int = field(default=0, compare=False)  # of the fullest rank so far: on its GPU, or on CPU


class Cancelled(Exception):
    """The request was cancelled between two steps. The model is still loaded."""
