"""`seqpar.attention`: checks, agreement between the ranks, and the steps around the loops."""

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from seqpar_kernels import contract
from seqpar_kernels.api import local_attention
from seqpar_kernels.autograd import attention_op
from seqpar_kernels.contract import Inputs, Options, Part, Upstream
from seqpar_kernels.errors import UsageError
from seqpar_kernels.local import LocalKernel
from seqpar_kernels.merging import nothing, per_row, sinks_grad
from seqpar_kernels.selection import kernel_for, requested

from ..comm.agreement import Report, agree
from ..mesh import Mesh, check_mesh
from ..torch_private import is_fake
from . import loops
from .schedule import make_schedule
from .stripes import Stripes


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mesh: Mesh,
    scale: float | None = None,
    causal: bool = False,
    key_mask: Tensor | None = None,
    sinks: Tensor | None = None,
    backend: str = "auto",
    lengths: Sequence[int] | None = None,
    return_lse: bool = False,
    wire: str | None = None,
    **not_offered: object,
) -> Any:
    """This rank's shard of attention over all ranks' shards: `out`, or `(out, lse)` with `return_lse`.

    q, k, v: (batch, this rank's tokens, heads, head_dim). Shards may be uneven or empty.
    causal: in the order of the gathered sequence, aligned bottom-right.
    key_mask: bool (batch, this rank's keys), True = attend.
    sinks: (heads,) logits that join the softmax denominator, the same on every rank.
    lengths: every rank's token count. With it, the ranks neither exchange counts nor check each other's arguments.
    wire: "fp8" halves the bytes of half-precision transfers. Lossy, and for inference only.
    """
    check_mesh(mesh)

    def check() -> tuple[Inputs, Options]:
        contract.refuse_options(not_offered)
        inputs, options = contract.checked(Inputs(q, k, v, key_mask, sinks), scale, causal, backend, return_lse)
        mesh.check_device("q", q)
        check_wire(wire)
        if wire and options.training:
            raise UsageError(f"wire={wire!r} has no backward pass, and an input requires grad")
        return inputs, options

    def report() -> Report:
        fields, counts = _report(mesh, *check(), wire)
        given = {"scale": float(q.shape[3] ** -0.5 if scale is None else scale)}  # with its sign
        return {**fields, **given, "requires_grad": [contract.needs_grad(x) for x in (q, k, v, sinks)]}, counts

    q_lengths: list[int] = []
    k_lengths: list[int] = []
    if lengths is None and not torch.compiler.is_compiling():  # compiled code leaves this to the operator
        q_lengths, k_lengths = _agreed_lengths(mesh, report)
    inputs, options = check()
    if lengths is not None:
        q_lengths = k_lengths = mesh.check_lengths(lengths, q.shape[1])
        mesh.check_lengths(lengths, k.shape[1])
    if mesh.size == 1:
        out, lse = local_attention(inputs, options)
    else:
        out, lse = _parallel_attention(inputs, options, mesh.key, wire, q_lengths, k_lengths)
    return (out, lse) if return_lse else out


def check_wire(wire: str | None) -> None:
    if wire not in (None, "fp8"):
        raise UsageError(f"wire must be None (exact) or 'fp8', got {wire!r}")


def _agreed_lengths(mesh: Mesh, report: Callable[[], Report]) -> tuple[list[int], list[int]]:
    counts = agree(mesh.groups.sequence, "seqpar.attention", report)
    return [row[0] for row in counts], [row[1] for row in counts]


def _report(mesh: Mesh, inputs: Inputs, options: Options, wire: str | None) -> Report:
    kernel_for(inputs, options)  # a backend that cannot serve one rank must be every rank's error
    q, _, v, key_mask, sinks = inputs
    fields = {
        "the mesh": f"ulysses {mesh.ulysses} x ring {mesh.ring}",
        "overlap": mesh.overlap,
        "q's shape": f"(batch {q.shape[0]}, heads {q.shape[2]}, head_dim {q.shape[3]})",
        "k's and v's shape": f"(heads {v.shape[2]}, v's head_dim {v.shape[3]})",
        "dtype": q.dtype,
        "key_mask": "absent" if key_mask is None else "given",
        "sinks": "absent" if sinks is None else _digest(sinks),
        "backend": requested(options.backend),
        "wire": wire,
        "requires_grad": options.training,
        "scale": options.scale,
        "causal": options.causal,
        "return_lse": options.return_lse,
    }
    return fields, (q.shape[1], v.shape[1])


