"""Replace the `forward` of Wan's blocks and attention with the fused functions of `block.py`, where they are
equivalent.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from seqpar_kernels.errors import UsageError
from seqpar_kernels.fused import operators
from seqpar_kernels.optional import require

from ... import torch_private
from ...models import origins
from ...models.adapters import diffusers_compat
from . import block

Forward = Callable[..., Tensor]


def check_triton(option: str) -> None:
    """Refuse `option` by name unless Triton kernels can run here."""
    if not (torch.cuda.is_available() or operators.interpreted()):
        raise UsageError(f"{option} needs a GPU, or TRITON_INTERPRET=1")
    try:
        require("triton")
    except ImportError as error:
        raise UsageError(f"{option} needs Triton: {error}") from None


class FusedNorms:
    """Installs and removes the fused `forward`s of one Wan transformer. Each call checks again that fusing is safe."""

    def __init__(self, model: Any) -> None:
        check_triton("fuse_norms")
        self.model, self.enabled = model, True
        self._replaced: list[tuple[nn.Module, Forward]] = []

    def explain(self) -> str:
        return ""

    def attach(self) -> None:
        self.enabled = True
        for module in self.model.modules():
            fused = {"WanTransformerBlock": _block, "WanAttention": _attention}.get(type(module).__name__)
            holder, name = diffusers_compat.innermost_forward(module)
            if fused is not None and getattr(getattr(holder, name), "__func__", None) is type(module).forward:
                ours = functools.update_wrapper(functools.partial(fused, self, module), module.forward)
                setattr(holder, name, ours)
                self._replaced.append((module, ours))

    def detach(self) -> None:
        self.enabled = False  # this disables any `forward` that other code has since wrapped, and that we cannot remove
        for module, ours in self._replaced:
            holder, name = diffusers_compat.innermost_forward(module)
            if getattr(holder, name) is not ours:
                continue
            if holder is module and name == "forward":
                del module.forward
            else:
                setattr(holder, name, type(module).forward.__get__(module))
        self._replaced = []

    def applies(self, module: nn.Module, x: Tensor) -> bool:
        """Return whether to fuse this call. Only eager inference is fused, since the compiler makes its own fusions."""
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.is_autocast_enabled(x.device.type):
            return False
        runs = operators.triton_supports(x) or (operators.interpreted() and x.dtype != torch.float64)
        return self.enabled and runs and _is_stock(type(module).forward) and not any(torch_private.global_hooks())


def _block(fusion: FusedNorms, self: Any, *args: Any, **kwargs: Any) -> Tensor:
    if not torch.compiler.is_compiling() and len(args) == 4 and not kwargs and fusion.applies(self, args[0]):
        x, text, temb, rope = args
        if all(_is_plain(norm, "FP32LayerNorm", x) for norm in (self.norm1, self.norm2, self.norm3)) and (
            self.norm1.weight is None and self.norm2.bias is not None and self.norm3.weight is None
        ):
            return block.block(self, x, text, temb, rope, _is_plain_feed_forward(self.ffn, x))
    return type(self).forward(self, *args, **kwargs)


def _attention(fusion: FusedNorms, self: Any, *args: Any, **kwargs: Any) -> Tensor:
    if not torch.compiler.is_compiling() and len(args) == 4 and not kwargs and fusion.applies(self, args[0]):
        (x, text, mask, rope), processor = args, type(self.processor)
        stock = processor.__name__ == "WanAttnProcessor" and _is_stock(processor.__call__)
        norms = all(_is_plain(n, "RMSNorm", x) and n.weight is not None and n.eps for n in (self.norm_q, self.norm_k))
        if stock and norms and mask is None and self.add_k_proj is None:  # Wan2.1's I2V attends to an image too
            return block.attention(self, x, text, rope)
    return type(self).forward(self, *args, **kwargs)


def _is_plain_feed_forward(ffn: Any, x: Tensor) -> bool:
    if not (_is_plain(ffn, "FeedForward", x) and len(ffn.net) == 3 and _is_plain(ffn.net[0], "GELU", x)):
        return False
    gelu = ffn.net[0]
    return gelu.approximate == "tanh" and _is_plain(gelu.proj, "Linear", x) and gelu.proj.bias is not None


def _is_plain(layer: nn.Module, name: str, x: Tensor) -> bool:
    """Return whether the layer is unmodified, has no hooks and has its weights on this device, so that its call can be
    skipped.
    """
    cls = type(layer)
    if cls.__name__ != name or not _is_stock(cls.forward) or "forward" in vars(layer):
        return False
    weights = torch_private.own_parameters(layer)
    ordinary = all(type(w) is nn.Parameter or torch_private.is_tracing_subclass(type(w)) for w in weights)
    return ordinary and all(w.device == x.device for w in weights) and not any(torch_private.hooks_of(layer))


@functools.lru_cache(maxsize=64)
def _is_stock(function: Any) -> bool:
    return origins.is_library(function, ("diffusers.models", "torch.nn.modules"))
