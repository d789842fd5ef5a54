"""Training on Ulysses alone, where the forward pass keeps what it received, so that only gradients are sent again.

If the heads divide evenly, a rank's heads of all tokens are no larger than its tokens of all heads.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from seqpar_kernels.contract import AttentionInputs, AttentionOptions, BackwardInputs, Part
from seqpar_kernels.merging import to_out_layout

from ..comm import Comm, Transfer
from ..mesh import Mesh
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


def attention(context: RankContext, inputs: AttentionInputs, comm: Comm) -> Tensor:
    return _Attention.apply(inputs.q, inputs.k, inputs.v, context, comm)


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
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, context: RankContext, comm: Comm) -> Tensor:
        inputs = context.redistributed(AttentionInputs(q, k, v), comm)
        forward = _Forward(context, inputs)
        forward.run(context.schedule.forward)
        ctx.save_for_backward(*forward.kept)
        ctx.context, ctx.comm, ctx.shapes = context, comm, [x.shape for x in inputs[:3]]
        return forward.shard_of_out(comm)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        context, comm = ctx.context, ctx.comm
        queries, keys = context.schedule.queries, context.schedule.keys
        # The loop reads only the shapes and the dtype of the shards, so these take no memory.
        q, k, v = (dout.new_empty(()).expand(shape) for shape in ctx.shapes)
        backward = _Backward(
            context, AttentionInputs(q, k, v), BackwardInputs(queries.redistribute(dout, comm), None, q, q)
        )
        backward.kept = ctx.saved_tensors
        backward.run(context.schedule.backward)
        dk, dv = (keys.restore_shard(x, comm) for x in (backward.dk, backward.dv))
        return queries.restore_shard(backward.dq, comm), dk, dv, None, None
