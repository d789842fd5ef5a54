# mypy: allow-untyped-defs
"""Wan's two norm chains, each in one pass: RMSNorm with RoPE, and LayerNorm with modulation. Forward only."""

import torch
import triton
import triton.language as tl
from torch import Tensor


# fmt: off
@triton.jit
def rms_norm_rope_kernel(
    x, weight, cos, sin, out, x_batch, x_token, tokens, width, head_dim, eps, WIDTH: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)  # of (batch, tokens)
    columns = tl.arange(0, WIDTH)
    inside = columns < width
    values = tl.load(x + row // tokens * x_batch + row % tokens * x_token + columns, mask=inside, other=0.0)
    values = values.to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / width + eps)
    values *= tl.load(weight + columns, mask=inside, other=0.0).to(tl.float32)
    # Neighbouring columns rotate together. The tables are (tokens, head_dim), with each angle written twice.
    even, odd = tl.split(values.reshape(WIDTH // 2, 2))
    angles = row % tokens * head_dim + 2 * tl.arange(0, WIDTH // 2) % head_dim
    cosine, sine = tl.load(cos + angles).to(tl.float32), tl.load(sin + angles + 1).to(tl.float32)
    rotated = tl.join(even * cosine - odd * sine, even * sine + odd * cosine).reshape(WIDTH)
    tl.store(out + row * width + columns, rotated.to(out.dtype.element_ty), mask=inside)


@triton.jit
def layer_norm_modulate_kernel(
    x, gain, shift, out, gain_batch, gain_token, shift_batch, shift_token, tokens, width, eps, WIDTH: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)  # of (batch, tokens)
    batch, token = row // tokens, row % tokens
    columns = tl.arange(0, WIDTH)
    inside = columns < width
    values = tl.load(x + row * width + columns, mask=inside, other=0.0).to(tl.float32)
    values = tl.where(inside, values - tl.sum(values) / width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / width + eps)
    values *= tl.load(gain + batch * gain_batch + token * gain_token + columns, mask=inside).to(tl.float32)
    values += tl.load(shift + batch * shift_batch + token * shift_token + columns, mask=inside).to(tl.float32)
    tl.store(out + row * width + columns, values.to(out.dtype.element_ty), mask=inside)
# fmt: on


def _rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def rms_norm_rope(x: Tensor, weight: Tensor, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
    """x: (batch, tokens, heads * head_dim), normalised across heads. cos, sin: (1, tokens, 1, head_dim)."""
    batch, tokens, width = x.shape
    x, out, block = _rows(x), x.new_empty(x.shape), triton.next_power_of_2(width)
    sizes = (*x.stride()[:2], tokens, width, cos.shape[-1])
    with torch.cuda.device_of(x):
        rms_norm_rope_kernel[(batch * tokens,)](
            x, _rows(weight), cos.contiguous(), sin.contiguous(), out, *sizes, eps, WIDTH=block, num_warps=8
        )
    return out


def layer_norm_modulate(x: Tensor, gain: Tensor, shift: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """`layer_norm(x) * gain + shift` in float32, cast to `dtype`. All broadcast to (batch, tokens, width)."""
    batch, tokens, width = x.shape
    gain, shift = (_rows(term.expand(x.shape)) for term in (gain, shift))
    out, block = x.new_empty(x.shape, dtype=dtype), triton.next_power_of_2(width)
    strides = (*gain.stride()[:2], *shift.stride()[:2])
    with torch.cuda.device_of(x):
        layer_norm_modulate_kernel[(batch * tokens,)](
            x.contiguous(), gain, shift, out, *strides, tokens, width, eps, WIDTH=block, num_warps=8
        )
    return out
