"""Ulysses' two exchanges: from all heads of a shard to some heads of the group's tokens, and back."""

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
    heads: list[range]  # each rank's heads in this round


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
        return Cargo(x, self.q_lengths, [h.q for h in heads])

    def keys(self, x: Tensor, heads: Round) -> Cargo:
        return Cargo(x, self.k_lengths, [h.kv for h in heads])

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

        if first.is_cuda and own and _is_even_qkv(load) and (fused := triton_op("pack")):
            fused.pack_qkv(*(item.tensor for item in load), send, gathered, load[0].heads[0], rank, self.comm.size)
        else:
            for peer, block in enumerate(send.split(send_sizes)):
                targets = _columns(gathered if peer == rank else block, batch, own, shapes[peer])
                for target, item in zip(targets, load):
                    target.copy_(take(item.tensor, item.heads[peer]))

        receive_sizes = self._others([length * widths[rank] for length in lengths])
        transfer = self.comm.all_to_all(send, send_sizes, gathered[own * widths[rank] :], receive_sizes)
        return transfer.then(lambda _: _columns(gathered, batch, sum(lengths), shapes[rank]))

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
            for block, span in zip(receive.split(receive_sizes), heads):
                if block.numel():
                    _write(take(result, span), *_columns(block, batch, own, [(len(span), dim)]), add)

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


def _columns(flat: Tensor, batch: int, tokens: int, shapes: list[tuple[int, int]]) -> list[Tensor]:
    """Views as (batch, tokens, heads, dim) of a buffer laid out as (tokens, batch, each tensor's heads x dim).

    One `as_strided` in place of a slice, a reshape and a transpose: these views are most of a call's host time.
    """
    width, offset, views = sum(heads * dim for heads, dim in shapes), flat.storage_offset(), []
    for heads, dim in shapes:
        views.append(flat.as_strided((batch, tokens, heads, dim), (width, batch * width, dim, 1), offset))
        offset += heads * dim
    return views


def _is_even_qkv(load: list[Cargo]) -> bool:
    q, _, heads = load[0]
    return len(load) == 3 and q.shape[2] % len(heads) == 0 and all(item.tensor.shape == q.shape for item in load)
