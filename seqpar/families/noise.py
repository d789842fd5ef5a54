"""Make all of a request's randomness follow from its seed, on any mesh."""

import contextlib
import functools
import inspect
import random
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def seeded_generator(scheduler: Any, seed: int) -> torch.Generator:
    """The generator to call the pipeline with. It is on the host, so its noise is the same on any GPU.

    Pipelines draw the first noise from it, but most let a stochastic scheduler use each rank's global generator, and
    some schedulers ignore a generator that they are given. So the scheduler's `step` is also made to follow the seed.
    The new `step` is a bound method, so a deep copy of the scheduler gets one that is bound to the copy.
    """
    generator = torch.Generator().manual_seed(seed)
    step_seeds = torch.Generator().manual_seed(seed)
    if (step := getattr(type(scheduler), "step", None)) is None:
        return generator
    signature = inspect.signature(step)

    @functools.wraps(step)
    def seeded(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        extra = {"generator": generator} if "generator" in signature.parameters.keys() - given.keys() else {}
        device = next((x.device for x in given.values() if isinstance(x, torch.Tensor)), generator.device)
        with _seeded_torch(int(torch.randint(2**62, (), generator=step_seeds, device="cpu")), device):
            return step(*args, **kwargs, **extra)

    scheduler.step = types.MethodType(seeded, scheduler)
    return generator


@contextlib.contextmanager
def seeded_globals(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators for a while. Prompt rewriters draw from those, and so do many VAEs' encoders."""
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        with _seeded_torch(seed, device):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


@contextlib.contextmanager
def _seeded_torch(seed: int, device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        yield
