"""Run the steps of a schedule, forward or backward.

In this module lse has the shape (batch, tokens, heads, 1), so that it can be sent in the same way as out.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from seqpar_kernels.contract import Inputs, Upstream, wide
from seqpar_kernels.merging import Merger, finish, per_row

from ..comm import Transfer
from ..comm.base import together
from .rows import PackedRows
from .seat import Seat
from .steps import Attend, Post, Queries, Return, ScheduleStep, Wait
from .ulysses import RoundTensors, take


class ScheduleLoop(ABC):
    """Runs one pass of a schedule on one rank, and holds each buffer until the last step that needs it."""

    def __init__(self, seat: Seat, inputs: Inputs) -> None:
        self.seat, self.inputs = seat, inputs
        self.arrived: dict[int, RoundTensors] = {}  # the key is the round's index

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

    def post(self, step: Post) -> Transfer[Any]:
        """Start a transfer."""
        seat, (_, k, v, *_) = self.seat, self.inputs
        if step.leg == "inputs":
            return seat.ulysses.scatter(self.by_query(), k, v, seat.rounds[step.round], seat.hops > 1)
        held = self.arrived[step.round].held
        assert held is not None
        return seat.ring.pass_keys(step.hop, held)

    def receive(self, posted: Post, received: Any) -> None:
        """Store the result of a finished transfer."""
        if posted.leg == "inputs":
            self.arrived[posted.round] = received
        elif posted.leg == "keys":
            keys, held = received
            k, v = keys.tensors
            self.arrived[posted.round] = RoundTensors(self.arrived[posted.round].by_query, k, v, held)

    @abstractmethod
    def by_query(self) -> list[Tensor]:
        """Return the tensors that have a row for each query, and so are exchanged together with q."""

    @abstractmethod
    def attend(self, step: Attend) -> None: ...

    @abstractmethod
    def return_results(self, step: Return) -> Transfer[Any]: ...


class Forward(ScheduleLoop):
    """The forward pass. After `run`, `out` and `lse` hold the results for this rank's tokens."""

    def __init__(self, seat: Seat, inputs: Inputs, want_lse: bool) -> None:
        super().__init__(seat, inputs)
        q = inputs.q
        self.out = q.new_empty(*q.shape[:3], inputs.v.shape[3])
        self.lse = q.new_empty(*q.shape[:3], 1, dtype=wide(q.dtype)) if want_lse else None
        self.mergers: dict[tuple[int, Queries], Merger] = {}

    def by_query(self) -> list[Tensor]:
        return [self.inputs.q]

    def attend(self, step: Attend) -> None:
        seat, (q, k, v, *_) = self.seat, self.inputs
        # These tokens are local, so this step does not wait for the round's transfer.
        if step.keys == "own":
            heads = seat.heads(step.round)
            q, k, v = take(q, heads.q), take(k, heads.kv), take(v, heads.kv)
        else:
            (q,), k, v, _ = self.arrived[step.round]
        block = seat.block(step, q, k, v)
        merger = self.mergers.setdefault((step.round, step.queries), Merger(block.q, v))
        seat.kernel.forward(block, merger, more=step.keys == "own" or step.hop + 1 < seat.hops)

    def return_results(self, step: Return) -> Transfer[Any]:
        """Finish these queries' results, and start sending them to the ranks that own the tokens."""
        seat, heads, own = self.seat, self.seat.rounds[step.round], self.seat.heads(step.round).q
        if step.queries != "others":
            del self.arrived[step.round]
        sinks = None if self.inputs.sinks is None else self.inputs.sinks[own.start : own.stop]
        part = finish(self.mergers.pop((step.round, step.queries)), self.out.dtype, sinks)
        transfers = []
        # With no Ulysses and one round, this is already the whole result.
        if len(heads) == len(seat.rounds) == 1:
            self.out = part[0].contiguous()
        else:
            transfers.append(seat.ulysses.restore(part[0], seat.ulysses.queries(self.out, heads), step.queries))
        if self.lse is not None:
            transfers.append(seat.exact.restore(per_row(part[1]), seat.exact.queries(self.lse, heads), step.queries))
        return together(transfers)


class Backward(ScheduleLoop):
    """The backward pass. It exchanges q, k and v again, so that the forward pass saves only the rank's own shards."""

    def __init__(self, seat: Seat, inputs: Inputs, upstream: Upstream) -> None:
        super().__init__(seat, inputs)
        q, k, v, *_ = inputs
        self.upstream = upstream
        # Under GQA several ranks may hold one kv head, and their gradients add up.
        self.shared = sum(len(heads.kv) for assigned in seat.rounds for heads in assigned) > k.shape[2]
        self.dq = q.new_empty(q.shape)
        self.dk, self.dv = (x.new_zeros(x.shape, dtype=wide(x.dtype) if self.shared else None) for x in (k, v))
        self.round_dq: Tensor | None = None  # dq of the current round
        self.hop_grads: PackedRows | None = None  # dk and dv that this rank computed in the current hop
        self.ring_grads: PackedRows | None = None  # dk and dv that the ring has accumulated so far

    def by_query(self) -> list[Tensor]:
        dout, dlse, out, lse = self.upstream
        return [self.inputs.q, dout, out, lse, *([] if dlse is None else [dlse])]

    def post(self, step: Post) -> Transfer[Any]:
        if step.leg != "grads":
            return super().post(step)
        assert self.hop_grads is not None
        transfer = self.seat.ring.pass_grads(step.hop, self.hop_grads, self.ring_grads)
        self.hop_grads = self.ring_grads = None
        return transfer

    def receive(self, posted: Post, received: Any) -> None:
        if posted.leg == "grads":
            self.ring_grads = received
        else:
            super().receive(posted, received)

    def attend(self, step: Attend) -> None:
        (q, dout, out, *per_query), k, v, _ = self.arrived[step.round]
        lse, *dlse = (x.squeeze(3).transpose(1, 2) for x in per_query)
        upstream = Upstream(dout, dlse[0] if dlse else None, out, lse)
        dq, *grads = self.seat.kernel.backward(self.seat.block(step, q, k, v), upstream)
        self.round_dq = dq.to(lse.dtype) if self.round_dq is None else self.round_dq.add_(dq)
        self.hop_grads = PackedRows.empty(self.round_dq, k.shape[1], [(x.shape[2], x.shape[3]) for x in (k, v)])
        for target, grad in zip(self.hop_grads.tensors, grads):
            target.copy_(grad)

    def return_results(self, step: Return) -> Transfer[Any]:
        assert self.round_dq is not None and self.ring_grads is not None
        ulysses, heads = self.seat.ulysses, self.seat.rounds[step.round]
        transfers = [ulysses.restore(self.round_dq, ulysses.queries(self.dq, heads))]
        for grad, total in zip(self.ring_grads.tensors, (self.dk, self.dv)):
            transfers.append(ulysses.restore(grad, ulysses.keys(total, heads), add=self.shared))
        del self.arrived[step.round]
        self.round_dq = self.ring_grads = None
        return together(transfers)
