"""Run the steps of a schedule, forward or backward.

In this module lse has the shape (batch, tokens, heads, 1), so that it can be sent in the same way as out.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from seqpar_kernels.contract import AttentionInputs, BackwardInputs, Part, accumulation_dtype
from seqpar_kernels.local import KernelInput
from seqpar_kernels.merging import Merger, finish, to_out_layout

from ..comm import Comm, Transfer
from ..comm.base import join_transfers
from .context import RankContext
from .rows import PackedRows
from .steps import Attend, Post, Return, ScheduleStep, TokenSubset, Wait
from .ulysses import RoundTensors, narrow_heads


class InputExchange:
    """Moves one rank's q, k and v through Ulysses and round the ring, and holds what has arrived."""

    def __init__(self, context: RankContext, inputs: AttentionInputs) -> None:
        self.context, self.inputs = context, inputs
        self.arrived: dict[int, RoundTensors] = {}  # the key is the round's index

    def q_side(self) -> list[Tensor]:
        """Return the tensors that have a row for each query, and so are exchanged together with q."""
        return [self.inputs.q]

    def post(self, step: Post) -> Transfer[Any]:
        """Start a transfer."""
        context, (_, k, v, *_) = self.context, self.inputs
        if step.kind == "inputs":
            return context.ulysses.to_head_shards(self.q_side(), k, v, context.rounds[step.round], context.hops > 1)
        held = self.arrived[step.round].ring_buffer
        assert held is not None
        return context.ring.pass_keys(step.hop, held)

    def receive(self, posted: Post, received: Any) -> None:
        """Store the result of a finished transfer."""
        if posted.kind == "inputs":
            self.arrived[posted.round] = received
        elif posted.kind == "keys":
            keys, held = received
            k, v = keys.tensors
            self.arrived[posted.round] = RoundTensors(self.arrived[posted.round].q_side, k, v, held)

    def tensors_for(self, step: Attend) -> tuple[Tensor, Tensor, Tensor]:
        """Return the round's q and the hop's k and v."""
        # These tokens are local, so this step does not wait for the round's transfer.
        if step.keys == "own":
            (q, k, v, *_), heads = self.inputs, self.context.heads(step.round)
            return narrow_heads(q, heads.q), narrow_heads(k, heads.kv), narrow_heads(v, heads.kv)
        arrived = self.arrived[step.round]
        return arrived.q_side[0], arrived.k, arrived.v


class ScheduleLoop(InputExchange, ABC):
    """Runs one pass of a schedule on one rank, and holds each buffer until the last step that needs it."""

    def run(self, steps: Iterable[ScheduleStep]) -> None:
        in_flight: dict[Post, Transfer[Any]] = {}
        for step in steps:
            match step:
                case Post():
                    in_flight[step] = self.post(step)
                case Wait(posted):
                    self.receive(posted, in_flight.pop(posted).wait())
                case Attend():
                    self.attend(step)
                case Return(index, "own"):
                    self.return_results(step).wait()
                case Return(index):
                    in_flight[Post("outputs", index)] = self.return_results(step)

    @abstractmethod
    def attend(self, step: Attend) -> None: ...

    @abstractmethod
    def return_results(self, step: Return) -> Transfer[Any]: ...


