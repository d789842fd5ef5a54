"""The generic family's part in loading. diffusers is imported only by the methods that need it."""

from collections.abc import Sequence
from typing import Any

import torch

from ...logs import StageLog
from ...mesh import Mesh
from ...options.declarations import LoadOptions, Request
from ...options.spelling import OptionError, spell
from ...planning.deployment import ModelCost, VaeCost
from ...weights.checkpoint import Checkpoint
from ..base import CheckedRequest, LoadConfig, RequestChecker, Runner
from . import quirks


class GenericFamily:
    """A family that runs its pipelines in the same way can subclass it."""

    modules_to_preload: tuple[str, ...] = (f"{__package__}.runner",)
    refused_options: tuple[str, ...] = ("sparse_attention", "vae_precision")
    follows_tokens = True
    more_request_options: frozenset[str] = frozenset()

    def matches(self, checkpoint: Checkpoint) -> bool:
        return True

    def check_options(self, options: LoadOptions, checkpoint: Checkpoint) -> None:
        from ...weights import components
        from .. import step_cache
        from .pipeline import PipelineClass

        name = PipelineClass(checkpoint).name
        for option in options.given().keys() & self.refused_options:
            raise OptionError(option, f"does not apply to a {name}")
        if options.fuse_norms:
            advice = f"{spell('enable_torch_compile')} fuses any model's norms"
            raise OptionError("fuse_norms", f"does not apply to a {name}; {advice}")
        if options.vae_tiling:
            vae = components.empty_model(checkpoint, "vae") if "vae" in checkpoint.components else None
            if not hasattr(vae, "use_tiling"):
                raise OptionError("vae_tiling", f"needs a VAE that can run in tiles, and {name} has none")
        if options.step_cache is not None:
            if quirks.of(name).changes_tokens_between_blocks:
                raise OptionError("step_cache", f"cannot skip blocks in {name}, which adds its control between them")
            for denoiser in checkpoint.denoisers:
                step_cache.enable(components.empty_model(checkpoint, denoiser), options.step_cache)

    def adapt(self, checkpoint: Checkpoint) -> Checkpoint:
        return checkpoint  # diffusers' converters read the makers' names

    def request_checker(self, config: LoadConfig) -> RequestChecker:
        from .dry_run import DryRun
        from .pipeline import PipelineClass
        from .requests import GenericRequestChecker

        def dtype_of(component: str) -> torch.dtype:
            return self.vae_dtype(config.dtype) if component == "vae" else config.dtype

        config.checkpoint.fetch_small_files(config.checkpoint.components)
        kind = PipelineClass(config.checkpoint)
        dry_run = DryRun(kind, dtype_of, config.options.vae_tiling or kind.quirks.only_tiled_vae, self.make_scheduler)
        return GenericRequestChecker(config, kind, dry_run, {*self.more_request_options})

    def has_known_files(self, checkpoint: Checkpoint) -> bool:
        return False

    def model_cost(self, options: LoadOptions, checkpoint: Checkpoint) -> ModelCost:
        from .sizing import traced_model

        return traced_model(checkpoint, self.vae_dtype(torch.bfloat16), self.banded_vae(checkpoint))

    def load(self, config: LoadConfig, mesh: Mesh, log: StageLog, requests: Sequence[CheckedRequest]) -> Runner:
        from .runner import GenericRunner

        return GenericRunner(config, mesh, log, self.vae_dtype(config.dtype), self.make_scheduler)

    def vae_dtype(self, compute_dtype: torch.dtype) -> torch.dtype:
        return compute_dtype

    def banded_vae(self, checkpoint: Checkpoint) -> VaeCost | None:
        return None

    def make_scheduler(self, stock: Any, request: Request) -> Any:
        from .calling import shifted_scheduler

        return shifted_scheduler(stock, request)
