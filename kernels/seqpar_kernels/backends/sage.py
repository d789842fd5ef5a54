"""SageAttention 2, which computes in 8 bits. It is lossy, so it runs only when it is named."""

import functools
import inspect
from collections.abc import Callable

import torch
from torch import Tensor

from ..backend import Backend, Capabilities, Kernels
from ..contract import HALF, Case, Part
from ..fused import int8
from ..optional import require

_ARCHS = (80, 86, 89, 90, 120, 121)


def _forward(
    sageattn: Callable[..., Part], q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, key_mask: None
) -> Part:
    # SageAttention centres the keys too, but it adds the mean's score back to lse in the inputs' dtype, which is too
    # coarse for merging. Given centred keys it has almost nothing to add, and we add the rest in float32.
    mean = k.mean(1)
    with torch.cuda.device_of(q):  # it changes the current device
        out, lse = sageattn(
            q, k - mean[:, None], v, tensor_layout="NHD", is_causal=causal, sm_scale=scale, return_lse=True
        )
    return out, torch.add(lse, int8.scores_of_mean(q, mean.float()), alpha=scale)


@functools.cache
def _kernels(sageattn: Callable[..., Part]) -> Kernels:
    if "return_lse" not in inspect.signature(sageattn).parameters:
        raise ImportError(
            "SageAttention 1 is installed, which returns no lse. Build SageAttention 2, or use the triton_int8 backend"
        )
    return Kernels(functools.partial(_forward, sageattn))


def _limit(case: Case) -> str | None:
    return None if case.arch is None or case.arch in _ARCHS else f"it is not built for this GPU (sm{case.arch})"


BACKEND = Backend(
    "sage",
    # `sageattn` would ignore a mask, so none is declared.
    Capabilities(devices=("cuda",), dtypes=HALF, max_head_dim=128, causal="top-left", gqa=True),
    lambda: _kernels(require("sageattention").sageattn),
    backward=False,
    limit=_limit,
    lossy=True,
)
