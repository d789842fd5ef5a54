"""The interface between the engine and a family of models, and the values that cross it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..launch import JobFailed
from ..logs import StageLog
from ..media.values import Media
from ..mesh import Mesh
from ..options.declarations import LoadOptions, Request
from ..options.spelling import OptionError, Spelling, spell
from ..planning.deployment import ModelCost, RequestTrace, Workload
from ..planning.hardware import Hardware
from ..planning.policy import MemoryPolicy
from ..weights.checkpoint import Checkpoint
from ..weights.loras.lists import LoraLists
from ..weights.loras.model_loras import ModelLoras
from ..weights.placement import WeightPlacement

ProgressCallback = Callable[[int, int], object]
"""Called after each denoising step with the number of steps done and their total."""


class RequestFailed(JobFailed):
    """One request failed, in the same way on every rank. The model is still loaded."""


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
    _: dataclasses.KW_ONLY
    is_video: bool = True
    loras: LoraLists | None = None  # its own, in place of those that were added to the model
    lora_bytes: int | None = None  # of all that then runs beside the weights, on the denoiser with the most
    trace: RequestTrace | None = None
    denoisers_used: frozenset[str] | None = None  # if that is known
    total_steps: int | None = None  # if that is known; a pipeline may skip steps, or denoise several chunks

    @property
    def workload(self) -> Workload:
        """The request as the planner sees it. For Wan, a request has a negative prompt only if it is guided."""
        request, trace, (height, width, frames, steps) = self.request, self.trace, self.size
        guided, encodes = request.negative_prompt is not None, bool(request.image_path)
        if trace is not None:
            guided, encodes = trace.passes >= 2 * steps, trace.encode.peak_bytes > 0
        return Workload(
            frames, height, width, 0 if request.from_latents else steps, guided, encodes, self.lora_bytes, trace
        )


def keep_at_most(count: int, option: str, request: Request, model: str) -> tuple[Request, list[str]]:
    """Check a repeatable input against how many the model takes. Returns the request, and notes for the log.

    On the command line, if a model takes one image, the last `--image-path` is used, as for any other flag.
    """
    given = getattr(request, option)
    if len(given) <= count:
        return request, []
    if count > 1 or option != "image_path" or not spell(option).startswith("--"):
        raise OptionError(option, f"is given {len(given)} times, and {model} takes {count}")
    note = f"{spell(option)} is given {len(given)} times and {model} takes one, so the last is used"
    return dataclasses.replace(request, image_path=given[-1:]), [note]


@dataclass(frozen=True)
class LoadConfig:
    """All that a rank needs to load a model: the user's options, checked against the checkpoint and the machine."""

    options: LoadOptions
    family: "Family"
    checkpoint: Checkpoint
    loras: ModelLoras
    device: str
    degrees: tuple[int, int, int]  # ulysses, ring, cfg
    backend: str
    stays_loaded: bool  # False if the requests are all known, so that each part can be freed after its last use
    spelling: Spelling  # how the ranks' messages name options
    hardware: Hardware | None  # None on CPU
    left_to_fast: tuple[str, ...] = ()  # the options that `--fast` may choose
    notes: tuple[str, ...] = ()  # for the log
    free_bytes: int | None = None  # of each GPU, set once they have been tried
    memory: MemoryPolicy | None = None  # set on GPUs, once the requests are known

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
    frames_per_token: int
    fps: float
    known_prompts: tuple[str, ...]  # if the model knows only a few
    options: set[str]  # the names of the request's options that this model has
    argument_defaults: Mapping[str, Any]  # of what `pipeline_args` can set

    def check(self, request: Request) -> CheckedRequest:
        """`request` already has a seed, and its inputs have been read from their paths."""

    def check_defaults(self, defaults: Request) -> CheckedRequest:
        """A request that adds as little as it can to `defaults`. It serves to plan memory and to warm up."""


class Runner(Protocol):
    """A model that is loaded on one rank."""

    can_decode_saved_latents: bool

    def run(
        self, request: CheckedRequest, progress: ProgressCallback, save_latents: Callable[[Tensor], object]
    ) -> tuple[Media | None, Tensor | None]:
        """The result on rank 0, and the final latents if the pipeline shows them.

        A runner that `can_decode_saved_latents` calls `save_latents` before it decodes, in case decoding fails.
        """

    def warm_up(self, request: CheckedRequest) -> None:
        """Run each denoiser once at the request's size."""


class Family(Protocol):
    """What differs between kinds of model. The methods are listed in the order that loading calls them."""

    modules_to_preload: tuple[str, ...]  # CPU ranks fork from a process that has imported these, to start sooner
    refused_options: tuple[str, ...]
    follows_tokens: bool  # whether its denoisers may have no built-in plan

    def matches(self, checkpoint: Checkpoint) -> bool: ...

    def check_options(self, options: LoadOptions, checkpoint: Checkpoint) -> None:
        """Refuse, by name, each option that this family would not honour."""

    def adapt(self, checkpoint: Checkpoint) -> Checkpoint:
        """The checkpoint with the other names that its files' keys may have."""

    def request_checker(self, config: LoadConfig) -> RequestChecker: ...

    def has_known_files(self, checkpoint: Checkpoint) -> bool:
        """Whether the files need no check, which would cost the seconds that importing diffusers takes."""

    def model_cost(self, options: LoadOptions, checkpoint: Checkpoint) -> ModelCost: ...

    def load(self, config: LoadConfig, mesh: Mesh, log: StageLog, requests: Sequence[CheckedRequest]) -> Runner:
        """Load the model on this rank. Unless it stays loaded, `requests` are all that it will be given."""
