"""From a `Setup` to a `Model`: checked against its configs and this machine, before any weights are fetched."""

import dataclasses
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from seqpar_kernels.errors import UsageError

from .. import launch, topology
from ..families.wan import sizing
from ..families.wan.fusion import check_triton
from ..options.declarations import Setup, flag
from ..planning import policy
from ..planning.deployment import Deployment, Placement
from ..planning.fitting import MemoryFlags
from ..planning.hardware import Hardware
from ..weights import denoiser_files
from ..weights.checkpoint import Checkpoint, is_built_in
from ..weights.denoiser_files import Expert
from ..weights.files import Files, check_disk_space
from . import backends, require_extra
from .job import Job

# The starts of the settings that only Wan's loader honours.
_WAN_ONLY = (
    *("lora", "transformer_weights", "quantization", "step_cache", "sparse"),
    *("use_fsdp", "dit_", "vae_", "pin_", "max_gpu_memory"),
)


@dataclass(frozen=True)
class Model:
    setup: Setup
    checkpoint: Checkpoint
    denoiser_files: dict[str, Expert]  # Wan's
    device: str
    ranks: int
    degrees: tuple[int, int, int]  # ulysses, ring, cfg
    backend: str
    hardware: Hardware | None  # None on CPU
    memory: policy.MemoryPolicy | None = None  # for Wan on GPUs, once `fetch` has chosen it

    @property
    def dtype(self) -> torch.dtype:
        return _dtype(self.device)

    @property
    def placement(self) -> Placement:
        if self.memory is not None:
            return self.memory.placement
        return "sharded" if self.setup.use_fsdp_inference else "resident"

    def fetch(self, jobs: Sequence[Job], stays: bool = False) -> "Model":
        """Download what is missing, once it is known to be whole and to fit, and decide where the weights go.

        `jobs` are all those of a run, or the default request of a model that `stays` loaded.
        """
        checkpoint = self.checkpoint
        names = ["vae"] if not stays and all(job.request.from_latents for job in jobs) else checkpoint.components
        files: list[Files] = []
        for name in filter(checkpoint.has_weights, names):
            files += self.experts[name].files if name in self.experts else [checkpoint.weights(name)]
        if checkpoint.built_in and all(x.source == checkpoint.source for x in files):
            return self._fitted(jobs, stays, {}, 0)  # it is known to be whole, which spares an import of diffusers
        from .inspection import inspect

        small = [name for name in names if not checkpoint.has_weights(name)]
        checkpoint.source.fetch(
            [], [f"{name}/*.{kind}" for name in small for kind in ("json", "txt", "model", "jinja")]
        )
        model = self._fitted(jobs, stays, *inspect(checkpoint, self.experts, names))
        check_disk_space(files)
        for each in dict.fromkeys(files):
            each.fetch()
        return model

    def check_fits(self, job: Job) -> None:
        if self.memory is not None:
            self.memory.check(job.workload)

    def _fitted(self, jobs: Sequence[Job], stays: bool, sizes: dict[str, int], lora_bytes: int) -> "Model":
        setup, checkpoint = self.setup, self.checkpoint
        if self.hardware is None:
            return self
        if not checkpoint.is_wan:
            encoders = sum(size for name, size in sizes.items() if "text_encoder" in name)
            is_tight = policy.offloads_text_encoders(
                sum(sizes[name] for name in checkpoint.experts), encoders, self.hardware.gpu_bytes
            )
            offload = is_tight and (stays or setup.text_encoder_cpu_offload is None)
            return dataclasses.replace(self, setup=setup.updated({"text_encoder_cpu_offload": offload or None}))
        has_triton = importlib.util.find_spec("triton") is not None
        deployment = Deployment(
            sizing.model_sizes(checkpoint),
            self.hardware.cluster(self.ranks),
            *self.degrees,
            fp8=setup.quantization == "fp8",
            fused=setup.enable_torch_compile or (has_triton and setup.fuse_norms is not False),
            step_cache=setup.step_cache is not None,
            lora_bytes=0 if setup.lora_merge_mode == "merge" else lora_bytes,
            decoder_itemsize=2 if setup.vae_precision == "bf16" else 4,
        )
        flags = MemoryFlags(**{field.name: getattr(setup, field.name) for field in dataclasses.fields(MemoryFlags)})
        chosen = policy.MemoryPolicy.choose(deployment, flags, [job.workload for job in jobs], stays)
        return dataclasses.replace(self, memory=chosen)


def choose_ranks(setup: Setup) -> tuple[int, str]:
    """How many, and on which device."""
    ranks = launch.world_size(setup.num_gpus)
    return ranks, launch.choose_device(setup.device, ranks, small=is_built_in(setup.model_path))


def locate(setup: Setup) -> Model:
    ranks, device = choose_ranks(setup)
    cfg = 2 if setup.enable_cfg_parallel else 1
    given = ranks, setup.ulysses_degree, setup.ring_degree, cfg
    _check_mesh(setup, *given)  # before the hub is asked
    checkpoint = Checkpoint.locate(setup.model_path, setup.revision)
    wans = [name for name, value in setup.given().items() if name.startswith(_WAN_ONLY) and value is not False]
    if wans and not checkpoint.is_wan:
        raise UsageError(f"{flag(wans[0])} is for Wan, and the model is a {checkpoint.index.get('_class_name')}")
    config = checkpoint.transformer
    heads, head_dim = (
        x if isinstance(x := config.get(name), int) else None for name in ("num_attention_heads", "attention_head_dim")
    )
    per_node = topology.ranks_per_node() if launch.already_started() else ranks
    ulysses, ring = topology.choose_degrees(*given, per_node=per_node, heads=heads)
    backend = backends.resolve(setup.attention_backend, device, _dtype(device), head_dim or 128)
    if setup.fuse_norms:
        if not checkpoint.is_wan:
            raise UsageError("--fuse-norms is for Wan; --enable-torch-compile fuses any model's")
        check_triton("--fuse-norms")
    if setup.step_cache is not None and config.get("num_layers", 40) < 2:
        raise UsageError("--step-cache skips all blocks but the first, and this model has only one")
    if setup.quantization is not None:
        require_extra("fp8")
    files = denoiser_files.locate(setup, checkpoint) if checkpoint.is_wan else {}
    hardware = Hardware.detect(launch.ranks_here(ranks)) if device == "cuda" else None
    return Model(setup, checkpoint, files, device, ranks, (ulysses, ring, cfg), backend, hardware)


def _dtype(device: str) -> torch.dtype:
    return torch.bfloat16 if device == "cuda" else torch.float32


def _check_mesh(setup: Setup, ranks: int, ulysses: int | None, ring: int | None, cfg: int) -> None:
    topology.choose_degrees(ranks, ulysses, ring, cfg)
    if setup.tp_size != 1:
        raise UsageError("--tp-size must be 1; to divide the weights between GPUs, add --use-fsdp-inference")
    if setup.sp_degree is not None and setup.sp_degree * cfg != ranks:
        raise UsageError(f"--sp-degree {setup.sp_degree} needs --num-gpus {setup.sp_degree * cfg}, got {ranks}")
