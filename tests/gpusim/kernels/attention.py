"""The flash, memory-efficient and cuDNN attention operators. Tensors are (batch, heads, tokens, head_dim).

The paths in comments are under aten/src/ATen/native/transformers/cuda/.
"""

import functools
import math

import torch

from tests.gpusim import settings
from tests.gpusim.kernels import attention_choice
from tests.gpusim.tensors import CPU, HALF, map_tensors, require


def _is_aligned(x):
    """Whether every row starts at a multiple of 16 bytes, as the kernels' vector loads need."""
    steps = [stride * x.itemsize for stride, size in zip(x.stride()[:-1], x.shape) if size > 1]
    return math.gcd(x.data_ptr(), *steps) % 16 == 0


def _check_flash(q, k, v, bias, is_backward):
    """`mha_fwd` in flash_attn/flash_api.cpp"""
    require(settings.ARCH >= 80, "FlashAttention only supports Ampere GPUs or newer.")
    require(q.dtype in HALF, "FlashAttention only support fp16 and bf16 data type")
    require(q.shape[3] % 8 == 0, "head_size must be a multiple of 8")
    require(q.shape[3] <= 256, "FlashAttention forward only supports head dimension at most 256")
    require(q.shape[1] % k.shape[1] == 0, "Number of heads in key/value must divide number of heads in query")
    require(v.shape == k.shape, "v must have shape (batch_size, seqlen_k, num_heads_k, head_size_og)")
    require(not is_backward or attention_choice.flash_has_backward(q.shape[3]), "no backward pass at this head_dim")


def _check_efficient(q, k, v, bias, is_backward):
    """`_efficient_attention_forward` in attention.cu, and `check_supported` in mem_eff_attention/kernel_forward.h"""
    require(attention_choice.efficient_takes_dtype(q.dtype), "cutlassF: no kernel found to launch!")
    require(q.shape[1] == k.shape[1] == v.shape[1], "Expected query.size(2) == key.size(2) to be true")
    require(k.numel(), "the memory-efficient kernel is never given an empty sequence of keys")
    if bias is not None:
        require(bias.dtype == q.dtype, "invalid dtype for bias - should match query's dtype")
        require(bias.shape == (*q.shape[:3], k.shape[2]), "attn_bias: wrong shape")
        require(bias.stride(3) == 1 and _is_aligned(bias), "attn_bias is not correctly aligned")


def _check_cudnn(q, k, v, bias, is_backward):
    """The operator leaves its checks to cuDNN, so these are what `can_use_cudnn_attention` in sdp_utils.cpp asks."""
    require(settings.ARCH >= 80 and q.dtype in HALF, "cuDNN attention needs sm80 or newer, and a 16-bit dtype")
    require(attention_choice.cudnn_takes_head_dims(q.shape[3], v.shape[3]), "cuDNN does not take this head_dim")
    require(q.shape[1] % k.shape[1] == 0, "cuDNN needs the key's heads to divide the query's")
    require(k.shape[2] > 1, "cudnn SDPA does not support key/value sequence length 1")


_CHECKS = {"flash": _check_flash, "efficient": _check_efficient, "cudnn": _check_cudnn}
# The lse of a row that sees no key: flash_attn/flash_api.cpp, and the end of mem_eff_attention/kernel_forward.h.
# cuDNN's is not documented, so NaN shows any code that relies on it.
_EMPTY_ROW_LSE = {"flash": math.inf, "efficient": 0.0, "cudnn": math.nan}


def _scores(kind, given, is_backward):
    """The masked scores in float32, the keys and values with a head for each of the query's, and the scale."""
    q, k, v, bias = given["query"], given["key"], given["value"], given.get("attn_bias")
    require(q.dtype == k.dtype == v.dtype, "query, key and value must have the same dtype")
    require(not given.get("dropout_p"), "the simulated GPU has no dropout inside fused attention")
    _CHECKS[kind](q, k, v, bias, is_backward)
    require(q.numel(), "CUDA error: invalid configuration argument (there are no queries)")
    for x in (q, k, v):
        require(x.stride(3) == 1, "Input tensor must have contiguous last dimension")
        require(_is_aligned(x), f"CUDA error: misaligned address (shape {tuple(x.shape)}, strides {x.stride()})")

    scale = q.shape[3] ** -0.5 if given.get("scale") is None else given["scale"]
    keys, values = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = (q.float() * scale) @ keys.mT
    if bias is not None:
        scores += bias
    if given.get("is_causal"):  # flash aligns the mask bottom-right, and the others top-left (attention.cu)
        diagonal = k.shape[2] - q.shape[2] if kind == "flash" else 0
        scores.masked_fill_(torch.ones(scores.shape[2:], dtype=torch.bool, device=CPU).triu(diagonal + 1), -math.inf)
    return scores, keys, values, scale


def _allocate_results(op, args, kwargs):
    """With the shapes and strides of torch's meta kernel. Padding is infinite, as in the efficient kernel's lse."""

    def like(x, device):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

    results = op(*map_tensors(lambda x: like(x, "meta"), args), **kwargs)
    return map_tensors(lambda x: like(x, CPU).fill_(math.inf if x.is_floating_point() else 0), tuple(results))


def _by_name(op, args, kwargs):
    return dict(zip((argument.name for argument in op._schema.arguments), args)) | kwargs


def _forward(kind, op, *args, **kwargs):
    scores, _, values, _ = _scores(kind, _by_name(op, args, kwargs), is_backward=False)
    out, lse, *rest = _allocate_results(op, args, kwargs)
    totals = scores.logsumexp(3, keepdim=True)
    is_empty = totals == -math.inf
    out.copy_(scores.sub_(totals.masked_fill(is_empty, 0)).exp_() @ values)
    if lse.numel():  # cuDNN's has a last dimension of 1, and the efficient kernel's is padded to 32 queries
        lse.flatten(2)[:, :, : scores.shape[2]] = totals.masked_fill(is_empty, _EMPTY_ROW_LSE[kind]).squeeze(3)
    return out, lse, *rest


def _backward(kind, op, *args, **kwargs):
    given = _by_name(op, args, kwargs)
    scores, keys, values, scale = _scores(kind, given, is_backward=True)
    dout, q, out, lse = args[0], given["query"], given["out"], given["logsumexp"]
    require(dout.dtype == out.dtype == q.dtype, "query, out and dout must have the same dtype")
    require(lse.dtype == torch.float32 and lse.is_contiguous(), "the kernel reads lse as contiguous float32")
    if kind == "efficient":  # `check_supported` in mem_eff_attention/kernel_backward.h
        require(lse.shape[2] % 8 == 0 or lse.shape[:2] == (1, 1), "LSE is not correctly aligned (strideH)")

    weights = (scores - lse.flatten(2)[:, :, : q.shape[2], None]).exp()
    dscores = weights * (dout.float() @ values.mT - (dout.float() * out.float()).sum(3, keepdim=True))
    dq, dk, dv, *dbias = _allocate_results(op, args, kwargs)
    dq.copy_(dscores @ keys * scale)
    for into, for_each_head in ((dk, dscores.mT @ q.float() * scale), (dv, weights.mT @ dout.float())):
        into.copy_(for_each_head.unflatten(1, (into.shape[1], -1)).sum(2))
    if dbias and dbias[0] is not None:
        dbias[0].copy_(dscores)
    return dq, dk, dv, *dbias


KERNELS = {
    f"_scaled_dot_product_{kind}_attention{suffix}": functools.partial(kernel, kind)
    for kind in _CHECKS
    for suffix, kernel in (("", _forward), ("_backward", _backward))
}
