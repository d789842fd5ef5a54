"""Decide what is on the GPU in each stage of a request, for `seqpar plan`, `generate`, `Generator` and `serve` alike.

No choice made here changes the video: each only moves weights, or runs the VAE in more bands.
"""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar, get_args

from ..weights.placement import WeightPlacement
from ..weights.streaming import Residency
from . import denoiser_memory, stage_cost
from .deployment import Deployment, VaeStage, Workload
from .gpus import UNPINNED_LINK
from .step_cost import step_cost

T = TypeVar("T")

PLACEMENTS: tuple[WeightPlacement, ...] = get_args(WeightPlacement)  # the simplest first
PLACEMENT_OPTIONS: dict[WeightPlacement, str] = {  # the switch that forces each placement but the first
    "sharded": "use_fsdp_inference",
    "parked": "dit_cpu_offload",
    "streamed": "dit_layerwise_offload",
}
TIE = 1.03  # modelled times within this ratio count as equal, and the simpler choice is taken
_PLACEMENT_TIE = 1.05  # the later placements take tens of GB of the host, so they must win clearly
# What torch's allocator needs beyond the tensors, by a model of it that was run on traces at the real size. Wan's
# blocks need up to 0.8 GB more. The VAE's tensors have many sizes, and it needs up to 1.36 times their sum.
_SLACK_BYTES = 1e9
_VAE_FRAGMENTATION = 1.4
# Spare memory is filled only up to this many times the activations below the budget, in case they are underestimated.
# A trace on one device is less certain than a family's formulas.
_FORMULAS_MARGIN, _TRACES_MARGIN = 0.25, 1.0
_PROCESS_BYTES = 2e9  # of host memory for each rank: Python, torch and CUDA's libraries


@dataclass(frozen=True)
class MemoryFlags:
    """What the user has said about memory. None leaves a choice to the planner, and False rules it out."""

    max_gpu_memory: float | None = None  # in 10^9 bytes
    use_fsdp_inference: bool | None = None
    dit_cpu_offload: bool | None = None
    dit_layerwise_offload: bool | None = None
    text_encoder_cpu_offload: bool | None = None
    vae_cpu_offload: bool | None = None

    @staticmethod
    def of(options: object) -> "MemoryFlags":
        """Read them from the attributes of the same names."""
        return MemoryFlags(**{name: getattr(options, name) for name in vars(MemoryFlags())})

    def budget(self, deployment: Deployment) -> float:
        """The bytes that our tensors may take on a GPU."""
        if self.max_gpu_memory is None:
            return max(deployment.free_bytes - _SLACK_BYTES, 0)
        return min(self.max_gpu_memory * 1e9, deployment.free_bytes)

    @property
    def placements(self) -> list[WeightPlacement]:
        """The placements that these flags allow, the simplest first."""
        if self.dit_layerwise_offload or (self.dit_cpu_offload and self.use_fsdp_inference):
            return ["streamed"]
        if self.dit_cpu_offload or self.use_fsdp_inference:
            return ["parked" if self.dit_cpu_offload else "sharded"]
        switches = None, self.use_fsdp_inference, self.dit_cpu_offload, self.dit_layerwise_offload
        return [placement for placement, switch in zip(PLACEMENTS, switches) if switch is None]


@dataclass(frozen=True)
class MemoryPlan:
    """Where everything is during one request, and what that is modelled to take."""

    placement: WeightPlacement
    residency: Residency
    offload_text_encoder: bool
    offload_vae: bool
    encode_bands: int
    decode_bands: int
    stages: dict[str, int]  # the peak bytes of the tensors on the fullest GPU, for each stage that runs
    needs: dict[str, int]  # what each stage is held against the budget with, which for the VAE allows for the allocator
    host_bytes: int  # on one node
    stage_seconds: dict[str, float]  # of the whole request, in order, with the denoising by kind of work
    fits_gpu: bool
    fits_host: bool

    @property
    def gpu_bytes(self) -> int:
        return max(self.stages.values())

    @property
    def seconds(self) -> float:
        return sum(self.stage_seconds.values())

    @property
    def vae_seconds(self) -> float:
        return self.stage_seconds.get("encode", 0) + self.stage_seconds["decode"]

    @property
    def fits(self) -> bool:
        return self.fits_gpu and self.fits_host

    def describe(self) -> str:
        """The choices, in words."""
        parts = [f"transformer weights {self.placement}"] if "denoise" in self.stages else []
        parts += [f"{self.residency.blocks} blocks kept whole on the GPU"] if parts and self.residency.blocks else []
        parts += ["text encoder on the host"] if self.offload_text_encoder else []
        parts += ["VAE on the host while idle"] if self.offload_vae else []
        for verb, bands in (("encodes", self.encode_bands), ("decodes", self.decode_bands)):
            parts += [f"VAE {verb} in {bands} bands"] if bands > 1 else []
        return ", ".join(parts) or "VAE on the GPU"

    def describe_memory(self) -> str:
        stages = ", ".join(f"{name} {gigabytes(size)}" for name, size in self.stages.items())
        return f"{gigabytes(self.gpu_bytes)} GB on a GPU ({stages}) and {gigabytes(self.host_bytes)} GB on the host"


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f}" if size >= 1e9 else f"{size / 1e9:.3g}"