def _digest(sinks: Tensor) -> str:
    if sinks.is_meta or is_fake(sinks):
        return "given"
    return f"given with checksum {zlib.crc32(repr(sinks.tolist()).encode()):08x}"


class _Call:
    """What the forward and backward passes both set up: the whole mask and, if causal, the stripes."""

    def __init__(
        self,
        q: Tensor,
        v: Tensor,
        key_mask: Tensor | None,
        kernel: LocalKernel,
        wire: str | None,
        mesh: Mesh,
        q_lengths: list[int],
        k_lengths: list[int],
    ) -> None:
        comm = mesh.groups.sequence
        whole_mask = None if key_mask is None else comm.gather(key_mask, 1, k_lengths)
        self.q_stripes = self.k_stripes = None
        if kernel.case.causal and mesh.ring > 1:
            self.q_stripes, self.k_stripes = (Stripes.of(comm, mesh.grid, n) for n in (q_lengths, k_lengths))
            q_lengths, k_lengths = self.q_stripes.lengths, self.k_stripes.lengths
        self.schedule = make_schedule(mesh, kernel, q, v, q_lengths, k_lengths, whole_mask, wire)


def _dealt(stripes: Stripes | None, *tensors: Tensor | None) -> list[Any]:
    return [x if stripes is None or x is None else stripes.deal(x) for x in tensors]


def _undealt(stripes: Stripes | None, *tensors: Tensor | None) -> list[Any]:
    return [x if stripes is None or x is None else stripes.undeal(x) for x in tensors]


def _forward(
    inputs: Inputs, options: Options, mesh_key: int, wire: str | None, q_lengths: list[int], k_lengths: list[int]
) -> Part:
    mesh, (q, k, v, key_mask, sinks) = Mesh.find(mesh_key), inputs
    if not q_lengths:
        q_lengths, k_lengths = _agreed_lengths(mesh, functools.partial(_report, mesh, inputs, options, wire))
    kernel = kernel_for(inputs, options)
    if q.shape[0] == 0 or q.shape[2] == 0:
        out, lse = nothing(q, v)
        return out.to(q.dtype), lse
    call = _Call(q, v, key_mask, kernel, wire, mesh, q_lengths, k_lengths)
    (q_dealt,), (k, v) = _dealt(call.q_stripes, q), _dealt(call.k_stripes, k, v)
    want_lse = options.return_lse or options.training
    out, lse = _undealt(call.q_stripes, *loops.forward(call.schedule, q_dealt, k, v, sinks, want_lse))
    if lse is None:  # nobody reads it, but the operator has one signature
        return out, q.new_empty(q.shape[0], q.shape[2], q.shape[1], dtype=contract.wide(q.dtype))
    return out, lse.squeeze(3).transpose(1, 2).clone(memory_format=torch.contiguous_format)


def _backward(
    upstream: Upstream,
    inputs: Inputs,
    options: Options,
    mesh_key: int,
    wire: str | None,
    q_lengths: list[int],
    k_lengths: list[int],
) -> list[Tensor]:
    mesh, (q, k, v, key_mask, sinks), (dout, dlse, out, lse) = Mesh.find(mesh_key), inputs, upstream
    if q.shape[0] == 0 or q.shape[2] == 0:
        return [x.new_zeros(x.shape) for x in (q, k, v, sinks) if x is not None]
    if not q_lengths:  # the forward pass has compared the rest
        q_lengths, k_lengths = _agreed_lengths(mesh, lambda: ({}, (q.shape[1], k.shape[1])))
    call = _Call(q, v, key_mask, kernel_for(inputs, options), wire, mesh, q_lengths, k_lengths)
    by_query = _dealt(call.q_stripes, dout, None if dlse is None else per_row(dlse), out, per_row(lse), q)
    dq, dk, dv = loops.backward(call.schedule, *by_query, *_dealt(call.k_stripes, k, v))
    grads = [*_undealt(call.q_stripes, dq), *_undealt(call.k_stripes, dk, dv)]
    if sinks is not None:
        grads.append(mesh.groups.sequence.sum(sinks_grad(upstream, sinks)).to(sinks.dtype))
    return grads


_parallel_attention = attention_op(
    "seqpar::attention", _forward, _backward, "int mesh, str? wire, SymInt[] q_lengths, SymInt[] k_lengths"
)
