"""One seed for all of a job's noise, on any mesh."""

import functools
import inspect
from typing import Any

import torch


def seed(scheduler: Any, number: int) -> torch.Generator:
    """The generator to call the pipeline with: the host's, so its noise is the same on any GPU.

    Pipelines draw the first noise from it, but most leave a stochastic `scheduler` to each rank's own global generator,
    and some schedulers ignore a generator that they are given. This one's steps now draw from the seed either way.
    """
    generator, seeds, step = (
        torch.Generator().manual_seed(number),
        torch.Generator().manual_seed(number),
        scheduler.step,
    )
    own = {"generator": generator} if "generator" in inspect.signature(step).parameters else {}

    @functools.wraps(step)
    def seeded(model_output: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        device, drawn = model_output.device, int(torch.randint(2**62, (), generator=seeds, device="cpu"))
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.cuda.manual_seed(drawn) if device.type == "cuda" else torch.default_generator.manual_seed(drawn)
            return step(model_output, *args, **own | kwargs)

    scheduler.step = seeded
    return generator
