"""What a caller and its spawned ranks send each other, beside jobs, their outcomes and log records."""

from typing import NamedTuple

from ...media.values import Frames

CANCEL = "cancel"


class Loaded(NamedTuple):
    timings: dict[str, float]


class StepDone(NamedTuple):
    done: int
    steps: int


class VideoStarts(NamedTuple):
    shape: tuple[int, int, int, int]


class NextFrames(NamedTuple):
    frames: Frames
