"""The ways in which a request can end."""

import errno
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from ..families.base import RequestFailed
from ..launch import JobFailed
from ..media.values import Frames, Media, Sound

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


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

    def as_json(self) -> dict[str, Any]:
        """All but the frames and the sound."""
        return vars(self) | {"path": str(self.path), "paths": list(map(str, self.paths)), "frames": None, "sound": None}

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Result":
        paths = tuple(map(Path, fields["paths"]))
        converted: dict[str, Any] = {"path": paths[0], "paths": paths, "shape": tuple(fields["shape"])}
        return Result(**fields | converted)


@dataclass(frozen=True)
class Made:
    """What rank 0 hands to the writer once the ranks have finished a job."""

    media: Media | None  # None if the frames were handed over as they were decoded
    latents: Tensor | None
    timings: dict[str, float]
    peak_memory_bytes: int


class Cancelled(Exception):
    """The request was cancelled between two steps. The model is still loaded."""


class NoRoom(RequestFailed):
    """The result was made, and its folder lacks the `needed_bytes` that saving it takes."""

    def __init__(self, message: str, needed_bytes: int = 0) -> None:
        super().__init__(message)
        self.needed_bytes = needed_bytes


class MachineLost(JobFailed):
    """The machine of a replica has gone. If the job `had_begun` there, it may have been the cause."""

    def __init__(self, message: str, had_begun: bool = True) -> None:
        super().__init__(message)
        self.had_begun = had_begun
