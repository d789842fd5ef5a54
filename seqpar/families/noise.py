"""Make all of a request's noise follow from its seed, on any mesh."""

import functools
import inspect
from typing import Any

import torch


def seeded_generator(scheduler: Any, seed: int) -> torch.Generator:
    """The generator to call the pipeline with. It is on the host, so its noise is the same on any GPU.

    Pipelines draw the first noise from it, but most let a stochastic scheduler use each rank's global generator, and
    some schedulers ignore a generator that they are given. So `scheduler.step` is also patched to follow the seed.
    """
    generator, step_seeds = torch.Generator().manual_seed(seed), torch.Generator().manual_seed(seed)
    step = scheduler.step
    extra = {"generator": generator} if "generator" in inspect.signature(step).parameters else {}

    @functools.wraps(step)
    def seeded(model_output: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        device, step_seed = model_output.device, int(torch.randint(2**62, (), generator=step_seeds, device="cpu"))
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.cuda.manual_seed(step_seed) if device.type == "cuda" else torch.default_generator.manual_seed(
                step_seed
            )
            return step(model_output, *args, **extra | kwargs)

    scheduler.step = seeded
    return generator
