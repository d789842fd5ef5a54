"""Our Triton flash attention. It can continue from a running `(out, lse)`, so a ring needs no separate merge."""

import functools

import torch

from ..backend import Backend, Capabilities, Kernels
from ..contract import HALF, Case
from ..fused.operators import interpreted
from ..optional import require
from . import self_test


def _load() -> Kernels:
    require("triton")
    entries = require("seqpar_kernels.triton_ops.attention")
    return Kernels(entries.forward, entries.backward, fused=True)


def _preferred(case: Case) -> bool:
    """`auto` prefers this kernel for key masks and patterns, which torch's kernels do not run at full speed."""
    return case.device == "cuda" and (case.masked or case.pattern is not None)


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
        patterns=("window", "packed", "block_causal", "tiles"),
        gqa=True,
        dim_multiple=8,
        any_value_dim=True,
    ),
    _load,
    auto=_preferred,
    limit=_limit,
    takes_any_tiles=True,
    self_test=functools.partial(self_test.attention_is_correct, "triton"),
)
