# mypy: allow-untyped-defs
"""The kernels of the fused norms and of rounding to fp8, with one program for each token.

They round where the plain versions do.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..fused import linear, operators

FP8_MAX, MIN_AMAX = tl.constexpr(linear.FP8_MAX), tl.constexpr(linear.MIN_AMAX)
INTERPRETED = tl.constexpr(operators.interpreted())


@triton.jit
def _token(x, strides, tokens, columns, width):
    """Load this program's token from a tensor of (batch, tokens, width), in float32."""
    row = tl.program_id(0).to(tl.int64)
    start = x + row // tokens * strides[0] + row % tokens * strides[1]
    return tl.load(start + columns, mask=columns < width, other=0.0).to(tl.float32)


@triton.jit
def _rounded(values, like):
    return values.to(like.dtype.element_ty).to(tl.float32)


@triton.jit
def _store(out, values, columns, width):
    tl.store(out + tl.program_id(0).to(tl.int64) * width + columns, values.to(out.dtype.element_ty), columns < width)


@triton.jit
def _store_fp8(codes, scales, values, columns, width):
    """Round this program's token, whose `values` are zero past `width`."""
    largest = tl.maximum(tl.max(tl.abs(values)), MIN_AMAX)
    values *= FP8_MAX.value / largest
    if INTERPRETED:  # the interpreter's cast loses a carry into the exponent, so it is given rounded values
        bits = values.to(tl.int32, bitcast=True)
        values = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20 << 20).to(tl.float32, bitcast=True)
    _store(codes, values, columns, width)
    tl.store(scales + tl.program_id(0), largest / FP8_MAX)


# fmt: off
@triton.jit(do_not_specialize=["tokens"])
def round_to_fp8_kernel(
    x, x_strides, codes, scales, tokens, width: tl.constexpr, GELU: tl.constexpr, BLOCK: tl.constexpr,
):
    columns = tl.arange(0, BLOCK)
    values = _token(x, x_strides, tokens, columns, width)
    if GELU:  # x / 2 * (1 + tanh(u)) is x / (1 + exp(-2u)). The constant is 2 * sqrt(2 / pi) * log2(e).
        exponent = tl.minimum(-2.302208198144325 * values * (1.0 + 0.044715 * values * values), 126.0)
        values = _rounded(values / (1.0 + tl.exp2(exponent)), x)
    _store_fp8(codes, scales, values, columns, width)


