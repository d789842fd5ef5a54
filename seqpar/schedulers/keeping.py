"""Training on Ulysses alone, where the forward pass keeps what it received, so that only gradients are sent again.

If the heads divide evenly, a rank's heads of all tokens are no larger than its tokens of all heads.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from seqpar_kernels.contract import AttentionInputs, AttentionOptions, BackwardInputs, Part
from seqpar_kernels.fused.operators import OUTSIDE_CUDA_GRAPHS
from seqpar_kernels.merging import to_out_layout

from ..comm import Transfer
from ..comm.base import KeyedObject
from ..mesh import Mesh
from ..torch_private.selective import hidden_from_policy, is_policy_watching
from .context import RankContext
from .loops import BackwardLoop, ForwardLoop
from .steps import Post, Return, TokenSubset
from .ulysses import RoundTensors

_KEPT_IN_A_ROUND = 5  # q, k, v, out and lse


def applies(mesh: Mesh, inputs: AttentionInputs, options: AttentionOptions) -> bool:
    """Return whether a call can keep its exchanged tensors. An operator under torch.compile can save only shards."""
    q, k = inputs.q, inputs.k
    plain = options.training and not options.return_lse and inputs.sinks is None and not torch.compiler.is_compiling()
    return plain and mesh.ring == 1 < mesh.ulysses and q.shape[0] * q.shape[2] > 0 and k.shape[2] % mesh.ulysses == 0


Lengths = tuple[list[int], list[int]]


def attention(mesh: Mesh, inputs: AttentionInputs, options: AttentionOptions, lengths: Lengths) -> Tensor:
    return _Attention.apply(inputs.q, inputs.k, inputs.v, _Call(mesh, inputs, options, lengths))


class _Call(KeyedObject):
    """What the two passes of one call share."""

    @hidden_from_policy
    def __init__(self, mesh: Mesh, inputs: AttentionInputs, options: AttentionOptions, lengths: Lengths) -> None:
        super().__init__()
        self.context, self.comm = RankContext(mesh, inputs, options, None, lengths), mesh.groups.sequence


def _forward(q: Tensor, k: Tensor, v: Tensor, call_key: int) -> list[Tensor]:
    """Return this rank's shard of the output, followed by the tensors to keep."""
    call = _Call.find(call_key)
    forward = _Forward(call.context, call.context.redistributed(AttentionInputs(q, k, v), call.comm))
    forward.run(call.context.schedule.forward)
    return [forward.shard_of_out(call.comm), *forward.kept]


# A selective checkpoint that saves this operator saves what it keeps too, so the exchange is not repeated. It is not a
# `custom_op`, whose results may not share memory, as the q, k and v that arrive in one buffer do.
torch.library.define(
    "seqpar::ulysses_attention", "(Tensor q, Tensor k, Tensor v, int call) -> Tensor[]", tags=OUTSIDE_CUDA_GRAPHS
)
torch.library.impl("seqpar::ulysses_attention", "default", _forward)


class _Forward(ForwardLoop):
    """After `run`, `kept` holds each round's q, k, v, out and lse, for this rank's heads of all tokens."""

    def __init__(self, context: RankContext, inputs: AttentionInputs) -> None:
        super().__init__(context, inputs, False, inputs.q.dtype)
        self.kept: list[Tensor] = []
        self._parts: dict[TokenSubset, Part] = {}

    def finished(self, step: Return) -> Part:
        self._parts[step.queries] = part = super().finished(step)
        if step.queries != "others":  # this is the round's last step
            (q,), k, v, _ = self.arrived[step.round]
            out, lse = part
            if step.queries == "own":  # those tokens come first in the gathered tensors
                others = self._parts["others"]
                out, lse = torch.cat([out, others[0]], 1), torch.cat([lse, others[1]], 2)
            self.kept += [q, k, v, out, to_out_layout(lse)]
            self._parts.clear()
        return part


class _Backward(BackwardLoop):
    """Exchanges only the gradient of the output."""

    kept: tuple[Tensor, ...]

    def post(self, step: Post) -> Transfer[Any]:
        if step.kind != "inputs":
            return super().post(step)
        q, k, v, out, lse = self.kept[step.round * _KEPT_IN_A_ROUND :][:_KEPT_IN_A_ROUND]
        transfer = self.context.ulysses.scatter_by_query(self.upstream.dout, self.context.rounds[step.round])
        return transfer.then(lambda dout: RoundTensors([q, dout, out, lse], k, v, None))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, call: _Call) -> Tensor:
        out, *kept = (torch.ops.seqpar.ulysses_attention if is_policy_watching() else _forward)(q, k, v, call.key)
        ctx.save_for_backward(*kept)
        ctx.call, ctx.shapes = call, [x.shape[2:] for x in (q, k, v)]
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        context, comm = ctx.call.context, ctx.call.comm
        queries, keys, rank = context.schedule.queries, context.schedule.keys, context.ulysses.comm.rank
        lengths = [context.ulysses.q_lengths[rank], *[context.ulysses.k_lengths[rank]] * 2]
        # The loop reads only the shapes and the dtype of the shards, so these take no memory.
        q, k, v = (dout.new_empty(()).expand(len(dout), n, *shape) for n, shape in zip(lengths, ctx.shapes))
        backward = _Backward(
            context, AttentionInputs(q, k, v), BackwardInputs(queries.redistribute(dout, comm), None, q, q)
        )
        backward.kept = ctx.saved_tensors
        backward.run(context.schedule.backward)
        dk, dv = (keys.restore_shard(x, comm) for x in (backward.dk, backward.dv))
        return queries.restore_shard(backward.dq, comm), dk, dv, None
