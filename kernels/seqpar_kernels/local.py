"""Run one backend on one block of queries and keys, and adapt the inputs and outputs to what its kernels support."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .backend import Capabilities, Kernels
from .contract import NATIVE_TILE, BackwardInputs, Case, Grads, Part, Scales, accumulation_dtype
from .errors import UsageError
from .kernel_calls import CallSplitter, KernelCall, edge_mask
from .merging import Merger, accumulate, to_out_layout
from .regions import ALL, Region


class KernelInput(NamedTuple):
    """A block of queries and keys. Only the scores in `region` count; None means all that `key_mask` allows."""

    q: Tensor
    k: Tensor
    v: Tensor
    key_mask: Tensor | None = None
    region: Region | None = None
    scales: Scales | None = None  # only for a kernel that takes codes, whose calls always cover the whole block


@dataclass(frozen=True)
class LocalKernel:
    """A loaded backend, set up for one `Case`. Its methods do not use autograd: callers run `backward` themselves."""

    name: str
    capabilities: Capabilities
    kernels: Kernels
    case: Case
    scale: float
    edge_kernel: Callable[[], "LocalKernel"]  # returns a kernel that accepts a mask of (batch, queries, keys)

    def forward(self, block: KernelInput, merger: Merger, more: bool = False) -> None:
        """Attend to the block and add the result to `merger`. `more` says that further keys will follow."""
        first, calls = _peek(self._kernel_calls(block))
        if self.kernels.fused and (more or len(first) > 1 or not merger.empty):
            for call in calls:  # each call gets the whole block, and merges its result in place
                self._call(block, call, merger.running())
            return
        for (batch, rows, heads), group in itertools.groupby(calls, lambda x: (x.batch, x.rows, x.heads)):
            target = KernelCall(rows, batch=batch, heads=heads)
            rows_block = _select_rows(block, target)
            parts = (self._select_and_run(rows_block, call) for call in group)
            if rows is batch is heads is ALL:
                for part in parts:
                    merger.add(part)
            else:
                out, lse = merger.running()
                accumulate((_slice_like_q(out, target), _slice_like_lse(lse, target)), parts)

    def backward(self, block: KernelInput, upstream: BackwardInputs) -> Grads:
        """Return this block's contribution to dq, dk and dv."""
        dout, dlse, out, lse = upstream
        # Kernels give NaN for an lse of -inf, and those rows have no attention weights anyway.
        lse = lse.masked_fill(lse == -math.inf, 0)

        def run_backward(call: KernelCall) -> Grads:
            kernel, narrowed = self._select_keys(_select_rows(block, call), call)
            rows = None if dlse is None else _slice_like_lse(dlse, call)
            start = BackwardInputs(
                _slice_like_q(dout, call), rows, _slice_like_q(out, call), _slice_like_lse(lse, call)
            )
            return kernel._backward_call(narrowed, call, start)

        first, calls = _peek(self._kernel_calls(block))
        if len(first) == 1 and first[0].rows is first[0].keys is first[0].batch is first[0].heads is ALL:
            return run_backward(first[0])
        dq, dk, dv = (torch.zeros_like(x, dtype=accumulation_dtype(x.dtype)) for x in block[:3])
        for call in calls:
            grads, kv_heads = run_backward(call), _kv_heads(block, call)
            _slice_like_q(dq, call).add_(grads[0])
            for total, grad in zip((dk, dv), grads[1:]):
                total[call.batch, :, kv_heads][:, call.keys] += grad
        return dq, dk, dv

    def _kernel_calls(self, block: KernelInput) -> Iterator[KernelCall]:
        """Yield the kernel calls that cover the block. None is empty, since empty tensors crash some kernels."""
        q, k, _, key_mask, region, _ = block
        if q.numel() == 0 or k.numel() == 0:
            return
        if region is None:
            yield KernelCall()
        else:
            masked, tokens = key_mask is not None, (q.shape[1], k.shape[1])
            yield from CallSplitter(self.capabilities, self.kernels.fused, masked, *tokens).calls(region)

    def _select_keys(self, block: KernelInput, call: KernelCall) -> tuple["LocalKernel", KernelInput]:
        """Narrow the block to the call's keys, and return the kernel that must run it with the narrowed block."""
        q, k, v, mask, _, scales = block
        if call.keys is not ALL:
            k, v, mask = k[:, call.keys], v[:, call.keys], None if mask is None else mask[:, call.keys]
        if call.edge is None:
            return self, KernelInput(q, k, v, mask, scales=scales)
        pairs = edge_mask(call.edge, q.device)
        return self.edge_kernel(), KernelInput(q, k, v, pairs if mask is None else pairs & mask[:, None])

    def _keywords(self, block: KernelInput, call: KernelCall) -> dict[str, Any]:
        for_codes = {} if block.scales is None else {"scales": block.scales, "dtype": self.case.dtype}
        return {"scale": self.scale, "causal": call.causal, "key_mask": block.key_mask, **for_codes, **call.keywords}

    def _select_and_run(self, block: KernelInput, call: KernelCall) -> Part:
        kernel, narrowed = self._select_keys(block, call)
        return kernel._call(narrowed, call, None)

    def _call(self, block: KernelInput, call: KernelCall, running: Part | None) -> Part:
        """Run the forward kernel once. A kernel that merges accumulates into `running`, if that is given."""
        (q, k, v), keywords, value_dim = self._pad_inputs(block), self._keywords(block, call), block.v.shape[3]
        if running is not None:
            return self.kernels.forward(q, k, v, running=running, **keywords)
        out, lse = self._check_result(self.kernels.forward(q, k, v, **keywords), q, v)
        if out.shape[3] != value_dim:
            out = out[..., :value_dim]
        # Kernels mark a row that sees no key with an lse of 0, +inf or NaN. Since 0 is also a valid lse, such rows are
        # found from the mask instead.
        if not self.kernels.fused and (seen := _rows_with_keys(block, call, self.case.masked)) is not None:
            out, lse = out.masked_fill_(to_out_layout(~seen), 0), lse.masked_fill(~seen, -math.inf)
        return out, lse

    def _check_result(self, part: Part, q: Tensor, v: Tensor) -> Part:
        """Check the shapes that the backend returned, and cast lse to the accumulation dtype."""
        batch, tokens, heads, _ = q.shape
        shapes = ((batch, tokens, heads, v.shape[3]), (batch, heads, tokens))
        if not isinstance(part, tuple) or tuple([getattr(x, "shape", None) for x in part]) != shapes:
            raise UsageError(f"backend {self.name!r} must return a tuple (out, lse) of shapes {shapes}")
        out, lse = part
        return out, lse if lse.dtype == accumulation_dtype(q.dtype) else lse.to(accumulation_dtype(q.dtype))

    def _backward_call(self, block: KernelInput, call: KernelCall, upstream: BackwardInputs) -> Grads:
        """Run the backward kernel for one call, and undo any padding and repetition of heads."""
        backward, (dout, dlse, out, lse) = self.kernels.backward, upstream
        assert backward is not None  # selection refuses such a backend before the forward pass
        kv_heads, head_dim, value_dim = block.k.shape[2], block.k.shape[3], block.v.shape[3]
        (q, k, v), keywords = self._pad_inputs(block), self._keywords(block, call)
        dout, out, lse = _pad(dout, v.shape[3]), _pad(out, v.shape[3]), lse.contiguous()
        if self.kernels.fused:
            dq, dk, dv = backward(dout, q, k, v, out, lse, dlse=dlse, **keywords)
        else:
            dq, dk, dv = backward(dout, q, k, v, out, lse, **keywords)
            if dlse is not None:
                # Vendor kernels drop dlse. They compute P * (dout . v - dout . out), so a second pass with v = 0
                # and dout . out = -dlse adds the missing P * dlse.
                unit = _pad(torch.ones_like(out[..., :1]), v.shape[3])
                more = backward(
                    unit, q, k, torch.zeros_like(v), (unit * -to_out_layout(dlse)).to(q.dtype), lse, **keywords
                )
                dq, dk = dq + more[0], dk + more[1]
        if k.shape[2] != kv_heads:
            dk, dv = (x.unflatten(2, (kv_heads, -1)).sum(3, dtype=lse.dtype) for x in (dk, dv))
        return dq[..., :head_dim], dk[..., :head_dim], dv[..., :value_dim]

    def _pad_inputs(self, block: KernelInput) -> tuple[Tensor, Tensor, Tensor]:
        """Return q, k and v with the head counts and sizes that the kernel needs. Zero padding changes no result."""
        (q, k, v), (head_dim, value_dim) = block[:3], self._dims
        if not self.capabilities.gqa and k.shape[2] != q.shape[2]:
            k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
        return _pad(q, head_dim), _pad(k, head_dim), _pad(v, value_dim)

    @functools.cached_property
    def _dims(self) -> tuple[int, int]:
        """The padded head sizes of q and k, and of v."""
        can, case = self.capabilities, self.case
        head_dim, value_dim = (dim + -dim % can.dim_multiple for dim in (case.head_dim, case.value_dim))
        if not can.any_value_dim and (case.arch, head_dim, value_dim) not in can.native_dims:
            head_dim = value_dim = max(head_dim, value_dim)
        return head_dim, value_dim


