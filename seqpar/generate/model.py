"""From a `Setup` to a `Model`: checked against its configs and this machine, before any weights are fetched."""

from dataclasses import dataclass

import torch

from seqpar_kernels.errors import UsageError

from .. import launch, topology
from ..models.wan.fusion import check_triton
from . import backends, require_extra
from .checkpoint import Checkpoint, is_built_in
from .files import Files
from .placement import Placement
from .settings import Setup, flag
from .wan import experts
from .wan.experts import Expert

# The starts of the settings that only Wan's loader honours.
_WAN_ONLY = ("lora", "transformer_weights", "quantization", "step_cache", "sparse", "use_fsdp", "dit_", "vae_", "pin_")


@dataclass(frozen=True)
class Model:
    setup: Setup
    checkpoint: Checkpoint
    experts: dict[str, Expert]  # Wan's
    device: str
    ranks: int
    degrees: tuple[int, int, int]  # ulysses, ring, cfg
    backend: str
    note: str | None = None  # for the log

    @property
    def dtype(self) -> torch.dtype:
        return _dtype(self.device)

    @property
    def placement(self) -> Placement:
        setup = self.setup
        if self.device == "cuda" and (setup.dit_layerwise_offload or setup.dit_cpu_offload):
            return "streamed" if setup.dit_layerwise_offload or setup.use_fsdp_inference else "parked"
        return "sharded" if setup.use_fsdp_inference else "resident"

    def fetch(self, decode_only: bool = False, stays: bool = False) -> "Model":
        """Download what is missing, once it is known to fit and to be whole."""
        checkpoint = self.checkpoint
        names = ["vae"] if decode_only else checkpoint.components
        files: list[Files] = []
        for name in filter(checkpoint.has_weights, names):
            files += self.experts[name].files if name in self.experts else [checkpoint.weights(name)]
        if checkpoint.built_in and all(x.source == checkpoint.source for x in files):
            return self  # known to be whole, which spares the demo an import of diffusers
        from .inspection import inspect

        small = [name for name in names if not checkpoint.has_weights(name)]
        checkpoint.source.fetch(
            [], [f"{name}/*.{kind}" for name in small for kind in ("json", "txt", "model", "jinja")]
        )
        model = inspect(self, names, stays)
        for each in dict.fromkeys(files):
            each.fetch()
        return model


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
    if not checkpoint.is_wan and (wans := [name for name in setup.given() if name.startswith(_WAN_ONLY)]):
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
    files = experts.locate(setup, checkpoint) if checkpoint.is_wan else {}
    return Model(setup, checkpoint, files, device, ranks, (ulysses, ring, cfg), backend)


def _dtype(device: str) -> torch.dtype:
    return torch.bfloat16 if device == "cuda" else torch.float32


def _check_mesh(setup: Setup, ranks: int, ulysses: int | None, ring: int | None, cfg: int) -> None:
    topology.choose_degrees(ranks, ulysses, ring, cfg)
    if setup.tp_size != 1:
        raise UsageError("--tp-size must be 1; to divide the weights between GPUs, add --use-fsdp-inference")
    if setup.sp_degree is not None and setup.sp_degree * cfg != ranks:
        raise UsageError(f"--sp-degree {setup.sp_degree} needs --num-gpus {setup.sp_degree * cfg}, got {ranks}")
