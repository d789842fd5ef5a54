"""The part of Wan's families in loading. diffusers is imported only by the methods that need it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from ...logs import StageLog
from ...mesh import Mesh
from ...options.declarations import LoadOptions, Request
from ...options.spelling import OptionError, spell
from ...planning.deployment import ModelCost, VaeCost
from ...wan.fusion import check_triton
from ...weights.checkpoint import Checkpoint
from ..base import CheckedRequest, LoadConfig, RequestChecker, Runner
from ..generic.family import GenericFamily
from . import checkpoints, names, sizing


class WanFamily:
    """Wan's text-to-video and image-to-video pipelines."""

    modules_to_preload: tuple[str, ...] = (f"{__package__}.runner",)
    refused_options: tuple[str, ...] = ()
    follows_tokens = False

    def matches(self, checkpoint: Checkpoint) -> bool:
        return checkpoints.is_wan(checkpoint)

    def check_options(self, options: LoadOptions, checkpoint: Checkpoint) -> None:
        if options.fuse_norms:
            check_triton(spell("fuse_norms"))
        if options.step_cache is not None and checkpoint.denoiser_config.get("num_layers", 40) < 2:
            raise OptionError("step_cache", "skips all blocks but the first, and this model has only one")
        _refuse_tiling(options)

    def adapt(self, checkpoint: Checkpoint) -> Checkpoint:
        namings = dict.fromkeys(checkpoint.denoisers, names.KEY_NAMING)
        return dataclasses.replace(checkpoint, namings=namings | {"vae": names.vae_naming(checkpoint.config("vae"))})

    def request_checker(self, config: LoadConfig) -> RequestChecker:
        from .requests import WanRequestChecker

        return WanRequestChecker(config)

    def has_known_files(self, checkpoint: Checkpoint) -> bool:
        return checkpoints.is_built_in(checkpoint.folder) and not checkpoint.single_files

    def model_cost(self, options: LoadOptions, checkpoint: Checkpoint) -> ModelCost:
        return sizing.model_sizes(checkpoint)

    def load(self, config: LoadConfig, mesh: Mesh, log: StageLog, requests: Sequence[CheckedRequest]) -> Runner:
        from .runner import WanRunner

        return WanRunner(config, mesh, log, requests)


class WanVariantFamily(GenericFamily):
    """Wan's other pipelines, such as VACE and Animate. They get its parallel VAE, its solvers and its key names."""

    modules_to_preload: tuple[str, ...] = (f"{__package__}.variant_runner",)
    refused_options: tuple[str, ...] = ("sparse_attention",)
    more_request_options = frozenset({"scheduler"})

    def matches(self, checkpoint: Checkpoint) -> bool:
        classes = [
            checkpoint.index[name][1] for name in (checkpoint.denoisers[0], "vae") if name in checkpoint.components
        ]
        return str(classes[0]).startswith("Wan") and classes[-1] == "AutoencoderKLWan"

    def check_options(self, options: LoadOptions, checkpoint: Checkpoint) -> None:
        _refuse_tiling(options)
        super().check_options(options, checkpoint)

    def adapt(self, checkpoint: Checkpoint) -> Checkpoint:
        return WanFamily().adapt(checkpoint)

    def load(self, config: LoadConfig, mesh: Mesh, log: StageLog, requests: Sequence[CheckedRequest]) -> Runner:
        from .variant_runner import WanVariantRunner

        return WanVariantRunner(config, mesh, log, torch.float32, self.make_scheduler)

    def vae_dtype(self, compute_dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def banded_vae(self, checkpoint: Checkpoint) -> VaeCost:
        return sizing.WanVaeCost(checkpoint.config("vae"))

    def make_scheduler(self, stock: Any, request: Request) -> Any:
        from .solvers import make_solver

        return make_solver(stock, request.scheduler, request.flow_shift)


def _refuse_tiling(options: LoadOptions) -> None:
    if options.vae_tiling:
        raise OptionError("vae_tiling", "is not needed for Wan, whose VAE runs in exact bands when memory is short")
