"""FlashAttention-4 (`flash_attn.cute`)."""

import functools
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any

from ..backend import Backend, Kernels
from ..contract import Case
from ..optional import require
from .flash import BACKWARD, FAMILY, FORWARD, VARLEN, Entries, bind


@functools.cache
def _kernels(interface: ModuleType) -> Kernels:
    def forward(given: tuple[str, ...]) -> Callable[..., Any]:
        # The copy inside flash-attn 2.8.3 has no return_lse, so binding refuses it.
        return functools.partial(bind(interface, "_flash_attn_fwd", (*given, "return_lse"), {}), return_lse=True)

    return Entries(
        forward(FORWARD),
        forward(FORWARD + VARLEN),
        bind(interface, "_flash_attn_bwd", BACKWARD, {}),
        bind(interface, "_flash_attn_bwd", BACKWARD + VARLEN, {}),
    ).kernels()


def _limit(case: Case) -> str | None:
    arch, dims = case.arch or 90, (case.head_dim, case.value_dim)
    if case.backward and arch < 90:
        return "it has no backward pass before sm90"
    if arch >= 100 and max(dims) > 128 and (arch >= 120 or dims not in ((192, 128), (256, 256))):
        return f"it does not take head_dim {dims[0]}/{dims[1]} on sm{arch}"
    return None


BACKEND = Backend(
    "fa4",
    replace(FAMILY, archs=range(80, 130), native_dims=tuple((arch, 192, 128) for arch in (90, 100, 103, 110))),
    lambda: _kernels(require("flash_attn.cute.interface")),
    auto=lambda case: 90 <= (case.arch or 90) < 120,
    limit=_limit,
)