def _peek(calls: Iterator[KernelCall]) -> tuple[list[KernelCall], Iterator[KernelCall]]:
    """Return the first two calls, and an iterator over all of them.

    The calls are made lazily, because all their key indices together would take memory quadratic in the tokens.
    """
    first = list(itertools.islice(calls, 2))
    return first, itertools.chain(first, calls)


def _pad(x: Tensor, dim: int) -> Tensor:
    if x.shape[3] != dim:
        x = F.pad(x, (0, dim - x.shape[3]))
    # Kernels assume a last stride of 1 without checking. GPU kernels also need rows aligned to 16 bytes. CPU kernels
    # round differently on misaligned rows, so the backward pass would not reproduce the forward's scores.
    batch, token, head, last = x.stride()
    misaligned = math.gcd(x.storage_offset(), batch, token, head) * x.itemsize % 16
    return x.clone(memory_format=torch.contiguous_format) if misaligned or last != 1 else x


def _rows_with_keys(block: KernelInput, call: KernelCall, masked: bool) -> Tensor | None:
    """Return which rows see a key, as a bool tensor that broadcasts to (batch, heads, queries), or None if all do."""
    mask, queries = block.key_mask, block.q.shape[1]
    if (keep := call.keywords.get("keep")) is not None:
        return keep.any(3).repeat_interleave(NATIVE_TILE, 2)[:, :, :queries]
    if mask is None or not masked:  # a pattern's edge mask alone leaves every row at least one key
        return None
    if mask.ndim == 3:
        return mask.any(2)[:, None]
    return (mask.cumsum(1)[:, -queries:] > 0 if call.causal else mask.any(1, keepdim=True))[:, None]


def _slice_like_q(x: Tensor, call: KernelCall) -> Tensor:
    """Select the call's part of a tensor that is laid out like q: (batch, tokens, heads, dim)."""
    return x if call.rows is call.batch is call.heads is ALL else x[call.batch, call.rows, call.heads]


def _slice_like_lse(x: Tensor, call: KernelCall) -> Tensor:
    """Select the call's part of a tensor that is laid out like lse: (batch, heads, tokens)."""
    return x[call.batch, call.heads, call.rows]


def _select_rows(block: KernelInput, call: KernelCall) -> KernelInput:
    """Narrow the block to the call's batch rows, queries and heads."""
    q, k, v, mask, _, scales = block
    if call.batch is not ALL or call.heads is not ALL:
        k, v = (x[call.batch, :, _kv_heads(block, call)] for x in (k, v))
        mask = None if mask is None else mask[call.batch]
    return KernelInput(_slice_like_q(q, call), k, v, mask, scales=scales)


def _kv_heads(block: KernelInput, call: KernelCall) -> slice:
    if call.heads is ALL:
        return ALL
    head = call.heads.start // (block.q.shape[2] // block.k.shape[2])
    return slice(head, head + 1)
