"""torch's fused kernels: flash attention on CPU; on CUDA, flash where it serves and memory-efficient otherwise.

The public `scaled_dot_product_attention` returns no lse, so these call the aten operators beneath it, which take
(batch, heads, tokens, head_dim) and check almost nothing.
"""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import contract
from ..backend import Backend, Capabilities, Kernels
from ..contract import Case, Grads, Part
from ..optional import missing_operator

aten = torch.ops.aten

_CPU_OPERATORS = ("_scaled_dot_product_flash_attention_for_cpu",)
_CUDA_OPERATORS = ("_scaled_dot_product_flash_attention", "_scaled_dot_product_efficient_attention")


def transposed(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def bias(key_mask: Tensor | None, q: Tensor) -> Tensor | None:
    """Convert the mask to an additive bias of (batch, heads, q_tokens, keys) in q's dtype, holding 0 and -inf.

    The CUDA kernel needs strides that are multiples of 8. A 3D mask comes from a pattern's edge and has a row for each
    query.
    """
    if key_mask is None:
        return None
    mask = key_mask[:, None, None] if key_mask.ndim == 2 else key_mask[:, None]
    keys = mask.shape[3]
    rows = q.new_zeros(*mask.shape[:3], keys + -keys % 8)[..., :keys].masked_fill_(~mask, -math.inf)
    return rows if q.is_cpu else rows.expand(*q.shape[:3], keys)


def _flash_serves(q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> bool:
    enabled = key_mask is None and torch.backends.cuda.flash_sdp_enabled()
    return enabled and _flash_takes(q.device, q.dtype, q.shape[3])


@functools.cache
def _flash_takes(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    # We ask with requires_grad set, because on sm86 and sm89 some head sizes have a forward pass but no backward.
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.empty(1, 1, 2, head_dim, dtype=dtype, device=device, requires_grad=True)
        return torch.backends.cuda.can_use_flash_attention(
            torch.backends.cuda.SDPAParams(x, x, x, None, 0, False, True)
        )


def _repeated(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    group = q.shape[1] // k.shape[1]
    return [k, v] if group == 1 else [x.repeat_interleave(group, dim=1) for x in (k, v)]


def _needs_float32(q: Tensor) -> bool:
    """No fused kernel supports bfloat16 before sm80, so it runs in float32 there. float16 could overflow."""
    return q.dtype == torch.bfloat16 and (contract.device_and_arch(q.device)[1] or 80) < 80


def forward(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, key_mask: Tensor | None) -> Part:
    if _needs_float32(q):
        out, lse = forward(q.float(), k.float(), v.float(), scale=scale, causal=causal, key_mask=key_mask)
        return out.to(q.dtype), lse
    q, k, v = transposed(q, k, v)
    mask = bias(key_mask, q)
    if q.is_cpu:
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, attn_mask=mask, scale=scale)
    elif _flash_serves(q, k, v, key_mask):
        out, lse, *_ = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)
    else:
        k, v = _repeated(q, k, v)
        out, lse, *_ = aten._scaled_dot_product_efficient_attention(q, k, v, mask, True, 0.0, causal, scale=scale)
        lse = lse[:, :, : q.shape[2]]  # the kernel pads lse to a multiple of 32
    return out.transpose(1, 2), lse


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    scale: float,
    causal: bool,
    key_mask: Tensor | None,
) -> Grads:
    if _needs_float32(q):
        dout, q, k, v, out = (x.float() for x in (dout, q, k, v, out))
    dout, q, k, v, out = transposed(dout.contiguous(), q, k, v, out.contiguous())
    mask = bias(key_mask, q)
    if q.is_cpu:
        dq, dk, dv = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            dout, q, k, v, out, lse, 0.0, causal, attn_mask=mask, scale=scale
        )
    elif _flash_serves(q, k, v, key_mask):
        unused = q.new_empty(2, dtype=torch.uint64)  # the dropout state
        dq, dk, dv = aten._scaled_dot_product_flash_attention_backward(
            dout, q, k, v, out, lse, None, None, q.shape[2], k.shape[2], 0.0, causal, unused, unused, scale=scale
        )
    else:
        unused = torch.zeros((), dtype=torch.int64, device="cpu")
        if torch.version.hip is None:
            lse = F.pad(lse, (0, -q.shape[2] % 32), value=math.inf)
        wanted = [True, True, True, False]
        dq, dk, dv, _ = aten._scaled_dot_product_efficient_attention_backward(
            dout, q, *_repeated(q, k, v), mask, out, lse, unused, unused, 0.0, wanted, causal, scale=scale
        )
        if k.shape[1] != q.shape[1]:
            dk, dv = (x.unflatten(1, (k.shape[1], -1)).sum(2, dtype=torch.float32) for x in (dk, dv))
    return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)


def _limit(case: Case) -> str | None:
    if case.device == "cuda" and case.dtype == torch.float64:
        return "it takes dtype float64 on CPU only"
    forwards = _CPU_OPERATORS if case.device == "cpu" else _CUDA_OPERATORS
    backwards = [f"{name}_backward" for name in forwards] if case.backward else []
    return missing_operator(*forwards, *backwards)


BACKEND = Backend(
    "sdpa",
    Capabilities(
        devices=("cpu", "cuda"), causal="top-left", key_mask=True, causal_with_mask=True, gqa=True, dim_multiple=8
    ),
    lambda: Kernels(forward, backward),
    limit=_limit,
    last_resort=True,
)
