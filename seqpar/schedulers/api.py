"""Attention over a mesh: it checks the arguments, has the ranks agree on them, and runs the schedule."""

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from seqpar_kernels import contract, quantized
from seqpar_kernels.api import local_attention
from seqpar_kernels.autograd import OPERATOR_CONDITIONS, attention_op
from seqpar_kernels.contract import AttentionInputs, AttentionOptions, BackwardInputs, Part, Pattern
from seqpar_kernels.errors import UsageError
from seqpar_kernels.merging import empty_part, sinks_grad, to_out_layout
from seqpar_kernels.selection import kernel_for, resolve_backend

from ..comm.agreement import RankReport, require_agreement
from ..mesh import Mesh, check_mesh
from ..torch_private import is_fake
from ..torch_private.selective import is_policy_watching
from . import error_meter, keeping
from .context import RankContext
from .int8 import Int8ForwardLoop
from .loops import BackwardLoop, ForwardLoop

OPERATOR_CONDITIONS.append(is_policy_watching)  # a selective checkpoint saves or recomputes attention as a whole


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
    pattern: Pattern | None = None,
    key_lengths: Sequence[int] | None = None,
    **not_offered: object,
) -> Any:
    """Attend over the tokens of all ranks, and return this rank's shard: `out`, or `(out, lse)` with `return_lse`.

    q, k, v: (batch, this rank's tokens, heads, head_dim). Shards may be uneven or empty.
    causal: mask by position in the gathered sequence, aligned bottom-right.
    key_mask: bool (batch, this rank's keys), where True means that the key is attended to.
    sinks: (heads,) logits that join the softmax denominator. They must be the same on every rank.
    lengths: every rank's token count. With it, the ranks neither exchange counts nor check each other's arguments.
    wire: "int8" halves half-precision transfers. It is lossy, and for inference only.
    pattern: a pattern from `seqpar.patterns`, by position in the gathered sequence, and the same on every rank.
    key_lengths: every rank's key count, if it differs from `lengths`, which must then be given too.
    """
    check_mesh(mesh)

    def check() -> tuple[AttentionInputs, AttentionOptions]:
        contract.refuse_options(not_offered)
        inputs, options = contract.validate_call(
            AttentionInputs(q, k, v, key_mask, sinks), scale, causal, backend, return_lse, pattern
        )
        mesh.check_device("q", q)
        check_wire(wire)
        if key_lengths is not None and lengths is None:
            raise UsageError("key_lengths needs lengths too")
        if wire and options.training:
            raise UsageError(f"wire={wire!r} has no backward pass, and an input requires grad")
        return inputs, options

    call: tuple[AttentionInputs, AttentionOptions] | None = None

    def report() -> RankReport:
        nonlocal call
        call = check()
        fields, counts = _report(mesh, *call, wire)
        # the scale as the caller gave it, including its sign
        given = {"scale": float(q.shape[3] ** -0.5 if scale is None else scale)}
        return {**fields, **given, "requires_grad": [contract.needs_grad(x) for x in (q, k, v, sinks)]}, counts

    q_lengths: list[int] = []
    k_lengths: list[int] = []
    if lengths is None and not torch.compiler.is_compiling():  # compiled code leaves this to the operator
        q_lengths, k_lengths = _agreed_lengths(mesh, report)
    inputs, options = call or check()
    if lengths is not None:
        q_lengths = mesh.check_lengths(lengths, q.shape[1])
        k_lengths = mesh.check_lengths(lengths if key_lengths is None else key_lengths, k.shape[1])
    if mesh.size == 1 and (options.training or backend not in error_meter.BACKENDS):
        out, lse = local_attention(inputs, options)
    elif mesh.size == 1:  # the error is measured inside the operator, where torch.compile does not see it
        out, lse = _parallel_attention(inputs, options, mesh.key, None, [q.shape[1]], [k.shape[1]])
    elif keeping.applies(mesh, inputs, options):
        contract.check_pattern_fits(inputs, options.rule, sum(q_lengths), sum(k_lengths))
        return keeping.attention(mesh, inputs, options, (q_lengths, k_lengths))
    else:
        out, lse = _parallel_attention(inputs, options, mesh.key, wire, q_lengths, k_lengths)
    return (out, lse) if return_lse else out


def check_wire(wire: str | None) -> None:
    if wire not in (None, "int8"):
        raise UsageError(f"wire must be None (exact) or 'int8', got {wire!r}")


def _agreed_lengths(mesh: Mesh, report: Callable[[], RankReport]) -> tuple[list[int], list[int]]:
    """Compare the ranks' reports, and return every rank's query count and key count."""
    counts = require_agreement(mesh.groups.sequence, "seqpar.attention", report)
    return [row[0] for row in counts], [row[1] for row in counts]


def _report(mesh: Mesh, inputs: AttentionInputs, options: AttentionOptions, wire: str | None) -> RankReport:
    """Return the fields that must be equal on all ranks, and this rank's query and key counts."""
    kernel_for(inputs, options)  # if the backend cannot serve one rank, every rank must raise
    q, _, v, key_mask, sinks, keep = inputs
    fields = {
        "the mesh": f"ulysses {mesh.ulysses} x ring {mesh.ring}",
        "overlap": mesh.overlap,
        "q's shape": f"(batch {q.shape[0]}, heads {q.shape[2]}, head_dim {q.shape[3]})",
        "k's and v's shape": f"(heads {v.shape[2]}, v's head_dim {v.shape[3]})",
        "dtype": q.dtype,
        "key_mask": "absent" if key_mask is None else "given",
        "sinks": "absent" if sinks is None else _digest(sinks),
        "backend": resolve_backend(options.backend),
        "wire": wire,
        "requires_grad": options.training,
        "scale": options.scale,
        "causal": options.rule.causal,
        "pattern": _short(options.rule.describe()),
        "the pattern's keep": "absent" if keep is None else _digest(keep),
        "return_lse": options.return_lse,
    }
    return fields, (q.shape[1], v.shape[1])


