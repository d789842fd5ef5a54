"""Wan's block and its attention, written with fused operators so that one pass over the tokens separates two matmuls.

Every linear layer is still called as a module, so LoRAs, quantised layers and their hooks work. The norms and the
activation are not called, which `fusion.py` allows only while they are unmodified. A layer that multiplies in fp8 gets
its input already rounded, by the kernel that makes that input.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import seqpar_kernels.fused.norms  # noqa: F401 (defines the operators)
from seqpar_kernels.fused.linear import Fp8Input

from .. import torch_private

ops = torch.ops.seqpar
Rope = tuple[Tensor, Tensor]


class Fusions(NamedTuple):
    """What one call of a block may fuse beyond its norms."""

    # Whether the norm before each of the three sublayers writes fp8 codes, in place of its 16-bit result.
    fp8_self_attention: bool
    fp8_cross_attention: bool
    fp8_feed_forward: bool
    # The linear layer of the feed-forward whose kernel applies GELU. With None, the feed-forward is called as it is.
    gelu_in: Literal["first", "second"] | None


def block(self: Any, x: Tensor, text: Tensor, temb: Tensor, rope: Rope, fusions: Fusions) -> Tensor:
    """The fused form of `WanTransformerBlock.forward`."""
    # TI2V has a timestep for each token, while the other models have one for all tokens.
    terms = self.scale_shift_table + (temb if temb.ndim == 4 else temb.unsqueeze(1))
    shift, scale, gate, ff_shift, ff_scale, ff_gate = terms.float().unbind(2)

    normed = _norm(x, 1 + scale, shift, self.norm1.eps, to_fp8=fusions.fp8_self_attention)
    update = self.attn1(normed, None, None, rope)
    norm = self.norm2
    x, normed = _add_and_norm(x, update, gate, norm.weight, norm.bias, norm.eps, to_fp8=fusions.fp8_cross_attention)
    update = self.attn2(normed, text, None, None)
    x, normed = _add_and_norm(x, update, None, 1 + ff_scale, ff_shift, self.norm3.eps, to_fp8=fusions.fp8_feed_forward)
    del update  # free it now, because the feed-forward is the block's memory peak
    return ops.gated_residual(x, _feed_forward(self.ffn, normed, fusions.gelu_in), ff_gate)


def _norm(*arguments: object, to_fp8: bool) -> Tensor | Fp8Input:
    if to_fp8:
        return Fp8Input(*ops.layer_norm_modulate_fp8(*arguments))
    return ops.layer_norm_modulate(*arguments)


def _add_and_norm(*arguments: object, to_fp8: bool) -> tuple[Tensor, Tensor | Fp8Input]:
    if to_fp8:
        total, codes, scales = ops.residual_norm_fp8(*arguments)
        return total, Fp8Input(codes, scales)
    return ops.residual_norm(*arguments)


def _feed_forward(ffn: Any, x: Tensor | Fp8Input, gelu_in: str | None) -> Tensor:
    if gelu_in is None:
        return ffn(x)
    first, dropout, second = ffn.net
    if gelu_in == "first":
        return second(dropout(ops.linear_gelu(x, first.proj.weight, first.proj.bias)))
    return second(first.proj(x), gelu=True)


def projections(attention: Any) -> tuple[list[nn.Module], list[nn.Module]]:
    """The linear layers that read an attention's own input, and those that read the text."""
    if attention.is_cross_attention:
        return [attention.to_q], [attention.to_kv] if attention.fused_projections else [attention.to_k, attention.to_v]
    return [attention.to_qkv] if attention.fused_projections else [attention.to_q, attention.to_k, attention.to_v], []


def takes_fp8_input(layer: nn.Module) -> bool:
    """A hook would expect a tensor."""
    return getattr(layer, "takes_fp8_input", False) and not any(torch_private.hooks_of(layer))


def _project(layers: Sequence[nn.Module], x: Tensor | Fp8Input) -> list[Tensor]:
    """Apply each layer to `x`. Those that multiply in fp8 share one rounding of it."""
    if isinstance(x, Fp8Input) or not any(map(takes_fp8_input, layers)):
        return [layer(x) for layer in layers]
    codes, scales = ops.round_to_fp8(x, False)
    return [layer(Fp8Input(codes, scales, x) if takes_fp8_input(layer) else x) for layer in layers]


def attention(self: Any, x: Tensor | Fp8Input, text: Tensor | None, rope: Rope | None) -> Tensor:
    """The fused form of `WanAttention.forward`. It is self-attention if `text` is None."""
    of_input, of_text = projections(self)
    results = _project(of_input, x) + ([] if text is None else _project(of_text, text))
    if self.fused_projections:
        results[-1:] = results[-1].chunk(4 - len(results), dim=2)
    q, k, v = results
    del results
    tables = rope or (None, None)
    q = ops.rms_norm_rope(q, self.norm_q.weight, self.norm_q.eps, *tables)
    k = ops.rms_norm_rope(k, self.norm_k.weight, self.norm_k.eps, *tables)
    out = F.scaled_dot_product_attention(*(t.unflatten(2, (self.heads, -1)).transpose(1, 2) for t in (q, k, v)))
    del q, k, v
    return self.to_out[1](self.to_out[0](out.transpose(1, 2).flatten(2)))
