"""What a pipeline is given, and what it has made."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

Frames = Any
"""A NumPy array of uint8, shaped (frames, height, width, channels). The channels are RGB, or RGBA."""

WITH_ALPHA = "seqpar_rgba"
"""An input image is RGB. If it had transparency, its `info` holds it as RGBA under this key."""


@dataclass(frozen=True)
class BlankImage:
    """Stands for the input image of a request that only serves to plan memory and to warm up."""

    height: int
    width: int


class Sound(NamedTuple):
    samples: Any  # a NumPy array of float32 from -1 to 1, shaped (channels, samples)
    rate: int


class Clip(NamedTuple):
    """One video, or one picture as a single frame."""

    frames: Frames  # or `ArrivingFrames`
    sound: Sound | None = None


@dataclass(frozen=True)
class Media:
    clips: list[Clip]  # most pipelines make one
    is_video: bool = True
    extras: dict[str, Tensor] = field(default_factory=dict)  # any other tensors that the pipeline returned
