"""What a backend is: a statement of what it serves, and a way to load its kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from .contract import FLOATS, Case, Grads, Part


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a kernel does by itself. A case outside the first group of fields is refused; the rest are bridged."""

    devices: tuple[str, ...] | None = None  # None: any
    dtypes: tuple[torch.dtype, ...] = FLOATS
    archs: range | None = None  # CUDA compute capabilities, as 90 for sm90
    max_head_dim: int | None = None
    causal: Literal["bottom-right", "top-left"] | None = None  # a top-left kernel is given square blocks only
    key_mask: bool = False
    causal_with_mask: bool = False

    # The kinds of pattern that it serves by itself. Any other is cut into plain calls, with masked edges by `sdpa`.
    patterns: tuple[Literal["window", "packed", "block_causal", "tiles"], ...] = ()
    gqa: bool = False  # if not, k and v are repeated
    dim_multiple: int = 1  # head sizes are padded with zeros to a multiple of this
    any_value_dim: bool = False  # if not, q, k and v are padded to one head size,
    native_dims: tuple[tuple[int, int, int], ...] = ()  # except at these (arch, head_dim, value_dim)


@dataclass(frozen=True)
class Kernels:
    """A backend's entry points. They get no empty tensor, no surplus causal queries and a last stride of 1.

    forward(q, k, v, *, scale, causal, key_mask) -> (out, lse); rows that see no key may hold anything.
    backward(dout, q, k, v, out, lse, *, scale, causal, key_mask) -> (dq, dk, dv); lse is finite and contiguous.

    For the kinds of pattern that a backend declares, and never with a key mask, both may get one more keyword:
    window=(left, right), aligned bottom-right; sequences=(q_ends, k_ends), tuples from 0 that hold for every row of
    the batch; or keep, the map of tiles of 128.
    """

    forward: Callable[..., Part]
    backward: Callable[..., Grads] | None = None
    # A fused backend's forward also takes `running`, a float32 part that it updates in place, and gives (0, -inf)
    # for rows that see no key; its backward also takes `dlse`. Both take any `band` and `tiles` of a region.
    fused: bool = False
    beside_transfers: "Kernels | None" = None  # the same, leaving room on the GPU for NCCL


@dataclass(frozen=True)
class Backend:
    name: str
    capabilities: Capabilities
    load: Callable[[], Kernels]  # raises ImportError with the reason
    backward: bool = True
    auto: Callable[[Case], bool] = lambda case: True  # may `auto` pick it?
    limit: Callable[[Case], str | None] = lambda case: None  # a limit that depends on the release or the GPU
    proof: Callable[[Kernels, Case], bool] = lambda kernels, case: True  # what `auto` asks before it trusts it
    last_resort: bool = False  # `auto` may give it a pattern that it must cut into many calls

    def passed_over(self, case: Case) -> str | None:
        """Why `auto` leaves it, though it could serve."""
        if not self.auto(case):
            return "it runs here only when named"
        native = case.pattern in self.capabilities.patterns and (self.capabilities.causal_with_mask or not case.masked)
        if case.pattern and case.device == "cuda" and not (native or self.last_resort):
            return f"it would cut a {case.pattern} pattern into many calls"
        return None

    def refusal(self, case: Case) -> str | None:
        """Why this backend cannot serve `case`, judged without importing anything."""
        can = self.capabilities
        if can.devices is not None and case.device not in can.devices:
            return f"it runs on {' or '.join(can.devices)}, and q is on {case.device}"
        if case.dtype not in can.dtypes:
            return f"it takes dtype {' or '.join(map(str, can.dtypes))}, and q is {case.dtype}"
        if can.archs is not None and case.arch is not None and case.arch not in can.archs:
            return f"it is not built for this GPU (sm{case.arch})"
        if can.max_head_dim is not None and max(case.head_dim, case.value_dim) > can.max_head_dim:
            return f"it takes head_dim up to {can.max_head_dim}, got {case.head_dim}/{case.value_dim}"
        if case.causal and can.causal is None:
            return "it has no causal mode"
        if case.masked and not can.key_mask:
            return "it takes no key_mask"
        if case.causal and case.masked and not can.causal_with_mask:
            return "it cannot combine causal with key_mask"
        if case.backward and not self.backward:
            return "it has no backward pass, and an input requires grad"
        return self.limit(case)