@triton.jit(do_not_specialize=["tokens"])
def rms_norm_rope_kernel(
    x, x_strides, weight, cos, sin, out, tokens, eps, width: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr,
):
    columns = tl.arange(0, BLOCK)
    values = _token(x, x_strides, tokens, columns, width)
    values *= tl.rsqrt(tl.sum(values * values) / width + eps)
    values = _rounded(values * tl.load(weight + columns, mask=columns < width, other=0.0).to(tl.float32), out)
    if cos is not None:
        # Neighbouring columns rotate together. The tables are (tokens, HEAD_DIM), with each angle written twice.
        angles = (tl.program_id(0) % tokens).to(tl.int64) * HEAD_DIM
        if BLOCK % HEAD_DIM == 0:  # the angles are then loaded once for all heads
            pairs = values.reshape(BLOCK // HEAD_DIM, HEAD_DIM // 2, 2)
            angles += tl.arange(0, HEAD_DIM)
            cosines = tl.load(cos + angles).reshape(1, HEAD_DIM // 2, 2)
            sines = tl.load(sin + angles).reshape(1, HEAD_DIM // 2, 2)
        else:
            pairs = values.reshape(1, BLOCK // 2, 2)
            angles += columns % HEAD_DIM
            cosines = tl.load(cos + angles).reshape(1, BLOCK // 2, 2)
            sines = tl.load(sin + angles).reshape(1, BLOCK // 2, 2)
        even, odd = tl.split(pairs)
        cosine, _ = tl.split(cosines.to(tl.float32))
        _, sine = tl.split(sines.to(tl.float32))
        values = tl.join(even * cosine - odd * sine, even * sine + odd * cosine).reshape(BLOCK)
    _store(out, values, columns, width)


@triton.jit(do_not_specialize=["tokens"])
def residual_norm_kernel(
    x, x_strides, update, update_strides, gate, gate_strides, gain, gain_strides, shift, shift_strides,
    total, normed, scales, tokens, eps, width: tl.constexpr, BLOCK: tl.constexpr,
):
    """Compute total = x + update * gate and normed = layer_norm(total) * gain + shift, skipping terms that are None.

    With `scales`, `normed` gets fp8 codes.
    """
    columns = tl.arange(0, BLOCK)
    values = _token(x, x_strides, tokens, columns, width)
    if update is not None:
        change = _token(update, update_strides, tokens, columns, width)
        if gate is not None:
            change *= _token(gate, gate_strides, tokens, columns, width)
        values = _rounded(values + change, total)
        _store(total, values, columns, width)
    if normed is not None:
        values = tl.where(columns < width, values - tl.sum(values) / width, 0.0)
        values *= tl.rsqrt(tl.sum(values * values) / width + eps)
        values *= _token(gain, gain_strides, tokens, columns, width)
        values += _token(shift, shift_strides, tokens, columns, width)
        if scales is None:
            _store(normed, values, columns, width)
        else:
            _store_fp8(normed, scales, _rounded(values, x), columns, width)
# fmt: on


def _rows(term: Tensor | None, like: Tensor) -> tuple[Tensor | None, tuple[int, ...]]:
    if term is None:
        return None, (0, 0)
    term = (term if term.stride(-1) == 1 else term.contiguous()).expand(like.shape)
    return term, term.stride()[:2]


def _launch(kernel: triton.JITFunction, x: Tensor, *args: object, **constants: int) -> None:
    batch, tokens, width = x.shape
    block = triton.next_power_of_2(width)
    with torch.cuda.device_of(x):
        kernel[(batch * tokens,)](
            *_rows(x, x), *args, width=width, BLOCK=block, num_warps=min(8, max(1, block // 1024)), **constants
        )


def rms_norm_rope(x: Tensor, weight: Tensor, eps: float, cos: Tensor | None, sin: Tensor | None) -> Tensor:
    out, tables = x.new_empty(x.shape), [None if table is None else table.contiguous() for table in (cos, sin)]
    head_dim = 0 if cos is None else cos.shape[-1]
    _launch(rms_norm_rope_kernel, x, weight.contiguous(), *tables, out, x.shape[1], eps, HEAD_DIM=head_dim)
    return out


def layer_norm_modulate(x: Tensor, gain: Tensor, shift: Tensor, eps: float) -> Tensor:
    normed = x.new_empty(x.shape)
    _residual_norm(x, (None, None, gain, shift), None, normed, eps)
    return normed


def gated_residual(x: Tensor, update: Tensor, gate: Tensor | None) -> Tensor:
    total = x.new_empty(x.shape)
    _residual_norm(x, (update, gate, None, None), total, None, 0.0)
    return total


def residual_norm(
    x: Tensor, update: Tensor, gate: Tensor | None, gain: Tensor, shift: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    total, normed = x.new_empty(x.shape), x.new_empty(x.shape)
    _residual_norm(x, (update, gate, gain, shift), total, normed, eps)
    return total, normed


def layer_norm_modulate_fp8(x: Tensor, gain: Tensor, shift: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    codes, scales = linear.empty_fp8(x)
    _residual_norm(x, (None, None, gain, shift), None, codes, eps, scales)
    return codes, scales


def residual_norm_fp8(
    x: Tensor, update: Tensor, gate: Tensor | None, gain: Tensor, shift: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    total = x.new_empty(x.shape)
    codes, scales = linear.empty_fp8(x)
    _residual_norm(x, (update, gate, gain, shift), total, codes, eps, scales)
    return total, codes, scales


def round_to_fp8(x: Tensor, gelu: bool) -> tuple[Tensor, Tensor]:
    codes, scales = linear.empty_fp8(x)
    rows = x if x.ndim == 3 else x.reshape(1, -1, x.shape[-1])
    _launch(round_to_fp8_kernel, rows, codes, scales, rows.shape[1], GELU=gelu)
    return codes, scales


def _residual_norm(
    x: Tensor,
    terms: tuple[Tensor | None, ...],
    total: Tensor | None,
    normed: Tensor | None,
    eps: float,
    scales: Tensor | None = None,
) -> None:
    arguments = [argument for term in terms for argument in _rows(term, x)]
    _launch(residual_norm_kernel, x, *arguments, total, normed, scales, x.shape[1], eps)
