"""The interface between the engine and a family of models, and the values that cross it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..logs import StageLog
from ..mesh import Mesh
from ..options.declarations import LoadOptions, Request
from ..options.spelling import Spelling
from ..planning.deployment import Workload
from ..planning.hardware import Hardware
from ..planning.policy import MemoryPolicy
from ..weights.checkpoint import Checkpoint
from ..weights.denoiser_files import DenoiserFiles
from ..weights.placement import WeightPlacement

ProgressCallback = Callable[[int, int], object]
"""Called after each denoising step with the number of steps done and their total."""

Frames = Any
"""A NumPy array of uint8, shaped (frames, height, width, 3)."""


class RequestSize(NamedTuple):
    """How much work a request is: the size of its result, and its number of denoising steps."""

    height: int
    width: int
    frames: int
    steps: int


@dataclass(frozen=True)
class CheckedRequest:
    """A request that the model can run, with the model's defaults filled in."""

    request: Request
    size: RequestSize
    notes: list[str]  # for the log

    @property
    def workload(self) -> Workload:
        """The request as the planner sees it. A request has a negative prompt only if it is guided."""
        request, (height, width, frames, steps) = self.request, self.size
        guided, from_image = request.negative_prompt is not None, request.image_path is not None
        return Workload(frames, height, width, 0 if request.from_latents else steps, guided, from_image)


@dataclass(frozen=True)
class LoadConfig:
    """All that a rank needs to load a model: the user's options, checked against the checkpoint and the machine."""

    options: LoadOptions
    family: "Family"
    checkpoint: Checkpoint
    denoiser_files: dict[str, DenoiserFiles]  # for the denoisers that seqpar loads itself, by component
    device: str
    degrees: tuple[int, int, int]  # ulysses, ring, cfg
    backend: str
    stays_loaded: bool  # False if the requests are all known, so that each part can be freed after its last use
    spelling: Spelling  # how the ranks' messages name options
    hardware: Hardware | None  # None on CPU
    memory: MemoryPolicy | None = None  # set on GPUs by a family that has a cost model

    @property
    def ranks(self) -> int:
        return self.degrees[0] * self.degrees[1] * self.degrees[2]

    @property
    def dtype(self) -> torch.dtype:
        return compute_dtype(self.device)

    @property
    def placement(self) -> WeightPlacement:
        if self.memory is not None:
            return self.memory.placement
        return "sharded" if self.options.use_fsdp_inference else "resident"


def compute_dtype(device: str) -> torch.dtype:
    """The dtype of the denoisers and the text encoders."""
    return torch.bfloat16 if device == "cuda" else torch.float32


class RequestChecker(Protocol):
    """Knows which requests a model can run, and its defaults. It needs no weights."""

    makes_video: bool
    needs_image: bool
    frames_per_token: int
    fps: float

    def check(self, request: Request) -> CheckedRequest:
        """`request` already has a seed, and Pillow images in place of their paths."""


class Runner(Protocol):
    """A model that is loaded on one rank."""

    can_decode_saved_latents: bool

    def run(
        self, request: CheckedRequest, progress: ProgressCallback, save_latents: Callable[[Tensor], object]
    ) -> tuple[Frames | None, Tensor | None]:
        """The frames on rank 0, and the final latents if the pipeline shows them.

        A runner that `can_decode_saved_latents` calls `save_latents` before it decodes, in case decoding fails.
        """

    def warm_up(self, request: CheckedRequest) -> None:
        """Run each denoiser once at the request's size."""


class Family(Protocol):
    """What differs between kinds of model. The methods are listed in the order that loading calls them."""

    modules_to_preload: tuple[str, ...]  # CPU ranks fork from a process that has imported these, to start sooner

    def matches(self, checkpoint: Checkpoint) -> bool: ...

    def check_options(self, options: LoadOptions, checkpoint: Checkpoint) -> None:
        """Refuse, by name, each option that this family would not honour."""

    def denoiser_files(self, options: LoadOptions, checkpoint: Checkpoint) -> dict[str, DenoiserFiles]: ...

    def request_checker(self, config: LoadConfig) -> RequestChecker: ...

    def check_weights(self, config: LoadConfig, components: Sequence[str]) -> Mapping[str, int]:
        """Check the components' files from their headers. Returns the byte counts that `fit` needs, by name."""

    def fit(self, config: LoadConfig, requests: Sequence[CheckedRequest], sizes: Mapping[str, int]) -> LoadConfig:
        """The config with the choices that make the requests fit its GPUs. Refuses what cannot fit."""

    def load(self, config: LoadConfig, mesh: Mesh, log: StageLog, requests: Sequence[CheckedRequest]) -> Runner:
        """Load the model on this rank. Unless it stays loaded, `requests` are all that it will be given."""
