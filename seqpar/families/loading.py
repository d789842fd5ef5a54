"""What every runner does with its denoisers: load them, and prepare them for each request."""

from collections.abc import Callable

import torch

from ..logs import StageLog
from ..planning.fitting import MemoryPlan
from ..weights.denoisers import Denoisers
from .base import CheckedRequest, LoadConfig
from .step_cache import StepCache


def load_denoisers(config: LoadConfig, device: torch.device, log: StageLog) -> tuple[Denoisers, StepCache | None]:
    options = config.options
    denoisers = Denoisers(config.checkpoint, options, config.loras, config.placement, device, config.dtype, log)
    cache = None if options.step_cache is None else StepCache(denoisers.models.values(), options.step_cache)
    if options.enable_torch_compile:
        denoisers.compile()
    return denoisers, cache


def prepare_denoisers(
    denoisers: Denoisers, request: CheckedRequest, plan: MemoryPlan | None, unwrap: Callable[[], None]
) -> None:
    """Set the request's LoRAs and the plan's placement. If either changes, `unwrap` first undoes `parallelize`."""
    placement = denoisers.placement if plan is None else plan.placement
    if denoisers.needs_update(request.loras, placement):
        unwrap()
        denoisers.update(request.loras, placement)


def describe_plan(plan: MemoryPlan) -> str:
    return f"memory: {plan.describe()}; modelled to take {plan.describe_memory()}"
