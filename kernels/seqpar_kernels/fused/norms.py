"""Fused operators for the norms and residuals between a DiT block's matmuls. They are for inference only.

x and update are (batch, tokens, width). gate, gain and shift broadcast against x. Sums are computed in float32. Call
the operators as `torch.ops.seqpar.<name>`; the functions here are their plain torch implementations.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..optional import missing_operator
from .linear import empty_fp8, round_to_fp8
from .operators import KernelWithFallback, define_op, seeded_randn

_SAMPLE_TOKENS = 5


def rms_norm_rope(x: Tensor, weight: Tensor, eps: float, cos: Tensor | None, sin: Tensor | None) -> Tensor:
    """Apply RMSNorm across all heads, then RoPE to neighbouring columns. cos and sin are (1, tokens, 1, head_dim)."""
    normed = F.rms_norm(x.float(), x.shape[2:], weight.float(), eps).to(x.dtype).contiguous()
    if cos is None or sin is None:
        return normed
    even, odd = normed.unflatten(2, (-1, cos.shape[3] // 2, 2)).unbind(4)
    cos, sin = cos[..., 0::2].float(), sin[..., 1::2].float()
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], 4).to(x.dtype).flatten(2)


def layer_norm_modulate(x: Tensor, gain: Tensor, shift: Tensor, eps: float) -> Tensor:
    return (F.layer_norm(x.float(), x.shape[2:], eps=eps) * gain + shift).to(x.dtype).contiguous()


def gated_residual(x: Tensor, update: Tensor, gate: Tensor | None) -> Tensor:
    return (x.float() + (update if gate is None else update.float() * gate)).to(x.dtype).contiguous()


def residual_norm(
    x: Tensor, update: Tensor, gate: Tensor | None, gain: Tensor, shift: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Return the gated residual sum and its modulated layer norm."""
    total = gated_residual(x, update, gate)
    return total, layer_norm_modulate(total, gain, shift, eps)


def layer_norm_modulate_fp8(x: Tensor, gain: Tensor, shift: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return the codes and scales of `layer_norm_modulate`, whose 16-bit result the kernel never writes."""
    return round_to_fp8(layer_norm_modulate(x, gain, shift, eps), False)


def residual_norm_fp8(
    x: Tensor, update: Tensor, gate: Tensor | None, gain: Tensor, shift: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gated residual sum, and the codes and scales of its modulated layer norm."""
    total, normed = residual_norm(x, update, gate, gain, shift, eps)
    return total, *round_to_fp8(normed, False)


def _sample(*args: Any) -> tuple[Any, ...]:
    """Make small random arguments like `args`, for a kernel's self-test."""

    def small(x: Tensor, seed: int) -> Tensor:
        shape = (1, min(x.shape[1], _SAMPLE_TOKENS), *x.shape[2:]) if x.ndim > 2 else x.shape
        return seeded_randn(x, *shape, seed=seed)

    return tuple(small(x, seed) if isinstance(x, Tensor) else x for seed, x in enumerate(args))


def _one(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


for _plain, _schema, _fake in (
    (rms_norm_rope, "(Tensor x, Tensor weight, float eps, Tensor? cos, Tensor? sin) -> Tensor", _one),
    (layer_norm_modulate, "(Tensor x, Tensor gain, Tensor shift, float eps) -> Tensor", _one),
    (gated_residual, "(Tensor x, Tensor update, Tensor? gate) -> Tensor", _one),
    (
        residual_norm,
        "(Tensor x, Tensor update, Tensor? gate, Tensor gain, Tensor shift, float eps) -> (Tensor, Tensor)",
        lambda x, *_: (_one(x), _one(x)),
    ),
    (layer_norm_modulate_fp8, "(Tensor x, Tensor gain, Tensor shift, float eps) -> (Tensor, Tensor)", empty_fp8),
    (
        residual_norm_fp8,
        "(Tensor x, Tensor update, Tensor? gate, Tensor gain, Tensor shift, float eps) -> (Tensor, Tensor, Tensor)",
        lambda x, *_: (_one(x), *empty_fp8(x)),
    ),
):
    define_op(_plain.__name__ + _schema, KernelWithFallback("norms", _plain, _sample), _fake)


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Apply a linear layer and the tanh approximation of GELU, which cuBLAS fuses into the matmul.

    On a CPU the fused operator computes the exact GELU instead, so it is not used there.
    """
    if not x.is_cuda or missing_operator("_addmm_activation"):
        return F.gelu(F.linear(x, weight, bias), approximate="tanh")
    return torch.ops.aten._addmm_activation(bias, x.flatten(0, 1), weight.T, use_gelu=True).unflatten(0, x.shape[:2])


define_op(
    "linear_gelu(Tensor x, Tensor weight, Tensor bias) -> Tensor",
    linear_gelu,
    lambda x, weight, _: x.new_empty(*x.shape[:2], len(weight)),
)