def choose_placement(deployment: Deployment, workloads: Collection[Workload], flags: MemoryFlags) -> WeightPlacement:
    """The placement under which all the requests fit and finish soonest, or the leanest if there is none.

    It is chosen as for a model that stays loaded, so that one run and a server get the same answer. Only if nothing
    fits that way does it count on a run's freeing each part after its last use.
    """
    for stays_loaded in (True, False):
        plans = {
            placement: [plan_request(deployment, placement, x, flags, stays_loaded) for x in workloads]
            for placement in flags.placements
        }
        if fitting := [placement for placement in plans if all(plan.fits for plan in plans[placement])]:
            seconds = {placement: sum(plan.seconds for plan in plans[placement]) for placement in fitting}
            return simplest_of_the_fastest(fitting, seconds.__getitem__, _PLACEMENT_TIE)
    return min(plans, key=lambda placement: max(plan.gpu_bytes for plan in plans[placement]))


def plan_request(
    deployment: Deployment,
    placement: WeightPlacement,
    workload: Workload,
    flags: MemoryFlags,
    stays_loaded: bool = False,
    is_last: bool = True,
) -> MemoryPlan:
    """The quickest way to run a request that fits in memory, or the leanest if there is none.

    Unless the model `stays_loaded`, the text encoder is freed before the transformers load, and those are freed before
    the decoding of the request that `is_last`.
    """
    if workload.lora_bytes is not None:
        deployment = dataclasses.replace(deployment, lora_bytes=workload.lora_bytes)
    stays_loaded = stays_loaded or not deployment.model.frees_components_after_use
    switches = flags.vae_cpu_offload, flags.text_encoder_cpu_offload
    plans = [
        _plan(deployment, placement, workload, flags, text, vae, stays_loaded, stays_loaded or not is_last)
        for vae, text in itertools.product(*((False, True) if x is None else (x,) for x in switches))
    ]
    if fitting := [plan for plan in plans if plan.fits]:
        return simplest_of_the_fastest(fitting, lambda plan: plan.seconds)
    return min(plans, key=lambda plan: plan.gpu_bytes)


def simplest_of_the_fastest(choices: Sequence[T], seconds: Callable[[T], float], tie: float = TIE) -> T:
    """`choices` are in order of simplicity."""
    least = min(map(seconds, choices))
    return next(choice for choice in choices if seconds(choice) <= tie * least)