class ForwardLoop(ScheduleLoop):
    """The forward pass. After `run`, `out` (in `dtype`) and `lse` hold the results for this rank's assigned tokens."""

    def __init__(self, context: RankContext, inputs: AttentionInputs, want_lse: bool, dtype: torch.dtype) -> None:
        super().__init__(context, inputs)
        q, self.dtype = inputs.q, dtype
        self.out = q.new_empty(*q.shape[:3], inputs.v.shape[3], dtype=dtype)
        self.lse = q.new_empty(*q.shape[:3], 1, dtype=accumulation_dtype(dtype)) if want_lse else None
        self.mergers: dict[tuple[int, TokenSubset], Merger] = {}

    def block(self, step: Attend) -> KernelInput:
        return self.context.kernel_input(step, *self.tensors_for(step))

    def attend(self, step: Attend) -> None:
        context, block = self.context, self.block(step)
        merger = self.mergers.setdefault((step.round, step.queries), Merger(block.q, block.v))
        context.kernel.forward(block, merger, more=step.keys == "own" or step.hop + 1 < context.hops)

    def return_results(self, step: Return) -> Transfer[Any]:
        """Finish these queries' results, and start sending them to the ranks that own the tokens."""
        context, heads = self.context, self.context.rounds[step.round]
        out, lse = self.finished(step)
        if step.queries != "others":
            del self.arrived[step.round]
        transfers = [self.send_out(out, step)]
        if self.lse is not None:
            transfers.append(
                context.ulysses.to_token_shards(
                    to_out_layout(lse), context.ulysses.q_shard(self.lse, heads), step.queries
                )
            )
        return join_transfers(transfers)

    def finished(self, step: Return) -> Part:
        own = self.context.heads(step.round).q
        sinks = None if self.inputs.sinks is None else self.inputs.sinks[own.start : own.stop]
        return finish(self.mergers.pop((step.round, step.queries)), self.dtype, sinks)

    def send_out(self, out: Tensor, step: Return) -> Transfer[Any]:
        ulysses, heads = self.context.ulysses, self.context.rounds[step.round]
        # With no Ulysses and one round, this is already the whole result.
        if len(heads) == len(self.context.rounds) == 1:
            self.out = out.contiguous()
            return Transfer(lambda: None)
        return ulysses.to_token_shards(out, ulysses.q_shard(self.out, heads), step.queries)

    def shard_of_out(self, comm: Comm) -> Tensor:
        """Return the output for the tokens that the caller passed on this rank."""
        return self.context.schedule.queries.restore_shard(self.out, comm)

    def shard_of_lse(self, comm: Comm) -> Tensor | None:
        """Return lse for the same tokens, as (batch, heads, tokens), if it was wanted."""
        if self.lse is None:
            return None
        lse = self.context.schedule.queries.restore_shard(self.lse, comm)
        return lse.squeeze(3).transpose(1, 2).clone(memory_format=torch.contiguous_format)


class BackwardLoop(ScheduleLoop):
    """The backward pass. Unless the forward kept what it received (`keeping.py`), it exchanges q, k and v again."""

    def __init__(self, context: RankContext, inputs: AttentionInputs, upstream: BackwardInputs) -> None:
        super().__init__(context, inputs)
        q, k, v, *_ = inputs
        self.upstream = upstream
        # Under GQA several ranks may hold one kv head, and their gradients add up.
        self.shared = sum(len(heads.kv) for assigned in context.rounds for heads in assigned) > k.shape[2]
        self.dq = q.new_empty(q.shape)
        self.dk, self.dv = (
            x.new_zeros(x.shape, dtype=accumulation_dtype(x.dtype) if self.shared else None) for x in (k, v)
        )
        self.round_dq: Tensor | None = None  # dq of the current round
        self.hop_grads: PackedRows | None = None  # dk and dv that this rank computed in the current hop
        self.ring_grads: PackedRows | None = None  # dk and dv that the ring has accumulated so far

    def q_side(self) -> list[Tensor]:
        dout, dlse, out, lse = self.upstream
        return [self.inputs.q, dout, out, lse, *([] if dlse is None else [dlse])]

    def post(self, step: Post) -> Transfer[Any]:
        if step.kind != "grads":
            return super().post(step)
        assert self.hop_grads is not None
        transfer = self.context.ring.pass_grads(step.hop, self.hop_grads, self.ring_grads)
        self.hop_grads = self.ring_grads = None
        return transfer

    def receive(self, posted: Post, received: Any) -> None:
        if posted.kind == "grads":
            self.ring_grads = received
        else:
            super().receive(posted, received)

    def attend(self, step: Attend) -> None:
        (q, dout, out, *per_query), k, v, _ = self.arrived[step.round]
        lse, *dlse = (x.squeeze(3).transpose(1, 2) for x in per_query)
        upstream = BackwardInputs(dout, dlse[0] if dlse else None, out, lse)
        dq, *grads = self.context.kernel.backward(self.context.kernel_input(step, q, k, v), upstream)
        self.round_dq = dq.to(lse.dtype) if self.round_dq is None else self.round_dq.add_(dq)
        self.hop_grads = PackedRows.empty(self.round_dq, k.shape[1], [(x.shape[2], x.shape[3]) for x in (k, v)])
        for target, grad in zip(self.hop_grads.tensors, grads):
            target.copy_(grad)

    def return_results(self, step: Return) -> Transfer[Any]:
        assert self.round_dq is not None and self.ring_grads is not None
        ulysses, heads = self.context.ulysses, self.context.rounds[step.round]
        transfers = [ulysses.to_token_shards(self.round_dq, ulysses.q_shard(self.dq, heads))]
        for grad, total in zip(self.ring_grads.tensors, (self.dk, self.dv)):
            transfers.append(ulysses.to_token_shards(grad, ulysses.kv_shard(total, heads), add=self.shared))
        del self.arrived[step.round]
        self.round_dq = self.ring_grads = None
        return join_transfers(transfers)
