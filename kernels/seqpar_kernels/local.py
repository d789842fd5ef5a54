"""Run one backend on one block of queries and keys, bridging the gap between its kernels and the contract."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .backend import Capabilities, Kernels
from .contract import Case, Grads, Part, Upstream, wide
from .errors import UsageError
from .merging import accumulate, nothing, per_row

_ALL = slice(None)


@dataclass(frozen=True)
class LocalKernel:
    """A loaded backend, fixed to one case. Nothing here is differentiable: callers own the backward pass."""

    name: str
    capabilities: Capabilities
    kernels: Kernels
    case: Case
    scale: float

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool = False,
        key_mask: Tensor | None = None,
        running: Part | None = None,
        more: bool = False,
    ) -> Part:
        """These keys merged into `running`, which is consumed. `more` says that further keys will follow.

        out is in q's dtype if one kernel call made it, and wide otherwise: the caller casts once, at the end.
        """
        if running is None and more and self.kernels.fused:
            running = nothing(q, v)
        for rows, keys, diagonal in self._tiles(q, k, causal):
            tile = (_cut(q, rows), _cut(k, keys), _cut(v, keys), diagonal, _cut_mask(key_mask, keys))
            if rows is _ALL:
                running = self._attend(*tile, running)
            else:
                out, lse = running or nothing(q, v)
                running = out.to(lse.dtype), lse
                self._attend(*tile, (running[0][:, rows], lse[:, :, rows]))
        return running or nothing(q, v)

    def backward(
        self, upstream: Upstream, q: Tensor, k: Tensor, v: Tensor, causal: bool = False, key_mask: Tensor | None = None
    ) -> Grads:
        """These keys' share of the gradients."""
        dout, dlse, out, lse = upstream
        lse = lse.masked_fill(lse == -math.inf, 0)  # kernels give NaN for -inf; those rows have no weight anyway
        tiles = list(self._tiles(q, k, causal))
        if len(tiles) == 1 and tiles[0][:2] == (_ALL, _ALL):
            return self._differentiate(dout, dlse, q, k, v, out, lse, tiles[0][2], key_mask)
        dq, dk, dv = (torch.zeros_like(x, dtype=wide(x.dtype)) for x in (q, k, v))
        for rows, keys, diagonal in tiles:
            grads = self._differentiate(
                dout[:, rows],
                None if dlse is None else dlse[:, :, rows],
                q[:, rows],
                k[:, keys],
                v[:, keys],
                out[:, rows],
                lse[:, :, rows],
                diagonal,
                _cut_mask(key_mask, keys),
            )
            for total, grad in zip((dq[:, rows], dk[:, keys], dv[:, keys]), grads):
                total.add_(grad)
        return dq, dk, dv

    def _tiles(self, q: Tensor, k: Tensor, causal: bool) -> Iterator[tuple[slice, slice, bool]]:
        """(rows, keys, causal) for each kernel call. None is empty: that kills some kernels, process and all."""
        if q.numel() == 0 or k.numel() == 0:
            return
        prefix = k.shape[1] - q.shape[1]
        if not causal or q.shape[1] == 1:
            yield _ALL, _ALL, False
        elif prefix < 0:
            yield slice(-prefix, None), _ALL, True
        elif prefix > 0 and self.capabilities.causal == "top-left":
            yield _ALL, slice(prefix), False
            yield _ALL, slice(prefix, None), True
        else:
            yield _ALL, _ALL, True

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, causal: bool, key_mask: Tensor | None, running: Part | None
    ) -> Part:
        value_dim = v.shape[3]
        q, k, v = self._fit(q, k, v)
        options = {"scale": self.scale, "causal": causal, "key_mask": key_mask}
        if running is not None and self.kernels.fused:
            running = running[0].to(running[1].dtype), running[1]
            return self.kernels.forward(q, k, v, running=running, **options)
        out, lse = self._checked(self.kernels.forward(q, k, v, **options), q, v)
        if out.shape[3] != value_dim:
            out = out[..., :value_dim]
        if key_mask is not None and not self.kernels.fused:
            # Kernels mark a row with no key by 0, +inf or NaN, and 0 is also a legal lse: ask the mask instead.
            seen = key_mask.cumsum(1)[:, -q.shape[1] :] > 0 if causal else key_mask.any(1, keepdim=True)
            out, lse = out.masked_fill_(~seen[:, :, None, None], 0), lse.masked_fill(~seen[:, None], -math.inf)
        return (out, lse) if running is None else accumulate(running, (out, lse))

    def _checked(self, part: Part, q: Tensor, v: Tensor) -> Part:
        batch, tokens, heads, _ = q.shape
        shapes = ((batch, tokens, heads, v.shape[3]), (batch, heads, tokens))
        if not isinstance(part, tuple) or tuple([getattr(x, "shape", None) for x in part]) != shapes:
            raise UsageError(f"backend {self.name!r} must return a tuple (out, lse) of shapes {shapes}")
        out, lse = part
        return out, lse if lse.dtype == wide(q.dtype) else lse.to(wide(q.dtype))

    def _differentiate(
        self,
        dout: Tensor,
        dlse: Tensor | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        causal: bool,
        key_mask: Tensor | None,
    ) -> Grads:
        backward = self.kernels.backward
        assert backward is not None  # selection refuses such a backend before the forward pass
        kv_heads, head_dim, value_dim = k.shape[2], k.shape[3], v.shape[3]
        q, k, v = self._fit(q, k, v)
        dout, out, lse = _pad(dout, v.shape[3]), _pad(out, v.shape[3]), lse.contiguous()
        options = {"scale": self.scale, "causal": causal, "key_mask": key_mask}
        if self.kernels.fused:
            dq, dk, dv = backward(dout, q, k, v, out, lse, dlse=dlse, **options)
        else:
            dq, dk, dv = backward(dout, q, k, v, out, lse, **options)
            if dlse is not None:
                # Vendor kernels drop dlse. They compute P * (dout . v - dout . out), so a second pass with v = 0
                # and dout . out = -dlse adds the missing P * dlse.
                unit = _pad(torch.ones_like(out[..., :1]), v.shape[3])
                more = backward(unit, q, k, torch.zeros_like(v), (unit * -per_row(dlse)).to(q.dtype), lse, **options)
                dq, dk = dq + more[0], dk + more[1]
        if k.shape[2] != kv_heads:
            dk, dv = (x.unflatten(2, (kv_heads, -1)).sum(3, dtype=lse.dtype) for x in (dk, dv))
        return dq[..., :head_dim], dk[..., :head_dim], dv[..., :value_dim]

    def _fit(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Head counts and sizes that the kernel takes. Zero columns change no score and no kept output."""
        head_dim, value_dim = self._dims
        if not self.capabilities.gqa and k.shape[2] != q.shape[2]:
            k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
        return _pad(q, head_dim), _pad(k, head_dim), _pad(v, value_dim)

    @functools.cached_property
    def _dims(self) -> tuple[int, int]:
        can, case = self.capabilities, self.case
        head_dim, value_dim = (dim + -dim % can.dim_multiple for dim in (case.head_dim, case.value_dim))
        if not can.any_value_dim and (case.arch, head_dim, value_dim) not in can.native_dims:
            head_dim = value_dim = max(head_dim, value_dim)
        return head_dim, value_dim


def _pad(x: Tensor, dim: int) -> Tensor:
    if x.shape[3] != dim:
        x = F.pad(x, (0, dim - x.shape[3]))
    # Kernels assume a last stride of 1 without checking. A GPU's need rows that start on 16 bytes, and a CPU's round
    # differently without them, so that the backward pass would not find the forward's scores again.
    batch, token, head, last = x.stride()
    misaligned = math.gcd(x.storage_offset(), batch, token, head) * x.itemsize % 16
    return x.clone(memory_format=torch.contiguous_format) if misaligned or last != 1 else x


def _cut(x: Tensor, tokens: slice) -> Tensor:
    return x if tokens is _ALL else x[:, tokens]


def _cut_mask(key_mask: Tensor | None, keys: slice) -> Tensor | None:
    return None if key_mask is None else _cut(key_mask, keys)
