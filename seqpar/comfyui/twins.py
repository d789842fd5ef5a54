"""A copy of the model for each further GPU, with the same LoRAs, and the refusal of what cannot be copied.

ComfyUI calls its handle on a model a patcher. Clones of one share the model, and each has its own list of changes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .. import torch_private
from . import hooks

_SLOT = "_seqpar_twins"
_DENOISER = "diffusion_model"
_SET_BY_LOADING = ("_", "comfy_", "prev_comfy_")
_PLAIN = (bool, int, float, str, torch.dtype, type(None))


@dataclass
class ModelCache:
    """What lasts as long as one loaded model. It is that model's attribute, since the twins may refer back to it."""

    twins: dict[object, Any] = field(default_factory=dict)
    # The clone of each twin that was loaded last. ComfyUI needs its LoRAs when it offloads some of that copy later.
    latest: dict[object, Any] = field(default_factory=dict)
    comparisons: dict[object, str] = field(default_factory=dict)  # the outcome for each kind of call

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModelCache":
        return ModelCache()


def cache_for(patcher: Any) -> ModelCache:
    return vars(patcher.model).setdefault(_SLOT, ModelCache())


def check_mirrorable(patcher: Any) -> None:
    """Refuse each change that would reach only the first GPU's model."""
    if getattr(patcher, "cached_patcher_init", None) is None:
        raise hooks.refusal("its loader does not say how to load it a second time, as ComfyUI's own loaders do")
    for name, injections in patcher.injections.items():
        if injections:
            raise hooks.refusal(f"it has the injection {name!r}, as a bypass LoRA has, which changes only one copy")
    if patcher.hook_patches or patcher.forced_hooks:
        raise hooks.refusal("it has a hook LoRA, which changes the weights of only one copy")
    if patcher.weight_wrapper_patches:
        raise hooks.refusal(f"it has a wrapper around {min(patcher.weight_wrapper_patches)}, as training adds")
    if patcher.additional_models.get("multigpu"):
        raise hooks.refusal("MultiGPU CFG Split uses the other GPUs already")
    if "torch.compile" in patcher.wrappers.get(hooks.find("APPLY_MODEL"), {}):
        raise hooks.refusal("TorchCompileModel compiles only one copy")
    for name, value in patcher.object_patches.items():
        if name.partition(".")[0] == _DENOISER and not isinstance(value, _PLAIN):
            raise hooks.refusal(f"{name} is replaced by a {type(value).__name__}, which belongs to one copy")


def clones_for(patcher: Any, devices: Sequence[torch.device]) -> list[Any]:
    """A patcher for each device but the first, with this one's changes, on that device's copy of the model."""
    cache = cache_for(patcher)
    bare = _only_the_denoiser(patcher)
    clones = []
    for rank, device in enumerate(devices[1:], 1):
        key = device if device.type == "cuda" else rank, type(patcher)
        if (twin := cache.twins.get(key)) is None:
            twin = cache.twins[key] = bare.deepclone_multigpu(new_load_device=device)
            twin.parent, twin.patches = None, {}
        clone = cache.latest[key] = bare.clone(model_override=twin.get_clone_model_override())
        clone.load_device, clone.hook_backup = device, twin.hook_backup
        clone.parent = twin  # ComfyUI hands a loaded model to the parent of a patcher that is freed
        clones.append(clone)
    return clones


def _only_the_denoiser(patcher: Any) -> Any:
    """A clone without the objects that run outside the denoiser, which loading it would move to another GPU."""
    bare = patcher.clone()
    bare.model_options = {"transformer_options": {}}
    bare.additional_models = {}
    bare.object_patches = {name: value for name, value in patcher.object_patches.items() if isinstance(value, _PLAIN)}
    return bare


def check_alike(models: Sequence[nn.Module]) -> None:
    """Refuse a layer that some node has replaced or hooked directly, which has changed the first copy alone."""
    first, second = (dict(model.named_modules()) for model in models[:2])
    for path, module in first.items():
        name, twin = path or "the denoiser", second.get(path)
        if type(module).__qualname__ != type(twin).__qualname__:
            raise hooks.refusal(f"{name} has been replaced by a {type(module).__name__}, in only one copy")
        if _hook_count(module) != _hook_count(twin):
            raise hooks.refusal(f"{name} has a module hook, in only one copy")
        if replaced := _replaced_methods(module) - _replaced_methods(twin):
            raise hooks.refusal(f"the {min(replaced)} of {name} has been replaced, in only one copy")
    if removed := second.keys() - first.keys():
        raise hooks.refusal(f"{min(removed)} has been removed, from only one copy")


def differing_attributes(models: Sequence[nn.Module]) -> frozenset[object]:
    """The plain attributes that only the first copy has. A node may have set them, so they call for a comparison."""
    first, second = (
        {
            (path, name, value)
            for path, module in model.named_modules()
            for name, value in vars(module).items()
            if isinstance(value, _PLAIN) and not name.startswith(_SET_BY_LOADING)
        }
        for model in models[:2]
    )
    return frozenset(first - second)


def _replaced_methods(module: Any) -> set[str]:
    """Undoing a replacement may leave the class's own method on the instance."""
    own = ((name, value) for name, value in vars(module).items() if callable(value) and hasattr(type(module), name))
    return {name for name, value in own if getattr(value, "__func__", None) is not getattr(type(module), name)}


def _hook_count(module: Any) -> int:
    """seqpar's own hooks are marked as token-wise, and are on every copy or on none."""
    every = (hook for kind in torch_private.hooks_of(module) for hook in kind.values())
    return sum(not getattr(hook, "tokenwise", False) for hook in every)
