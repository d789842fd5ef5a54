"""What is decided about a model before it loads. Only the checks that need diffusers import it."""

import torch

from ...options.declarations import LoadOptions
from ...options.spelling import OptionError, spell
from ...planning.deployment import ModelCost
from ...wan.fusion import check_triton
from ...weights.checkpoint import Checkpoint
from ..base import Family, LoadConfig
from ..checker import RequestChecker
from . import quirks


def check_options(family: Family, options: LoadOptions, checkpoint: Checkpoint) -> None:
    """Refuse, by name, each option that this model would not honour."""
    refuse_options(family, options, checkpoint.pipeline_name)
    if options.fuse_norms:
        check_triton(spell("fuse_norms"))
    if options.vae_tiling:
        _check_tiling(checkpoint)
    if options.step_cache is not None:
        _check_step_cache(checkpoint, options.step_cache)


def refuse_options(family: Family, options: LoadOptions, pipeline_name: str) -> None:
    for option, reason in family.refused_options.items():
        if getattr(options, option):
            raise OptionError(option, f"does not apply to a {pipeline_name}: {reason}")


def request_checker(config: LoadConfig) -> RequestChecker:
    cfg_parallel = config.options.enable_cfg_parallel
    if config.family.rules is not None:
        return RequestChecker(config.family.rules(config.checkpoint), cfg_parallel)
    from .rules import PipelineRules

    return RequestChecker(PipelineRules(config), cfg_parallel)


def model_cost(family: Family, checkpoint: Checkpoint) -> ModelCost:
    if family.cost is not None:
        return family.cost(checkpoint)
    from .sizing import traced_model

    banded_vae = None if family.vae_cost is None else family.vae_cost(checkpoint)
    return traced_model(checkpoint, family.dtype_of("vae", torch.bfloat16), banded_vae)


def _check_tiling(checkpoint: Checkpoint) -> None:
    from ...weights import components

    vae = components.empty_model(checkpoint, "vae") if "vae" in checkpoint.components else None
    if not hasattr(vae, "use_tiling"):
        raise OptionError("vae_tiling", f"needs a VAE that can run in tiles, and {checkpoint.pipeline_name} has none")


def _check_step_cache(checkpoint: Checkpoint, threshold: float) -> None:
    from ...weights import components, placement
    from .. import step_cache

    name = str(checkpoint.pipeline_name)
    if quirks.of(name).changes_tokens_between_blocks:
        raise OptionError("step_cache", f"cannot skip blocks in {name}, which adds its control between them")
    for denoiser in checkpoint.denoisers:
        model = components.empty_model(checkpoint, denoiser)
        if len(placement.repeated_blocks(model)) == 1:
            raise OptionError("step_cache", "skips all blocks but the first, and this model has only one")
        step_cache.enable(model, threshold)
