"""cuDNN's fused attention, through torch's operator.

It is given no masks: its bias path is reported to return NaN gradients (pytorch/pytorch#196678).
"""

import functools

import torch
from torch import Tensor

from ..backend import Backend, Capabilities, Kernels
from ..contract import HALF, Case, Grads, Part
from ..optional import missing_operator
from . import reference, self_test
from .sdpa import aten, transposed

_OPERATORS = ("_scaled_dot_product_cudnn_attention", "_scaled_dot_product_cudnn_attention_backward")


def _dense(*tensors: Tensor) -> list[Tensor]:
    """Make the tensors contiguous, as cuDNN's backward is reported to misread a dout with other strides than out's."""
    return transposed(*(x.contiguous() for x in tensors))


def forward(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, key_mask: None) -> Part:
    if k.shape[1] == 1:  # cuDNN refuses a single key, which an uneven shard can be
        return reference.forward(q, *_per_query_head(q, k, v), scale=scale, causal=causal, key_mask=None)
    # cuDNN reads the schedulers' strided views without a copy, which the self-test checks. It cannot read an expanded
    # tensor, so that is copied.
    inputs = transposed(*(x.contiguous() if 0 in x.stride() else x for x in (q, k, v)))
    out, lse, *_ = aten._scaled_dot_product_cudnn_attention(*inputs, None, True, 0.0, causal, scale=scale)
    return out.transpose(1, 2), lse.squeeze(3)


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
    key_mask: None,
) -> Grads:
    if k.shape[1] == 1:
        repeated = _per_query_head(q, k, v)
        dq, dk, dv = reference.backward(dout, q, *repeated, out, lse, scale=scale, causal=causal, key_mask=None)
        return dq, dk.unflatten(2, (k.shape[2], -1)).sum(3), dv.unflatten(2, (k.shape[2], -1)).sum(3)
    unused = q.new_zeros((), dtype=torch.int64)  # the dropout state
    state = (lse.unsqueeze(3), unused, unused, None, None, None, q.shape[1], k.shape[1])
    dq, dk, dv = transposed(
        *aten._scaled_dot_product_cudnn_attention_backward(
            *_dense(dout, q, k, v, out), *state, 0.0, causal, scale=scale
        )
    )
    return dq, dk, dv


def _per_query_head(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    group = q.shape[2] // k.shape[2]
    return k.repeat_interleave(group, dim=2), v.repeat_interleave(group, dim=2)


def _limit(case: Case) -> str | None:
    if reason := missing_operator(*_OPERATORS):
        return reason
    if not torch.cuda.is_available() or (torch.backends.cuda.cudnn_sdp_enabled() and _torch_allows(case)):
        return None
    return (
        f"cuDNN attention is disabled in torch, or does not take head_dim {case.head_dim}/{case.value_dim} on this GPU"
    )


@functools.cache
def _torch_allows(case: Case) -> bool:
    """Ask torch whether this cuDNN release supports the case, because the raw operator skips SDPA's checks."""
    with torch.inference_mode(False), torch.set_grad_enabled(case.backward):
        q, v = (
            torch.empty(1, 1, 2, dim + -dim % 8, dtype=case.dtype, device="cuda", requires_grad=case.backward)
            for dim in (case.head_dim, case.value_dim)
        )
        params = torch.backends.cuda.SDPAParams(q, q, v, None, 0.0, case.causal, False)
        return torch.backends.cuda.can_use_cudnn_attention(params)


def _preferred(case: Case) -> bool:
    """`auto` prefers cuDNN to FA2 from Hopper on, but only from 9.15.1, which fixed lengths not divisible by 128."""
    return (case.arch or 0) >= 90 and (torch.backends.cudnn.version() or 0) >= 91501


BACKEND = Backend(
    "cudnn",
    Capabilities(
        devices=("cuda",),
        dtypes=HALF,
        archs=range(80, 130),
        max_head_dim=256,
        causal="top-left",
        gqa=True,
        dim_multiple=8,
        any_value_dim=True,
    ),
    lambda: Kernels(forward, backward),
    auto=_preferred,
    limit=_limit,
    self_test=functools.partial(self_test.attention_is_correct, "cudnn"),
)
