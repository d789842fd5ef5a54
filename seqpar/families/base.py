"""The record that describes a family of models, and the values that pass between a family and the engine."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ..comm import Comm
from ..launch import JobFailed
from ..options.declarations import LoadOptions, Request
from ..options.spelling import OptionError, Spelling, current, spell
from ..planning.deployment import ModelCost, RequestTrace, VaeCost, Workload
from ..planning.hardware import Hardware
from ..planning.policy import MemoryPolicy
from ..wan.vae.frames import FrameSink
from ..weights.checkpoint import Checkpoint
from ..weights.loras.lists import LoraLists
from ..weights.loras.model_loras import ModelLoras
from ..weights.placement import WeightPlacement

ProgressCallback = Callable[[int, int], object]
"""Called with the number of denoising steps that are done, and their total."""

PROMPTS_AHEAD = 128
"""The prompts of this many requests at most are encoded in advance. Wan's take 4 MB of host memory each."""


class RequestFailed(JobFailed):
    """One request failed, in the same way on every rank. The model is still loaded."""


class RequestSize(NamedTuple):
    """How much work a request is: the size of its result, and its number of denoising steps."""

    height: int
    width: int
    frames: int
    steps: int


class Guidance(NamedTuple):
    """Whether a request runs a second pass of the denoiser, with the negative prompt."""

    option: str  # the scale that turns guidance on when it is above 1
    is_on: bool
    has_two_passes: bool  # some pipelines also need a negative prompt for that


class InputFit(NamedTuple):
    """What the inputs that line up with a result are fitted to. Where a field is None, they stay as they are."""

    size: tuple[int, int] | None  # the height and the width
    fps: float | None = None
    frames: int | None = None  # the most that a video gives


class Prompt(NamedTuple):
    text: str
    tokens: int  # it is cut or padded to this length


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
    guidance: Guidance | None = None  # if that is known
    input_fit: InputFit | None = None
    requests_after: int | None = None  # in a batch, how many of its requests follow this one

    @property
    def workload(self) -> Workload:
        """The request as the planner sees it."""
        height, width, frames, steps = self.size
        if self.trace is None:
            guided = self.guidance is not None and self.guidance.has_two_passes
            encodes = bool(self.request.image_path)
        else:
            guided = self.trace.passes >= 2 * steps
            encodes = self.trace.encode.peak_bytes > 0
        steps_to_run = 0 if self.request.from_latents else steps
        return Workload(frames, height, width, steps_to_run, guided, encodes, self.lora_bytes, self.trace)


def keep_at_most(count: int, option: str, request: Request, model: str) -> tuple[Request, list[str]]:
    """Check a repeatable input against how many the model takes. Returns the request, and notes for the log.

    On the command line, if a model takes one image, the last `--image-path` is used, as for any other flag.
    """
    given = getattr(request, option)
    if len(given) <= count:
        return request, []
    if count > 1 or option != "image_path" or not current().is_flag(option):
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
    def replicas(self) -> int:
        return self.options.dp_size

    @property
    def ranks(self) -> int:
        """Of one replica."""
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


class ModelRules(Protocol):
    """Which requests one model takes, and what it would make of each. It needs no weights."""

    name: str  # of the pipeline's class
    makes_video: bool
    frames_per_token: int
    fps: float
    known_prompts: tuple[str, ...]  # if the model knows only a few
    options: set[str]  # the request's options that this model has, beside those that every model has
    refusals: Mapping[str, str]  # for some of the options that it lacks, a more helpful error message
    argument_defaults: Mapping[str, Any]  # of what `pipeline_args` can set
    needs_prompt: bool

    def complete(self, request: Request) -> CheckedRequest:
        """Check the values of the request's options, and fill in the model's defaults."""

    def sample(self, defaults: Request) -> CheckedRequest:
        """As `complete`, with a prompt and blank inputs in place of those that a real request would bring."""


class BandedVae(Protocol):
    """A VAE whose work is spread over the ranks, and cut into bands of rows when memory is short."""

    def set_bands(self, encode_bands: int, decode_bands: int) -> None: ...

    def decode_frames(self, latents: Tensor, sink: FrameSink) -> object:
        """Give rank 0's `sink` the video, a few frames at a time."""


@dataclass(frozen=True)
class Family:
    """What seqpar knows about a kind of model. With no field set, it describes any diffusers pipeline.

    The record is sent to the ranks, so each function must be one that `pickle` can name.
    """

    refused_options: Mapping[str, str] = field(default_factory=dict)  # load options, each with the reason
    more_request_options: tuple[str, ...] = ()  # that `make_scheduler` honours
    float32_components: tuple[str, ...] = ()  # which stay in float32 on GPUs
    follows_tokens: bool = True  # whether its denoisers may have no built-in plan
    decodes_latents: bool = False  # whether the result is the banded VAE's decoding of the final latents, and no more
    warm_up_settings: Mapping[str, Any] = field(default_factory=dict)  # that take two steps through both experts

    # These work from configs alone. Where `rules` and `cost` are None, a dry run of the pipeline takes their place.
    with_key_names: Callable[[Checkpoint], Checkpoint] | None = None
    rules: Callable[[Checkpoint], ModelRules] | None = None
    cost: Callable[[Checkpoint], ModelCost] | None = None
    vae_cost: Callable[[Checkpoint], VaeCost] | None = None

    # These run on the ranks.
    pipeline_name: Callable[[Request], str] | None = None  # if the class depends on the request
    make_scheduler: Callable[[Any, Request], Any] | None = None  # from the checkpoint's scheduler
    encode_prompt: Callable[[nn.Module, Any, Prompt, torch.device], Tensor] | None = None  # see `SharedPrompts`
    wrap_vae: Callable[[nn.Module, LoadOptions, Comm], BandedVae] | None = None

    def dtype_of(self, component: str, compute_dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if component in self.float32_components else compute_dtype
