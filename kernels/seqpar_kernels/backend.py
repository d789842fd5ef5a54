"""The description of a backend: which calls it supports, and how to load its kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from .contract import FLOATS, NATIVE_TILE, Case, Grads, Part


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a backend's kernel supports natively.

    A call that needs more than the fields from `devices` to `causal_with_mask` allow is refused. The remaining fields
    describe gaps that seqpar fills, by splitting the call, repeating heads or padding.
    """

    devices: tuple[str, ...] | None = None  # None allows every device type
    dtypes: tuple[torch.dtype, ...] = FLOATS
    archs: range | None = None  # CUDA compute capabilities, as 90 for sm90
    max_head_dim: int | None = None
    causal: Literal["bottom-right", "top-left"] | None = None  # a top-left kernel is given square blocks only
    key_mask: bool = False
    causal_with_mask: bool = False

    # The kinds of pattern that the kernel supports natively. Any other pattern is split into dense and causal calls,
    # and `sdpa` computes the parts that need a mask.
    patterns: tuple[Literal["window", "packed", "block_causal", "tiles"], ...] = ()
    gqa: bool = False  # if False, seqpar repeats the heads of k and v
    dim_multiple: int = 1  # head sizes are padded with zeros to a multiple of this
    any_value_dim: bool = False  # if False, q, k and v are padded to one head size
    # Each (arch, head_dim, value_dim) that is exempt from that padding.
    native_dims: tuple[tuple[int, int, int], ...] = ()


@dataclass(frozen=True)
class Kernels:
    """A backend's entry points.

    They never receive an empty tensor, or more queries than keys in a causal call. The last stride is always 1.

    `forward(q, k, v, *, scale, causal, key_mask)` returns `(out, lse)`. Rows that see no key may hold any value.
    `backward(dout, q, k, v, out, lse, *, scale, causal, key_mask)` returns `(dq, dk, dv)`. Its lse is finite and
    contiguous.

    If the backend declares a kind of pattern, both functions may receive one of these keywords, but never together with
        a key mask:
    window: (left, right), aligned bottom-right.
    sequences: (q_ends, k_ends), tuples that start at 0 and apply to every row of the batch.
    keep: the tile map, for tiles of 128 tokens.
    """

    forward: Callable[..., Part]
    backward: Callable[..., Grads] | None = None
    # Whether the kernels also do the merging. If so, `forward` accepts `running`, a float32 `(out, lse)` that it
    # updates in place, and returns (0, -inf) for rows that see no key; `backward` accepts `dlse`; and both accept any
    # `band` and `tiles` of a `Region`.
    fused: bool = False
    # Whether `forward` takes q and k as int8 codes and v as float16. It then also gets `scales` and out's `dtype`.
    takes_codes: bool = False
    # A variant of these kernels that leaves some SMs free for NCCL.
    beside_transfers: "Kernels | None" = None


@dataclass(frozen=True)
class Backend:
    """One attention implementation, with the rules that decide when it can run and when `auto` picks it."""

    name: str
    capabilities: Capabilities
    load: Callable[[], Kernels]  # raises ImportError, with the reason, if the library is unusable
    backward: bool = True
    auto: Callable[[Case], bool] = lambda case: True  # whether `auto` may pick it for this case
    # Returns any reason, specific to the library's release or the GPU, why the case cannot run.
    limit: Callable[[Case], str | None] = lambda case: None
    # A numerical check that must pass before `auto` picks the backend, and before a lossy one runs at all.
    self_test: Callable[[Kernels, Case], bool] = lambda kernels, case: True
    last_resort: bool = False  # whether `auto` may pick it for a pattern that must be split into many calls
    takes_any_tiles: bool = False  # whether its kernel takes tile maps that are not `whole_tiles`
    lossy: bool = False  # a lossy backend runs only when it is named

    def auto_skip_reason(self, case: Case) -> str | None:
        """Return why `auto` skips this backend although it supports `case`, or None if `auto` may pick it."""
        if self.lossy or not self.auto(case):
            return "auto does not pick it here, but it can be selected by name"
        native = case.pattern in self.capabilities.patterns and (self.capabilities.causal_with_mask or not case.masked)
        if case.pattern and case.device == "cuda" and not (native or self.last_resort):
            return f"it has no native {case.pattern} pattern, and would need many kernel calls"
        return None if self.last_resort else self.tiles_refusal(case)

    def tiles_refusal(self, case: Case) -> str | None:
        """Return why a GPU would have to call the kernel once for each head and row of tiles, or None."""
        if case.pattern != "tiles" or case.device != "cuda" or self.takes_any_tiles:
            return None
        if "tiles" not in self.capabilities.patterns:
            return "it takes no tile map"
        if not case.whole_tiles:
            return f"it takes only tiles of {NATIVE_TILE} that no ring cuts through, without causal or key_mask"
        return None

    def refusal(self, case: Case) -> str | None:
        """Return why this backend cannot run `case`, or None if it can. The kernels are not loaded."""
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
