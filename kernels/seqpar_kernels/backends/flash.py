"""Shared by the flash-attn backends: binding to a release's signatures, and passing key masks as varlen batches."""

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import Capabilities, Kernels
from ..contract import HALF, Grads, Part

# Removing masked keys moves the causal diagonal, so these backends support a key mask or `causal`, but not both at
# once.
FLASH_CAPABILITIES = Capabilities(
    devices=("cuda",),
    dtypes=HALF,
    max_head_dim=256,
    causal="bottom-right",
    key_mask=True,
    patterns=("window", "packed"),
    gqa=True,
    dim_multiple=8,
)
HOPPER = replace(FLASH_CAPABILITIES, archs=range(80, 91), native_dims=((90, 192, 128),))

FORWARD = ("q", "k", "v", "softmax_scale", "causal")
BACKWARD = (*FORWARD, "dout", "out", "softmax_lse", "dq", "dk", "dv")
VARLEN = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")

Sequences = tuple[tuple[int, ...], tuple[int, ...]]

_RENAMED = {"causal": "is_causal", "softmax_lse": "lse"}


def bind(owner: object, name: str, given: tuple[str, ...], defaults: Mapping[str, object]) -> Callable[..., Any]:
    """Wrap `owner.name` to accept `window` and the keywords in `given`, however this release orders and spells them.

    Its other required parameters take their value from `defaults`. A release that lacks a parameter of ours, or
    requires one that we do not know, raises ImportError: nothing is dropped or guessed.
    """
    function = getattr(owner, name, None)
    if function is None:
        raise ImportError(f"this release has no {name}")
    # A torch custom op hides its signature behind (*args, **kwargs).
    parameters = inspect.signature(getattr(function, "_init_fn", function)).parameters
    spelling = {ours: ours if ours in parameters else _RENAMED.get(ours, ours) for ours in given}
    required = {key for key, p in parameters.items() if p.default is p.empty} - set(spelling.values())
    window_names = ("window_size",) if "window_size" in parameters else ("window_size_left", "window_size_right")
    if unknown := ({*spelling.values(), *window_names} - set(parameters)) | (required - set(defaults)):
        raise ImportError(f"this release's {name} has a signature that seqpar does not know: {sorted(unknown)}")
    fixed = {key: defaults[key] for key in required}

    def call(window: tuple[int, int] | None = None, **values: Any) -> Any:
        limits = {} if window is None else dict(zip(window_names, [window] if len(window_names) == 1 else window))
        return function(**fixed | limits, **{spelling[key]: value for key, value in values.items()})

    return call


# cached, because every block of a model asks for the same offsets and a copy to the GPU synchronises
@functools.lru_cache(maxsize=64)
def _offsets(ends: tuple[int, ...], batch: int, device: torch.device) -> tuple[Tensor, int]:
    """Return cu_seqlens for the flattened batch, and the length of the longest sequence."""
    flat = [0, *(row * ends[-1] + end for row in range(batch) for end in ends[1:])]
    return torch.tensor(flat, dtype=torch.int32, device=device), max(b - a for a, b in itertools.pairwise(ends))


@dataclass(frozen=True)
class VarlenBatch:
    """A batch in flash-attn's varlen layout. Masked keys are sorted to the end, which needs no host synchronisation."""

    order: Tensor | None  # a permutation of (batch * keys,) that puts the unmasked keys first
    arguments: dict[str, Any]

    @staticmethod
    def of(q: Tensor, k: Tensor, key_mask: Tensor | None, sequences: Sequences | None) -> "VarlenBatch":
        if sequences is not None:
            (q_ends, longest_q), (k_ends, longest_k) = (_offsets(ends, q.shape[0], q.device) for ends in sequences)
            return VarlenBatch(None, dict(zip(VARLEN, (q_ends, k_ends, longest_q, longest_k))))
        rows = torch.arange(q.shape[0] + 1, dtype=torch.int32, device=q.device)
        order, ends = None, rows * k.shape[1]
        if key_mask is not None:
            order = (~key_mask).flatten().to(torch.uint8).argsort(stable=True)
            ends = F.pad(key_mask.sum(1).cumsum(0, dtype=torch.int32), (1, 0))
        return VarlenBatch(order, dict(zip(VARLEN, (rows * q.shape[1], ends, q.shape[1], k.shape[1]))))

    def keys(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1) if self.order is None else x.flatten(0, 1)[self.order]

    def unpack_keys(self, x: Tensor, batch: int) -> Tensor:
        if self.order is not None:
            x = torch.empty_like(x).index_copy_(0, self.order, x)
        return x.unflatten(0, (batch, -1))


@dataclass(frozen=True)
class FlashFunctions:
    """The bound functions of one release. The forwards return `(out, lse, ...)`; the backwards fill dq, dk and dv."""

    dense: Callable[..., Any] | None
    varlen: Callable[..., Any]
    dense_backward: Callable[..., Any] | None = None
    varlen_backward: Callable[..., Any] | None = None

    def kernels(self) -> Kernels:
        return Kernels(self.forward, self.backward if self.varlen_backward else None)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        key_mask: Tensor | None,
        sequences: Sequences | None = None,
        **options: Any,
    ) -> Part:
        if key_mask is None and sequences is None and self.dense is not None:
            return tuple(self.dense(q=q, k=k, v=v, softmax_scale=scale, **options)[:2])
        packing, batch = VarlenBatch.of(q, k, key_mask, sequences), q.shape[0]
        inputs = {"q": q.flatten(0, 1), "k": packing.keys(k), "v": packing.keys(v)}
        out, lse = self.varlen(**inputs, **packing.arguments, softmax_scale=scale, **options)[:2]
        # The varlen lse is (heads, all rows).
        return out.unflatten(0, (batch, -1)), lse.unflatten(1, (batch, -1)).transpose(0, 1)

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        *,
        scale: float,
        key_mask: Tensor | None,
        sequences: Sequences | None = None,
        **options: Any,
    ) -> Grads:
        assert self.dense_backward is not None and self.varlen_backward is not None
        options["softmax_scale"] = scale
        if key_mask is None and sequences is None:
            dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
            self.dense_backward(dout=dout, q=q, k=k, v=v, out=out, softmax_lse=lse, dq=dq, dk=dk, dv=dv, **options)
            return dq, dk, dv
        packing, batch = VarlenBatch.of(q, k, key_mask, sequences), q.shape[0]
        dout, q, out, k, v = dout.flatten(0, 1), q.flatten(0, 1), out.flatten(0, 1), packing.keys(k), packing.keys(v)
        lse = lse.transpose(0, 1).flatten(1).contiguous()
        dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))  # the kernel leaves masked keys unwritten
        options |= packing.arguments
        self.varlen_backward(dout=dout, q=q, k=k, v=v, out=out, softmax_lse=lse, dq=dq, dk=dk, dv=dv, **options)
        return dq.unflatten(0, (batch, -1)), packing.unpack_keys(dk, batch), packing.unpack_keys(dv, batch)
