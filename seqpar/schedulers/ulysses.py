"""Ulysses' two exchanges: from all heads of a shard to some heads of the group's tokens, and back."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from seqpar_kernels.optional import triton_op

from ..comm import Comm, Transfer
from .rounds import Round


class Cargo(NamedTuple):
    tensor: Tensor  # (batch, own tokens, heads, dim)
    lengths: list[int]  # each rank's tokens
    heads: tuple[range, ...]  # each rank's heads in this round


@dataclass(frozen=True)
class Ulysses:
    """Gathered tensors hold this rank's own tokens first, then the others' in rank order.

    So own tokens never travel, and the rest is one run that is received and sent in place. `ordered` restores the
    sequence's order, which only causal attention needs, at the cost of a copy.
    """

    comm: Comm
    q_lengths: list[int]
    k_lengths: list[int]
    ordered: bool

    def queries(self, x: Tensor, heads: Round) -> Cargo:
        return Cargo(x, self.q_lengths, tuple(h.q for h in heads))

    def keys(self, x: Tensor, heads: Round) -> Cargo:
        return Cargo(x, self.k_lengths, tuple(h.kv for h in heads))

    def scatter(self, cargo: Sequence[Cargo]) -> Transfer[list[Tensor]]:
        """Each tensor as (batch, the group's tokens, own heads, dim). Alike tensors share one all-to-all."""
        if self.comm.size == 1:
            return Transfer(lambda: [take(item.tensor, item.heads[0]) for item in cargo])
        kinds = [(item.tensor.dtype, *item.lengths) for item in cargo]
        loads = {kind: [item for item, other in zip(cargo, kinds) if other == kind] for kind in kinds}
        transfers = {kind: self._scatter(load) for kind, load in loads.items()}

        def finish() -> list[Tensor]:
            arrived = {kind: iter(transfer.wait()) for kind, transfer in transfers.items()}
            return [self._in_order(next(arrived[kind]), item.lengths) for item, kind in zip(cargo, kinds)]

        return Transfer(finish)

    def _scatter(self, load: list[Cargo]) -> Transfer[list[Tensor]]:
        rank, (first, lengths, _) = self.comm.rank, load[0]
        batch, own = first.shape[:2]
        # A token's row holds its heads of each tensor side by side. Rows are outermost, so that the blocks from
        # all ranks arrive as one tensor.
        shapes = [[(len(item.heads[peer]), item.tensor.shape[3]) for item in load] for peer in range(self.comm.size)]
        widths = [batch * sum(heads * dim for heads, dim in shape) for shape in shapes]
        send_sizes = self._others([own * width for width in widths])
        send, gathered = first.new_empty(sum(send_sizes)), first.new_empty(sum(lengths) * widths[rank])

        if own and (fused := triton_op("pack", first)) and _is_even_qkv(load):
            fused.pack_qkv(*(item.tensor for item in load), send, gathered, load[0].heads[0], rank, self.comm.size)
        else:
            for peers in _runs(tuple(item.heads for item in load), rank):
                flat = gathered if peers.start == rank else send[sum(send_sizes[: peers.start]) :]
                for target, item in zip(_columns(flat, batch, own, shapes[peers.start], len(peers)), load):
                    target.copy_(_heads_of(item, peers))

        receive_sizes = self._others([length * widths[rank] for length in lengths])
        transfer = self.comm.all_to_all(send, send_sizes, gathered[own * widths[rank] :], receive_sizes)
        return transfer.then(lambda _: [x[0] for x in _columns(gathered, batch, sum(lengths), shapes[rank])])

    def split(self, x: Tensor, lengths: list[int]) -> tuple[Tensor, Tensor]:
        """A gathered tensor as its own tokens and the others'."""
        own, before = lengths[self.comm.rank], sum(lengths[: self.comm.rank]) if self.ordered else 0
        if not before:
            return x[:, :own], x[:, own:]
        return x[:, before : before + own], torch.cat([x[:, :before], x[:, before + own :]], 1)

    def keep(self, own: Tensor, into: Cargo, add: bool = False) -> None:
        """Put the result for this rank's own tokens in its place."""
        _write(take(into.tensor, into.heads[self.comm.rank]), own, add)

    def send_back(self, others: Tensor, into: Cargo, add: bool = False) -> Transfer[None]:
        """Return the result for the other ranks' tokens; theirs for ours lands in `into` at the wait."""
        if self.comm.size == 1:
            return Transfer(lambda: None)
        result, lengths, heads = into
        batch, own, _, dim = result.shape
        send = others.transpose(0, 1).to(result.dtype, memory_format=torch.contiguous_format).contiguous().view(-1)
        send_sizes = self._others([length * batch * others.shape[2] * dim for length in lengths])
        receive_sizes = self._others([own * batch * len(span) * dim for span in heads])
        receive = result.new_empty(sum(receive_sizes))

        def unpack(_: None) -> None:
            for peers in _runs((heads,), self.comm.rank):
                if receive_sizes[peers.start]:
                    flat, shape = receive[sum(receive_sizes[: peers.start]) :], (len(heads[peers.start]), dim)
                    _write(_heads_of(into, peers), _columns(flat, batch, own, [shape], len(peers))[0], add)

        return self.comm.all_to_all(send, send_sizes, receive, receive_sizes).then(unpack)

    def restore(self, x: Tensor, into: Cargo, add: bool = False) -> Transfer[None]:
        """The inverse of `scatter`."""
        own, others = self.split(x, into.lengths)
        transfer = self.send_back(others, into, add)
        self.keep(own, into, add)
        return transfer

    def _others(self, sizes: list[int]) -> list[int]:
        sizes[self.comm.rank] = 0
        return sizes

    def _in_order(self, x: Tensor, lengths: list[int]) -> Tensor:
        own, before = lengths[self.comm.rank], sum(lengths[: self.comm.rank])
        if not (self.ordered and before):
            return x
        return torch.cat([x[:, own : own + before], x[:, :own], x[:, own + before :]], 1)


def take(x: Tensor, heads: range) -> Tensor:
    return x.narrow(2, heads.start, len(heads))


def _write(target: Tensor, x: Tensor, add: bool) -> None:
    (target.add_ if add else target.copy_)(x)


# Tensor operations are most of a call's host time, so neighbouring ranks' blocks move in one strided copy.


@functools.lru_cache(maxsize=1024)
def _runs(heads: tuple[tuple[range, ...], ...], rank: int) -> list[range]:
    """The ranks in runs whose heads are equally many, evenly spaced and disjoint. `rank` is a run of its own."""

    def continues(run: range, spans: tuple[range, ...]) -> bool:
        first, second, last, new = (spans[peer] for peer in (run.start, run.start + 1, run.stop - 1, run.stop))
        return len(new) == len(first) and len(first) <= new.start - last.start == second.start - first.start

    runs = [range(1)]
    for peer in range(1, len(heads[0])):
        if rank not in (peer - 1, peer) and all(continues(runs[-1], spans) for spans in heads):
            runs[-1] = range(runs[-1].start, peer + 1)
        else:
            runs.append(range(peer, peer + 1))
    return runs


def _heads_of(cargo: Cargo, peers: range) -> Tensor:
    """A run's heads of a tensor, as a view of (peers, batch, tokens, heads, dim)."""
    x, first = cargo.tensor, cargo.heads[peers.start]
    step = cargo.heads[peers.start + 1].start - first.start if len(peers) > 1 else 0
    (batch, tokens, _, dim), strides = x.shape, x.stride()
    offset = x.storage_offset() + first.start * strides[2]
    return x.as_strided((len(peers), batch, tokens, len(first), dim), (step * strides[2], *strides), offset)


def _columns(flat: Tensor, batch: int, tokens: int, shapes: list[tuple[int, int]], blocks: int = 1) -> list[Tensor]:
    """Views as (blocks, batch, tokens, heads, dim) of a buffer of (blocks, tokens, batch, all the shapes)."""
    width, offset, views = sum(heads * dim for heads, dim in shapes), flat.storage_offset(), []
    for heads, dim in shapes:
        strides = (tokens * batch * width, width, batch * width, dim, 1)
        views.append(flat.as_strided((blocks, batch, tokens, heads, dim), strides, offset))
        offset += heads * dim
    return views


def _is_even_qkv(load: list[Cargo]) -> bool:
    """Three tensors of one shape, with each rank's heads at the same place in its equal share."""
    q, _, heads = load[0]
    step = q.shape[2] // len(heads)
    even = tuple(range(heads[0].start + peer * step, heads[0].stop + peer * step) for peer in range(len(heads)))
    return len(load) == 3 and all(item.tensor.shape == q.shape and item.heads == even for item in load)