def _plan(
    deployment: Deployment,
    placement: WeightPlacement,
    workload: Workload,
    flags: MemoryFlags,
    offload_text: bool,
    offload_vae: bool,
    keeps_text_encoder: bool,
    keeps_transformers: bool,
) -> MemoryPlan:
    model = deployment.model
    cluster = deployment.cluster
    denoises = workload.steps > 0
    transformers = denoiser_memory.idle_weight_bytes(deployment, placement)
    text_encoder = model.text_encoder_bytes
    vae = model.vae_cost(workload).weight_bytes(deployment.decoder_itemsize)
    idle_text_encoder = text_encoder if keeps_text_encoder and not offload_text else 0
    idle_vae = 0 if offload_vae else vae
    stages = {}
    vae_needs = {}
    seconds = {}
    encode = _VaeRun(1, 0, 0, 0.0)

    if denoises:
        stages["text"] = model.text_peak_bytes(workload, offload_text)
        stages["text"] += transformers + idle_vae if keeps_text_encoder else 0
        idle = transformers + idle_text_encoder
        if workload.from_image:
            held = idle + vae + model.pipeline_bytes(workload)
            encode = _run_vae(deployment, "encode", workload, flags, held)
            stages["encode"] = encode.peak_bytes
            vae_needs["encode"] = encode.needed_bytes
        stages["denoise"] = idle + idle_vae + denoiser_memory.working_bytes(deployment, placement, workload)
    held = vae + idle_text_encoder + (transformers if keeps_transformers else 0)
    decode = _run_vae(deployment, "decode", workload, flags, held)
    stages["decode"] = decode.peak_bytes
    vae_needs["decode"] = decode.needed_bytes
    needs = stages | vae_needs

    residency = denoiser_memory.least_residency(deployment, placement)
    if denoises:
        if max(needs.values()) <= flags.budget(deployment):
            residency = _residency(deployment, placement, workload, flags, needs, may_last=keeps_transformers)
        added = dict.fromkeys(stages, residency.is_lasting * residency.blocks * denoiser_memory.slot_bytes(deployment))
        added["denoise"] = denoiser_memory.working_bytes(deployment, placement, workload, residency)
        added["denoise"] -= denoiser_memory.working_bytes(deployment, placement, workload)
        stages, needs = ({name: size + added[name] for name, size in each.items()} for each in (stages, needs))
        seconds["text"] = stage_cost.text_seconds(deployment, offload_text)
        seconds |= {"encode": encode.seconds} if workload.from_image else {}
        step = step_cost(deployment, placement, workload, residency)
        seconds |= {name: workload.steps * part for name, part in step.parts.items()}
    seconds["decode"] = decode.seconds + (2 * vae / UNPINNED_LINK if offload_vae else 0)
    seconds["file"] = stage_cost.file_seconds(deployment, workload, decode.seconds / decode.bands)

    offloaded = denoiser_memory.host_weight_bytes(deployment, placement) if denoises or keeps_transformers else 0
    pixels = 2 * 3 * workload.frames * workload.height * workload.width  # of this video, and of the one before it
    text_on_host = model.text_encoder_host_bytes(cluster.per_node)
    host = offloaded + (text_on_host if keeps_text_encoder and offload_text else 0)
    host = max(host, text_on_host if denoises else 0)  # while it loads
    host += int(cluster.per_node * (_PROCESS_BYTES + vae - idle_vae)) + pixels
    return MemoryPlan(
        placement,
        residency,
        offload_text_encoder=offload_text and (denoises or keeps_text_encoder),
        offload_vae=offload_vae,
        encode_bands=encode.bands,
        decode_bands=decode.bands,
        stages=stages,
        needs=needs,
        host_bytes=host,
        stage_seconds=seconds,
        fits_gpu=max(needs.values()) <= flags.budget(deployment),
        fits_host=not offloaded or host <= cluster.host_memory,  # without offloading there is no leaner choice
    )


def _residency(
    deployment: Deployment,
    placement: WeightPlacement,
    workload: Workload,
    flags: MemoryFlags,
    needs: dict[str, int],
    may_last: bool,
) -> Residency:
    """The blocks that fit in the memory that these stages leave."""
    activations = deployment.model.activation_bytes(deployment, workload)
    margin = activations * (_FORMULAS_MARGIN if workload.trace is None else _TRACES_MARGIN)
    limit = min(flags.budget(deployment), MemoryFlags().budget(deployment) - margin)
    others = max(size for name, size in needs.items() if name != "denoise")
    beside_others = limit - others
    if flags.max_gpu_memory is not None:  # `needs` then leaves out the VAE's fragmentation, which the card must hold
        beside_others = min(beside_others, MemoryFlags().budget(deployment) - _VAE_FRAGMENTATION * others)
    return denoiser_memory.fill_spare_memory(deployment, placement, limit - needs["denoise"], beside_others * may_last)


class _VaeRun(NamedTuple):
    bands: int
    peak_bytes: int  # with all else that is on the GPU meanwhile
    needed_bytes: int
    seconds: float


def _run_vae(deployment: Deployment, stage: VaeStage, workload: Workload, flags: MemoryFlags, held: int) -> _VaeRun:
    """In the fewest bands that fit beside `held` bytes, or else in those that take the least memory.

    A budget that the user gives is for the tensors alone, so only the card's own limit allows for the allocator.
    """
    room = min(flags.budget(deployment) - held, (MemoryFlags().budget(deployment) - held) / _VAE_FRAGMENTATION)
    model = deployment.model
    cluster = deployment.cluster
    encodes = stage == "encode"
    vae = model.vae_cost(workload)
    frames = model.encoded_frames(workload) if encodes else workload.frames
    video = (frames, workload.height, workload.width)
    itemsize = 4 if encodes else deployment.decoder_itemsize
    peaks = {}
    for bands in vae.band_choices(stage, workload.height, cluster.gpus):
        peaks[bands] = vae.peak_bytes(stage, video, cluster.gpus, bands, itemsize)
        if peaks[bands] <= room:
            break
    bands = min(peaks, key=peaks.__getitem__)
    seconds = stage_cost.vae_seconds(deployment, vae.work(stage, video, cluster.gpus, bands, itemsize), itemsize)
    needed = int(peaks[bands] * _VAE_FRAGMENTATION) if flags.max_gpu_memory is None else peaks[bands]
    return _VaeRun(bands, held + peaks[bands], held + needed, seconds)
