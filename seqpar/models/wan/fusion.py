"""Run Wan's RMSNorm with RoPE, and its LayerNorm with modulation, as one Triton kernel each.

The blocks keep their own `forward`: the norm modules answer differently, and only in eager inference.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from seqpar_kernels.errors import UsageError
from seqpar_kernels.operators import interpreted
from seqpar_kernels.optional import require

from .. import swap


def check_triton(option: str) -> None:
    if not (torch.cuda.is_available() or interpreted()):
        raise UsageError(f"{option} needs a GPU, or TRITON_INTERPRET=1")
    try:
        require("triton")
    except ImportError as error:
        raise UsageError(f"{option} needs Triton: {error}") from None


class FusedNorms:
    def __init__(self, model: Any) -> None:
        if not any(cls.__name__ == "WanTransformer3DModel" for cls in type(model).__mro__):
            raise UsageError(f"fuse_norms is for Wan's transformer, not {type(model).__name__}")
        check_triton("fuse_norms")
        self.model, self.enabled = model, True
        self._rope: tuple[Tensor, Tensor] | None = None
        self._hooks: list[Any] = []

    def attach(self) -> None:
        for block in self.model.blocks:
            self._hooks.append(block.attn1.register_forward_pre_hook(self._take_rope))
            for norm in (block.attn1.norm_q, block.attn1.norm_k):
                swap.attach(norm, self._rms_norm)
            for norm in (block.norm1, block.norm3):
                swap.attach(norm, self._layer_norm)

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for block in self.model.blocks:
            for norm in (block.attn1.norm_q, block.attn1.norm_k, block.norm1, block.norm3):
                swap.detach(norm)

    def _applies(self, x: Tensor) -> bool:
        eager = not (torch.compiler.is_compiling() or torch.is_grad_enabled())
        return eager and self.enabled and x.dtype != torch.float64 and (x.is_cuda or interpreted())

    def _take_rope(self, attention: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Withhold the RoPE tables from the stock processor, whose next steps after the norms would apply them."""
        if torch.compiler.is_compiling():
            return None
        stock = type(attention.processor).__name__ == "WanAttnProcessor" and len(args) == 4
        fuse = stock and self._applies(args[0]) and attention.norm_q.weight.device == args[0].device
        self._rope = args[3] if fuse else None
        return (*args[:3], None) if fuse else None

    def _rms_norm(self, norm: Any, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling() or self._rope is None:
            return forward(*args, **kwargs)
        return require("seqpar_kernels.triton_ops.norms").rms_norm_rope(args[0], norm.weight, norm.eps, *self._rope)

    def _layer_norm(self, norm: Any, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _Modulated(args[0], norm) if self._applies(args[0]) else forward(*args, **kwargs)


class _Modulated:
    """Collects the block's `(norm(x) * gain + shift).type_as(x)`, and runs it at the last step."""

    def __init__(self, x: Tensor, norm: nn.LayerNorm) -> None:
        self._x, self._eps = x, norm.eps

    def __mul__(self, gain: Tensor) -> "_Modulated":
        self._gain = gain
        return self

    def __add__(self, shift: Tensor) -> "_Modulated":
        self._shift = shift
        return self

    def type_as(self, other: Tensor) -> Tensor:
        fused = require("seqpar_kernels.triton_ops.norms").layer_norm_modulate
        return fused(self._x, self._gain, self._shift, self._eps, other.dtype)
