"""Run one call of a denoiser on its copies, with a thread for each GPU, and the tokens spread over them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..comm.threads import ThreadRanks
from ..mesh import of_threads
from ..models import parallelize
from ..models.follow import declarations
from . import arguments, hooks

Arguments = dict[str, Any]
"""A call's `args` and `kwargs`, under those two keys."""
Method = Callable[..., Any]
"""A function of the denoiser's class, which takes one of the copies first."""

_threads_on = functools.cache(ThreadRanks)


class _Holder(nn.Module):
    """It is parallelized in place of the denoiser, which other branches of the graph share."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.training = False

    def forward(self, method: Method, arguments: Arguments) -> Any:
        return method(self.model, *arguments["args"], **arguments["kwargs"])


class SpreadModel:
    """The copies of one denoiser, for one run of a sampler. They must have been loaded."""

    def __init__(self, models: Sequence[nn.Module], devices: tuple[torch.device, ...], backend: str) -> None:
        self._devices = devices
        self._threads = _threads_on(devices)
        _declare_quantized_layers(models)
        holder = type(type(models[0]).__name__, (_Holder,), {})  # so that messages name the denoiser
        self._holders = [holder(model) for model in models]
        # ComfyUI merges a LoRA into the layers that fit a card, and adds it to the others as they run.
        self._handles = [
            parallelize(each, mesh, backend=backend, follow=True, check_weights=False)
            for each, mesh in zip(self._holders, of_threads(self._threads, ulysses=len(devices)))
        ]

    def call(self, method: Method, given: Arguments) -> Any:
        own = [given, *(arguments.copied_to(given, self._devices[0], device) for device in self._devices[1:])]
        before = torch.get_rng_state()
        results = self._threads.run(lambda rank: self._holders[rank](method, own[rank]))
        if not torch.equal(before, torch.get_rng_state()):
            raise hooks.refusal("it or a patch draws from the CPU's random generator, which all the threads share")
        arguments.check_nothing_kept(given)
        return results[0]

    def explain(self) -> str:
        return self._handles[0].explain()

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()


def _declare_quantized_layers(models: Sequence[nn.Module]) -> None:
    """Such a layer is given plain shards, so that it runs its own matmul, whichever path each card takes through it."""
    for model in models:
        for kind in {type(module) for module in model.modules() if _is_quantized(module)}:
            declarations.declare(kind, by_user=False)
    if (with_activation := getattr(hooks.find("ops"), "linear_input_act", None)) is not None:
        declarations.declare(with_activation, by_user=False)


def _is_quantized(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    if not (isinstance(weight, Tensor) and weight.ndim == 2 and hasattr(module, "in_features")):
        return False
    return hasattr(weight, "__tensor_flatten__") or weight.itemsize == 1
