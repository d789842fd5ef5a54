"""Which fused attention kernels take a call, after aten/src/ATen/native/transformers/cuda/sdp_utils.cpp."""

import torch
from torch.nn.attention import SDPBackend

from tests.gpusim import settings
from tests.gpusim.tensors import HALF, require

CUDNN_VERSION = 92000


def flash_has_backward(head_dim):
    """`check_requires_grad_and_head_dim_gt192_constraints_on_sm86_89_or_120`"""
    return not (192 < head_dim <= 224 and (86 <= settings.ARCH <= 89 or settings.ARCH >= 120))


def cudnn_takes_head_dims(head_dim, value_dim):
    """`check_cudnn_tensor_shapes`, for a cuDNN from 9.11 to 9.22."""
    if (head_dim, value_dim) == (192, 128) and settings.ARCH // 10 in (9, 10):
        return True
    return max(head_dim, value_dim) <= 128 and head_dim % 8 == value_dim % 8 == 0


def efficient_takes_dtype(dtype):
    """The end of `can_use_mem_efficient_attention`."""
    return dtype in (torch.float16, torch.float32) or (dtype == torch.bfloat16 and settings.ARCH >= 80)


def _any_fused_kernel_takes(params, groups_heads):
    """The `dense_constraints` that all three share. Dropout is left to the unfused path, as ours has none."""
    q, k, v = params.query, params.key, params.value
    if not all(x.is_cuda and x.ndim == 4 and x.stride(3) == 1 and x.numel() for x in (q, k, v)) or params.dropout:
        return False
    grouped = groups_heads and params.enable_gqa and q.shape[1] % k.shape[1] == 0
    return len(q) == len(k) == len(v) and k.shape[1] == v.shape[1] and (grouped or q.shape[1] == k.shape[1])


def can_use_flash_attention(params, debug=False):
    q, k, v = params.query, params.key, params.value
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    return (
        torch.backends.cuda.flash_sdp_enabled()
        and _any_fused_kernel_takes(params, groups_heads=True)
        and settings.ARCH >= 80
        and q.dtype in HALF
        and params.attn_mask is None
        and q.shape[3] == k.shape[3] == v.shape[3] <= 256
        and (flash_has_backward(q.shape[3]) or not trains)
        and (not params.is_causal or q.shape[2] == k.shape[2])  # `check_flash_causal_non_square_seqlens`
    )


def can_use_cudnn_attention(params, debug=False):
    q, k, v = params.query, params.key, params.value
    return (
        torch.backends.cuda.cudnn_sdp_enabled()
        and _any_fused_kernel_takes(params, groups_heads=True)
        and settings.ARCH >= 80
        and q.dtype in HALF
        and not torch.are_deterministic_algorithms_enabled()
        and (params.attn_mask is None or not params.attn_mask.requires_grad)
        and cudnn_takes_head_dims(q.shape[3], v.shape[3])
        and k.shape[2] > 1
    )


def can_use_efficient_attention(params, debug=False):
    return (
        torch.backends.cuda.mem_efficient_sdp_enabled()
        and _any_fused_kernel_takes(params, groups_heads=False)
        and efficient_takes_dtype(params.query.dtype)
        # `check_head_dim_size_mem_efficient` and `check_data_ptr_alignment_mem_efficient`
        and all(
            x.shape[3] * x.itemsize % 16 == x.storage_offset() * x.itemsize % 16 == 0
            for x in (params.query, params.key, params.value)
        )
    )


def choose(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """`select_sdp_backend`, in the default order. cuDNN comes first on sm90 and sm100 (`priority_order`)."""
    params = torch.backends.cuda.SDPAParams(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
    if settings.ARCH // 10 in (9, 10) and can_use_cudnn_attention(params):
        return SDPBackend.CUDNN_ATTENTION.value
    if can_use_flash_attention(params):
        return SDPBackend.FLASH_ATTENTION.value
    if can_use_efficient_attention(params):
        return SDPBackend.EFFICIENT_ATTENTION.value
    if torch.backends.cuda.math_sdp_enabled():
        return SDPBackend.MATH.value
    require(can_use_cudnn_attention(params), "No available kernel. Aborting execution.")
    return SDPBackend.CUDNN_ATTENTION.value
