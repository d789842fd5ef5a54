"""A request that has been checked against the model, so that every rank can start on it."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ..options.declarations import Request
from ..planning.deployment import Workload
from .outputs import Output


class Extent(NamedTuple):
    """The work that a job asks for, with the model's defaults."""

    height: int
    width: int
    frames: int
    steps: int


class Checked(NamedTuple):
    request: Request
    extent: Extent
    notes: list[str]  # for the log


class Rules(Protocol):
    """What a family of models takes."""

    makes_video: bool
    needs_image: bool
    frames_a_token: int
    fps: float

    def check(self, request: Request) -> Checked:
        """`request` has a seed, and images in place of their paths."""


@dataclass(frozen=True)
class Job:
    request: Request
    extent: Extent
    notes: list[str]
    output: Output

    @property
    def workload(self) -> Workload:
        """A Wan request as the planner sees it."""
        request, (height, width, frames, steps) = self.request, self.extent
        guided, from_image = request.negative_prompt is not None, request.image_path is not None
        return Workload(frames, height, width, 0 if request.from_latents else steps, guided, from_image)
