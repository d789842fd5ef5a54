"""Our Triton attention with int8 scores. It is lossy, so it runs only when it is named."""

import dataclasses
import functools

import torch

from ..backend import Backend, Kernels
from ..contract import Case
from ..fused.operators import interpreted
from ..optional import require
from . import self_test, triton


def _load() -> Kernels:
    require("triton")
    return Kernels(require("seqpar_kernels.triton_ops.attention").int8_forward, fused=True, takes_codes=True)


def _limit(case: Case) -> str | None:
    if case.device == "cpu" and not interpreted():
        return "it takes CPU tensors only with TRITON_INTERPRET=1"
    if case.device == "cuda" and torch.version.hip is not None:
        return "it is tuned for NVIDIA GPUs only"
    return None


BACKEND = Backend(
    "triton_int8",
    dataclasses.replace(triton.BACKEND.capabilities, dim_multiple=16),
    _load,
    backward=False,
    limit=_limit,
    takes_any_tiles=True,
    self_test=functools.partial(self_test.attention_is_correct, "triton_int8"),
    lossy=True,
)
