"""Matrix products and convolutions. The paths in comments are under aten/src/ATen/native/."""

import torch
import torch.nn.functional as F
from torch._prims_common import suggest_memory_format

from tests.gpusim import settings
from tests.gpusim.tensors import FLOAT8, HALF, map_tensors, require, tensors_in


def _as_multiplied(x, fp32_precision):
    """An operand as tensor cores read it. They sum in float32, and TF32 keeps 10 bits of a float32's mantissa."""
    if x.dtype in HALF:
        return x.float()
    if x.dtype == torch.float32 and fp32_precision == "tf32" and settings.ARCH >= 80:
        return ((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
    return x


def _matmul(op, *args, out=None, **kwargs):
    """cuda/Blas.cpp dispatches on floating and complex types only. The last two tensors are the factors."""
    *added, a, b = args
    require(a.is_floating_point() or a.is_complex(), f'"addmm_cuda" not implemented for {a.dtype}')
    require(all(x.dtype == a.dtype for x in args), "mat1, mat2 and what is added must have the same dtype")
    factors = [_as_multiplied(x, torch.backends.cuda.matmul.fp32_precision) for x in (a, b)]
    functional = getattr(op, "overloadpacket", op)
    result = functional(*(x.to(factors[0].dtype) for x in added), *factors, **kwargs).to(a.dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _addmm_activation(op, bias, a, b, *, use_gelu=False, out=None, **kwargs):
    """cuda/Blas.cpp applies GELU's tanh form, where a CPU applies the exact one."""
    require(bias.dtype == a.dtype == b.dtype, "mat1, mat2 and what is added must have the same dtype")
    product = _matmul(torch.addmm, *(x.float() if x.dtype in HALF else x for x in (bias, a, b)), **kwargs)
    result = (F.gelu(product, approximate="tanh") if use_gelu else product.relu()).to(a.dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _scaled_mm(op, a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False):
    """`_scaled_mm_out_cuda` in cuda/ScaledBlas.cpp, with scales for each tensor or for each row."""
    out_dtype = out_dtype or a.dtype
    require(settings.ARCH >= 89, "torch._scaled_mm is only supported on CUDA devices with compute capability >= 8.9")
    by_tensor = scale_a.numel() == scale_b.numel() == 1
    by_row = (scale_a.shape, scale_b.shape) == ((len(a), 1), (1, b.shape[1]))
    scales_fit = all(x.dtype == torch.float32 and x.is_contiguous() for x in (scale_a, scale_b))
    require(
        a.dtype in FLOAT8 and b.dtype in FLOAT8 and scales_fit and (by_tensor or by_row),
        "Invalid scaling configuration.",
    )
    require(a.shape[1] % 16 == b.shape[1] % 16 == 0, "the sizes of mat2 must be divisible by 16")
    require(torch.float8_e4m3fn in (a.dtype, b.dtype), "Multiplication of two Float8_e5m2 matrices is not supported")
    if bias is not None:
        require(bias.numel() == b.shape[1], f"Bias must be size {b.shape[1]}")
        require(out_dtype != torch.float32, "Bias is not supported when out_dtype is set to Float32")
        require(bias.dtype in HALF and out_dtype in (bias.dtype, *FLOAT8), "Bias must be 16-bit, of the output's dtype")
    require(by_tensor or out_dtype not in FLOAT8, "Only high precision output types are supported for row-wise scaling")
    if settings.ARCH < 100:
        require(a.stride(1) == b.stride(0) == 1, "Only multiplication of row-major and column-major matrices")
    product = (a.float() * scale_a) @ (b.float() * scale_b)
    return (product if bias is None else product + bias).to(out_dtype)


def _convolution(op, x, weight, bias, *rest):
    # `check_input_same_type_as_parameters` in Convolution.cpp
    for parameter in tensors_in((weight, bias)):
        require(parameter.dtype == x.dtype, f"Input type ({x.dtype}) and {parameter.dtype} should be the same")
    # TF32 is torch's default here. cuDNN may choose a kernel without it, so this is the worst case.
    precision = torch.backends.cudnn.conv.fp32_precision if torch.backends.cudnn.enabled else "ieee"
    operands = [_as_multiplied(operand, precision) for operand in (x, weight)]
    result = op(*operands, map_tensors(lambda b: b.to(operands[0].dtype), bias), *rest).to(x.dtype)
    # `cudnn_conv_suggest_memory_format` in ConvUtils.h: channels are last if they are in the input or the weight.
    formats = {suggest_memory_format(x), suggest_memory_format(weight)} - {torch.contiguous_format}
    follows = formats and x.dtype != torch.float64 and torch.backends.cudnn.enabled
    return result.clone(memory_format=formats.pop() if follows else torch.contiguous_format)


KERNELS = dict.fromkeys(("mm", "bmm", "addmm", "baddbmm", "addmv"), _matmul)
KERNELS |= {"_addmm_activation": _addmm_activation, "_scaled_mm": _scaled_mm, "convolution": _convolution}
