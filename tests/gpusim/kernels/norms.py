"""Layer norm and RMS norm, after aten/src/ATen/native/cuda/layer_norm_kernel.cu.

`LayerNormKernelImplInternal` reads the input, weight and bias as one type, and keeps its statistics in float32 or
wider. A CPU takes mixed dtypes, and keeps its statistics in the weight's.
"""

import torch

from tests.gpusim.tensors import map_tensors, require


def _widen(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _require_one_dtype(x, *parameters):
    for parameter in parameters:
        if parameter is not None:
            require(parameter.dtype == x.dtype, f"expected scalar type {x.dtype} but found {parameter.dtype}")


def _layer_norm(op, x, shape, weight, bias, eps):
    _require_one_dtype(x, weight, bias)
    out, mean, rstd = op(*map_tensors(_widen, (x, shape, weight, bias, eps)))
    return out.to(x.dtype), mean, rstd


def _layer_norm_backward(op, dout, x, *rest):
    return map_tensors(lambda grad: grad.to(x.dtype), op(*map_tensors(_widen, (dout, x, *rest))))


def _rms_norm(op, x, shape, weight, eps):
    _require_one_dtype(x, weight)
    wide, dims = _widen(x).contiguous(), list(range(-len(shape), 0))
    eps = torch.finfo(wide.dtype).eps if eps is None else eps  # as `rms_norm_composite` in native/layer_norm.cpp
    rstd = (wide.square().mean(dims, keepdim=True) + eps).rsqrt()
    return (wide * rstd if weight is None else wide * rstd * weight).to(x.dtype), rstd


def _rms_norm_backward(op, dout, x, shape, rstd, weight, wanted):
    normed, dims = x * rstd, list(range(-len(shape), 0))
    dnormed = _widen(dout) if weight is None else _widen(dout) * weight
    dx = (dnormed - normed * (dnormed * normed).mean(dims, keepdim=True)) * rstd
    dweight = (dout * normed).reshape(-1, *shape).sum(0).to(x.dtype) if wanted[1] else None
    return dx.to(x.dtype).contiguous(), dweight


KERNELS = {
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
}
