"""Operators for linear layers in mxfp8 and nvfp4, where each few values of a row share a scale. Inference only.

The rounding of the input and the matmul are comfy-kitchen's, and the matmul needs Blackwell. A token's result does not
depend on its shard. `block_scales` are bytes, in the tiled order that cuBLAS reads.
"""

import torch
from torch import Tensor

from ..optional import require
from .linear import FP8, FP8_MAX, MIN_AMAX
from .operators import define_op

NVFP4_MAX = 6 * FP8_MAX  # the largest code, times the largest scale of a block


def _mxfp8_linear(x: Tensor, weight: Tensor, block_scales: Tensor, bias: Tensor | None) -> Tensor:
    if not x.numel():  # this rank's shard is empty
        return _empty_result(x, weight)
    kitchen = require("comfy_kitchen")
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    with torch.cuda.device_of(x):
        codes, scales = kitchen.quantize_mxfp8(rows, pad_32x=True)
        result = kitchen.scaled_mm_mxfp8(codes, weight, scales, block_scales.view(scales.dtype), bias, x.dtype)
    return result[: len(rows)].view(*x.shape[:-1], len(weight))


def _nvfp4_linear(
    x: Tensor, weight: Tensor, block_scales: Tensor, scale: Tensor, input_scale: Tensor | None, bias: Tensor | None
) -> Tensor:
    """With no `input_scale`, ComfyUI scales by the largest value of all the tokens. Here each token has its own."""
    if not x.numel():
        return _empty_result(x, weight)
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    if input_scale is not None:
        result = _nvfp4_product(rows, weight, block_scales, scale, input_scale, bias)
    else:
        largest = torch.linalg.vector_norm(rows, torch.inf, dim=1, keepdim=True).float().clamp_min(MIN_AMAX)
        power_of_two = largest.log2().ceil().exp2().to(x.dtype)  # dividing by it rounds nothing
        input_scale = torch.full_like(scale, 1 / NVFP4_MAX)
        result = _nvfp4_product(rows / power_of_two, weight, block_scales, scale, input_scale, None)
        result = result * power_of_two if bias is None else torch.addcmul(bias, result, power_of_two)
    return result.view(*x.shape[:-1], len(weight))


def _nvfp4_product(
    rows: Tensor, weight: Tensor, block_scales: Tensor, scale: Tensor, input_scale: Tensor, bias: Tensor | None
) -> Tensor:
    kitchen = require("comfy_kitchen")
    with torch.cuda.device_of(rows):
        codes, scales = kitchen.quantize_nvfp4(rows, input_scale, pad_16x=True)
        all_scales = input_scale, scale, scales, block_scales.view(FP8)
        return kitchen.scaled_mm_nvfp4(codes, weight, *all_scales, bias, rows.dtype)[: len(rows)]


def _empty_result(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(weight))


mxfp8_linear = define_op(
    "mxfp8_linear(Tensor x, Tensor weight, Tensor block_scales, Tensor? bias) -> Tensor", _mxfp8_linear, _empty_result
)
nvfp4_linear = define_op(
    "nvfp4_linear(Tensor x, Tensor weight, Tensor block_scales, Tensor scale, Tensor? input_scale, Tensor? bias)"
    " -> Tensor",
    _nvfp4_linear,
    _empty_result,
)
