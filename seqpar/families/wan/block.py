"""Wan's block and its attention, written with fused operators so that one pass over the tokens separates two matmuls.

Every linear layer is still called as a module, so LoRAs, quantised layers and their hooks work. The norms and the
activation are not called, which `fusion.py` allows only while they are unmodified.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import seqpar_kernels.fused.norms  # noqa: F401 (defines the operators)

ops = torch.ops.seqpar
Rope = tuple[Tensor, Tensor]


def block(self: Any, x: Tensor, text: Tensor, temb: Tensor, rope: Rope, plain_feed_forward: bool) -> Tensor:
    """The fused form of `WanTransformerBlock.forward`.

    `plain_feed_forward` also fuses its first linear layer with GELU.
    """
    # TI2V has a timestep for each token, while the other models have one for all tokens.
    terms = self.scale_shift_table + (temb if temb.ndim == 4 else temb.unsqueeze(1))
    shift, scale, gate, ff_shift, ff_scale, ff_gate = terms.float().unbind(2)

    normed = ops.layer_norm_modulate(x, 1 + scale, shift, self.norm1.eps)
    update = self.attn1(normed, None, None, rope)
    x, normed = ops.residual_norm(x, update, gate, self.norm2.weight, self.norm2.bias, self.norm2.eps)
    update = self.attn2(normed, text, None, None)
    x, normed = ops.residual_norm(x, update, None, 1 + ff_scale, ff_shift, self.norm3.eps)
    del update  # free it now, because the feed-forward is the block's memory peak
    if not plain_feed_forward:
        return ops.gated_residual(x, self.ffn(normed), ff_gate)
    first, dropout, second = self.ffn.net
    return ops.gated_residual(x, second(dropout(ops.linear_gelu(normed, first.proj.weight, first.proj.bias))), ff_gate)


def attention(self: Any, x: Tensor, text: Tensor | None, rope: Rope | None) -> Tensor:
    """The fused form of `WanAttention.forward`. It is self-attention if `text` is None."""
    source, tables = x if text is None else text, rope or (None, None)
    if not self.fused_projections:
        q, k, v = self.to_q(x), self.to_k(source), self.to_v(source)
    elif self.is_cross_attention:
        q, (k, v) = self.to_q(x), self.to_kv(source).chunk(2, dim=2)
    else:
        q, k, v = self.to_qkv(x).chunk(3, dim=2)
    q = ops.rms_norm_rope(q, self.norm_q.weight, self.norm_q.eps, *tables)
    k = ops.rms_norm_rope(k, self.norm_k.weight, self.norm_k.eps, *tables)
    out = F.scaled_dot_product_attention(*(t.unflatten(2, (self.heads, -1)).transpose(1, 2) for t in (q, k, v)))
    del q, k, v
    return self.to_out[1](self.to_out[0](out.transpose(1, 2).flatten(2)))
