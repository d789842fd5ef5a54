"""Refuse a model that computes on another rank's GPU, before any rank starts on the call."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from seqpar_kernels.errors import UsageError

from ... import diffusers_private
from ...torch_private import pytree
from ..modules import ModuleIndex


def check_own_gpu(name: str, device: torch.device, modules: ModuleIndex, inputs: Any) -> None:
    """Raise if the model computes on a GPU other than `device`, which is this rank's.

    Call this inside `agree`, so that the ranks that are on the right GPU raise too.
    """
    if device.type != "cuda":
        return
    other = None
    for found in _devices(modules, inputs):
        if found.type == "cuda":
            if found.index in (None, device.index):
                return
            other = found
    if other is not None:
        raise UsageError(
            f"{name} computes on {other}, but this rank's GPU is {device}. Move it with .to(mesh.device), and give "
            "offloading that device too, as in pipe.enable_model_cpu_offload(device=mesh.device)"
        )


def _devices(modules: ModuleIndex, inputs: Any) -> Iterator[torch.device]:
    """Yield the devices that accelerate's hooks will move the weights and inputs to, or else those that they are on."""
    hooks = map(diffusers_private.accelerate_hook, modules.customized.values())
    targets = (getattr(x, "execution_device", None) for hook in hooks for x in getattr(hook, "hooks", [hook]))
    if moved_to := [torch.device(target) for target in targets if target is not None]:
        yield from moved_to
        return
    yield from (parameter.device for own in modules.parameters.values() for parameter in own)
    yield from (x.device for x in pytree.tree_leaves(inputs) if isinstance(x, Tensor))
