"""Our own flash attention. It goes on from a running `(out, lse)`, so a ring needs no merge pass."""

import os

import torch

from ..backend import Backend, Capabilities, Kernels
from ..contract import HALF, Case
from ..optional import require


def interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _load() -> Kernels:
    require("triton")
    forward, backward = (require(f"seqpar_kernels.triton_ops.{name}") for name in ("forward", "backward"))
    return Kernels(forward.attention, backward.attention_backward, fused=True)


def _limit(case: Case) -> str | None:
    if case.device == "cpu" and not interpreted():
        return "it takes CPU tensors only with TRITON_INTERPRET=1"
    if interpreted() and case.dtype == torch.bfloat16:
        return "Triton's interpreter multiplies dtype bfloat16 wrongly"
    if case.dtype == torch.float32 and max(case.head_dim, case.value_dim) > 128:
        return "in float32 it takes head_dim up to 128"
    if case.device == "cuda" and torch.version.hip is not None:
        return "it is tuned for NVIDIA GPUs only"
    return None


BACKEND = Backend(
    "triton",
    Capabilities(
        devices=("cuda", "cpu"),
        dtypes=(*HALF, torch.float32),
        archs=range(80, 130),
        max_head_dim=256,
        causal="bottom-right",
        key_mask=True,
        causal_with_mask=True,
        gqa=True,
        dim_multiple=8,
        any_value_dim=True,
    ),
    _load,
    limit=_limit,
)