def _digest(x: Tensor) -> str:
    """Describe a tensor's values in a short string, for the ranks to compare."""
    if x.is_meta or is_fake(x):
        return "given"
    if x.dtype == torch.bool:  # a mask has too many values to list, so sum each row with random weights
        generator = torch.Generator().manual_seed(0)
        weights = torch.randint(2**30, x.shape[3:], generator=generator, device="cpu").to(x.device)
        return f"{tuple(x.shape)}, {_digest((x * weights).sum(3))}"
    return f"given with checksum {zlib.crc32(repr(x.tolist()).encode()):08x}"


def _short(text: str) -> str:
    return text if len(text) < 80 else f"{text[:60]}... with checksum {zlib.crc32(text.encode()):08x}"


def _forward(
    inputs: AttentionInputs,
    options: AttentionOptions,
    mesh_key: int,
    wire: str | None,
    q_lengths: list[int],
    k_lengths: list[int],
) -> Part:
    mesh = Mesh.find(mesh_key)
    if not q_lengths:
        q_lengths, k_lengths = _agreed_lengths(mesh, functools.partial(_report, mesh, inputs, options, wire))
    lengths = q_lengths, k_lengths
    out, lse = (
        local_attention(inputs, options) if mesh.size == 1 else _run_forward(inputs, options, mesh, wire, lengths)
    )
    meter = error_meter.active_meter(mesh)
    if meter is not None and error_meter.is_8_bit(resolve_backend(options.backend), wire):
        meter.observe(inputs, options, out, mesh, lengths)
    return out, lse


def _run_forward(
    inputs: AttentionInputs,
    options: AttentionOptions,
    mesh: Mesh,
    wire: str | None,
    lengths: tuple[list[int], list[int]],
) -> Part:
    (q, k, v, key_mask, sinks, _), comm = inputs, mesh.groups.sequence
    contract.check_pattern_fits(inputs, options.rule, *map(sum, lengths))
    if q.shape[0] == 0 or q.shape[2] == 0:
        kernel_for(inputs, options)  # a named backend that cannot serve is an error at any size
        out, lse = empty_part(q, v.shape[3])
        return out.to(q.dtype), lse
    context, want_lse, mean = RankContext(mesh, inputs, options, wire, lengths), options.return_lse, None
    if context.sends_codes:
        mean = quantized.key_mean(k, key_mask, comm.sum)
        forward: ForwardLoop = Int8ForwardLoop(context, inputs, mean, comm, want_lse or sinks is not None)
    else:
        forward = ForwardLoop(context, context.redistributed(inputs, comm), want_lse or options.training, q.dtype)
    forward.run(context.schedule.forward)
    out = forward.shard_of_out(comm)
    own_lse = forward.shard_of_lse(comm)
    if own_lse is None:  # the caller does not use lse, but the operator must still return a tensor for it
        return out, q.new_empty(q.shape[0], q.shape[2], q.shape[1], dtype=contract.accumulation_dtype(q.dtype))
    return (out, own_lse) if mean is None else quantized.undo_centring((out, own_lse), inputs, mean, options.scale)


def _backward(
    upstream: BackwardInputs,
    inputs: AttentionInputs,
    options: AttentionOptions,
    mesh_key: int,
    wire: str | None,
    q_lengths: list[int],
    k_lengths: list[int],
) -> list[Tensor]:
    mesh, (q, k, v, _, sinks, _), (dout, dlse, out, lse) = Mesh.find(mesh_key), inputs, upstream
    if q.shape[0] == 0 or q.shape[2] == 0:
        return [x.new_zeros(x.shape) for x in (q, k, v, sinks) if x is not None]
    if not q_lengths:  # the forward pass has already compared everything but the lengths
        q_lengths, k_lengths = _agreed_lengths(mesh, lambda: ({}, (q.shape[1], k.shape[1])))
    context, comm = RankContext(mesh, inputs, options, wire, (q_lengths, k_lengths)), mesh.groups.sequence
    queries, keys = context.schedule.queries, context.schedule.keys
    dlse = None if dlse is None else queries.redistribute(to_out_layout(dlse), comm)
    redistributed = BackwardInputs(
        queries.redistribute(dout, comm),
        dlse,
        queries.redistribute(out, comm),
        queries.redistribute(to_out_layout(lse), comm),
    )
    backward = BackwardLoop(context, context.redistributed(inputs, comm), redistributed)
    backward.run(context.schedule.backward)
    grads = [
        queries.restore_shard(backward.dq, comm),
        *(keys.restore_shard(x.to(k.dtype), comm) for x in (backward.dk, backward.dv)),
    ]
    if sinks is not None:
        grads.append(comm.sum(sinks_grad(upstream, sinks)).to(sinks.dtype))
    return grads


_parallel_attention = attention_op(
    "seqpar::attention", _forward, _backward, "int mesh, str? wire, SymInt[] q_lengths, SymInt[] k_lengths"
)
