"""Whether a VAE is still as diffusers built it, so that seqpar may run its layers itself, or skip them."""

import inspect
from typing import Any

import torch
from torch import nn

from ... import diffusers_private, torch_private
from ...models import origins
from ...models.adapters import swap

_LIBRARIES = ("diffusers.models", "torch.nn.modules")
_PROFILERS = ("torch.utils.module_tracker",)  # their hooks only watch, and should see what would run without them


def stock_class(vae: Any) -> Any:
    return next(cls for cls in type(vae).__mro__ if cls.__name__ == "AutoencoderKLWan")


def without_data(vae: Any) -> Any:
    """A VAE with the same config and dtypes, as diffusers builds it, on the meta device."""
    cls = stock_class(vae)
    arguments = inspect.signature(cls.__init__).parameters  # a published config has others, which diffusers warns of
    with torch.device("meta"):
        empty = cls(**{name: value for name, value in vae.config.items() if name in arguments}).eval()
    for name, module in empty.named_children():
        module.to(next(getattr(vae, name).parameters(), torch.empty(0)).dtype)
    return empty


def outline(coder: nn.Module) -> list[tuple[object, ...]]:
    """The name, class and settings of each layer of an encoder or decoder."""
    return [(path, swap.original(type(layer)), layer.extra_repr()) for path, layer in coder.named_modules()]


def is_unmodified(vae: Any, coder: nn.Module, stock_outline: list[tuple[object, ...]]) -> bool:
    """A hook, an offloaded or compiled layer, or code of the user's own needs every layer to be called, every time."""
    global_hooks = (hook for hooks in torch_private.global_hooks() for hook in hooks.values())
    if not all(origins.is_library(hook, _PROFILERS) for hook in global_hooks):
        return False
    if not diffusers_private.has_vae_stages_of(vae, stock_class(vae)):
        return False
    return outline(coder) == stock_outline and all(map(_is_called_plainly, coder.modules()))


def _is_called_plainly(layer: nn.Module) -> bool:
    if "forward" in vars(layer) or any(torch_private.hooks_of(layer)) or torch_private.is_compiled(layer):
        return False
    if isinstance(layer, nn.Dropout) and layer.training and layer.p:
        return False
    return origins.is_library(swap.original(type(layer)).forward, _LIBRARIES)  # type: ignore[attr-defined]
