"""Ulysses' two all-to-alls: from all heads of a rank's tokens to some heads of the group's tokens, and back."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from seqpar_kernels.fused import wire
from seqpar_kernels.fused.operators import on_gpu

from ..comm import Comm, Transfer
from ..comm.base import join_transfers
from ..comm.fp8 import Fp8Comm
from .rounds import Round
from .rows import PackedRows, columns, width
from .steps import TokenSubset


class SendSpec(NamedTuple):
    """A local tensor, and how its tokens and heads are divided among the ranks in one exchange."""

    tensor: Tensor  # (batch, own tokens, heads, dim)
    lengths: list[int]  # the number of tokens on each rank
    heads: tuple[range, ...]  # each rank's heads in this round


class RoundTensors(NamedTuple):
    """The tensors that a rank received for one round, each of (batch, the group's tokens, this rank's heads, dim)."""

    by_query: list[Tensor]
    k: Tensor
    v: Tensor
    held: PackedRows | None  # the buffer of keys and values that the ring sends next


@dataclass(frozen=True)
class Ulysses:
    """The exchanges of one Ulysses group during one call.

    Gathered tensors hold this rank's own tokens first, then the other ranks' in rank order. The own tokens are
    therefore never sent, and the rest is one contiguous range that is received and sent in place. If `ordered` is set,
    the tokens keep the order of the sequence instead, and the own tokens go through the all-to-all too.
    """

    comm: Comm
    q_lengths: list[int]
    k_lengths: list[int]
    ordered: bool

    def queries(self, x: Tensor, heads: Round) -> SendSpec:
        return SendSpec(x, self.q_lengths, tuple(h.q for h in heads))

    def keys(self, x: Tensor, heads: Round) -> SendSpec:
        return SendSpec(x, self.k_lengths, tuple(h.kv for h in heads))

    def scatter(self, by_query: list[Tensor], k: Tensor, v: Tensor, heads: Round, ring: bool) -> Transfer[RoundTensors]:
        """Start exchanging a round's inputs.

        Tensors with the same dtype and lengths share one all-to-all. With `ring`, k and v get a buffer of their own.
        """
        specs = [*(self.queries(x, heads) for x in by_query), self.keys(k, heads), self.keys(v, heads)]
        groups: dict[object, list[int]] = {}
        for index, item in enumerate(specs):
            if ring and index >= len(by_query):
                groups.setdefault("keys", []).append(index)
            elif self.comm.size > 1:
                groups.setdefault((item.tensor.dtype, *item.lengths), []).append(index)
        transfers = join_transfers([self._scatter([specs[index] for index in group]) for group in groups.values()])

        def arrived(buffers: list[PackedRows]) -> RoundTensors:
            found = {index: x for group, rows in zip(groups.values(), buffers) for index, x in zip(group, rows.tensors)}
            *queries, k, v = (found[i] if i in found else take(x, spans[0]) for i, (x, _, spans) in enumerate(specs))
            return RoundTensors(queries, k, v, buffers[-1] if ring else None)

        return transfers.then(arrived)

    def scatter_by_query(self, x: Tensor, heads: Round) -> Transfer[Tensor]:
        """Start exchanging one tensor that has a row for each query."""
        return self._scatter([self.queries(x, heads)]).then(lambda rows: rows.tensors[0])

    def _scatter(self, group: list[SendSpec]) -> Transfer[PackedRows]:
        """Pack these tensors into one buffer and start its all-to-all."""
        rank, (first, lengths, _) = self.comm.rank, group[0]
        batch, own = first.shape[:2]
        shapes = [[(len(item.heads[peer]), item.tensor.shape[3]) for item in group] for peer in range(self.comm.size)]
        gathered = PackedRows.empty(first, sum(lengths), shapes[rank])
        send_sizes = self._without_own_block([own * batch * width(shape) for shape in shapes])
        receive_sizes = self._without_own_block([length * batch * width(shapes[rank]) for length in lengths])
        flat, size = gathered.buffer.view(-1), self.comm.size

        if own and on_gpu(first) and _is_even(group):
            fp8 = isinstance(self.comm, Fp8Comm) and first.shape[3] % wire.GROUP == 0
            total, dtype = (sum(map(wire.fp8_bytes, send_sizes)), torch.uint8) if fp8 else (sum(send_sizes), None)
            send, heads = first.new_empty(total, dtype=dtype), group[0].heads[0]
            own_rank = size if self._own_rank is None else self._own_rank
            wire.pack([item.tensor for item in group], send, flat, heads.start, len(heads), size, own_rank)
        else:
            send = first.new_empty(sum(send_sizes))
            for peers in _runs(tuple(item.heads for item in group), self._own_rank):
                block = flat if peers.start == self._own_rank else send[sum(send_sizes[: peers.start]) :]
                for target, item in zip(columns(block, batch, own, shapes[peers.start], len(peers)), group):
                    target.copy_(_heads_of(item, peers))

        if self.comm.size == 1:
            return Transfer(lambda: gathered)
        receive = flat[len(flat) - sum(receive_sizes) :]
        return self.comm.all_to_all(send, send_sizes, receive, receive_sizes).then(lambda _: gathered)

    def restore(self, x: Tensor, into: SendSpec, tokens: TokenSubset = "all", add: bool = False) -> Transfer[None]:
        """Undo `scatter` for the given subset of tokens, writing to `into`. Remote results arrive when it is waited
        for.
        """
        own = 0 if tokens == "others" or self._own_rank is None else into.lengths[self._own_rank]
        transfer = Transfer(lambda: None)
        if tokens != "own" and self.comm.size > 1:
            transfer = self._send_back(x[:, own:], into, add)
        if own:
            _write(take(into.tensor, into.heads[self.comm.rank]), x[:, :own], add)
        return transfer

    def _send_back(self, x: Tensor, into: SendSpec, add: bool) -> Transfer[None]:
        result, lengths, heads = into
        batch, own, _, dim = result.shape
        send = x.transpose(0, 1).to(result.dtype, memory_format=torch.contiguous_format).contiguous().view(-1)
        send_sizes = self._without_own_block([length * batch * x.shape[2] * dim for length in lengths])
        receive_sizes = self._without_own_block([own * batch * len(span) * dim for span in heads])
        receive = result.new_empty(sum(receive_sizes))

        def unpack(_: None) -> None:
            for peers in _runs((heads,), self._own_rank):
                if receive_sizes[peers.start]:
                    flat, shape = receive[sum(receive_sizes[: peers.start]) :], (len(heads[peers.start]), dim)
                    _write(_heads_of(into, peers), columns(flat, batch, own, [shape], len(peers))[0], add)

        return self.comm.all_to_all(send, send_sizes, receive, receive_sizes).then(unpack)

    @property
    def _own_rank(self) -> int | None:
        """This rank, if its own block bypasses the all-to-all, and None otherwise."""
        return None if self.ordered and self.comm.size > 1 else self.comm.rank

    def _without_own_block(self, sizes: list[int]) -> list[int]:
        return [0 if peer == self._own_rank else size for peer, size in enumerate(sizes)]


def take(x: Tensor, heads: range) -> Tensor:
    return x.narrow(2, heads.start, len(heads))


def _write(target: Tensor, x: Tensor, add: bool) -> None:
    (target.add_ if add else target.copy_)(x)


# Tensor operations take most of a call's host time, so the blocks of neighbouring ranks are moved in one strided copy.


@functools.lru_cache(maxsize=1024)
def _runs(heads: tuple[tuple[range, ...], ...], own_rank: int | None) -> list[range]:
    """Group the ranks into runs whose head ranges are equally long, evenly spaced and disjoint.

    `own_rank` always forms a run of its own.
    """

    def continues(run: range, spans: tuple[range, ...]) -> bool:
        first, second, last, new = (spans[peer] for peer in (run.start, run.start + 1, run.stop - 1, run.stop))
        return len(new) == len(first) and len(first) <= new.start - last.start == second.start - first.start

    runs = [range(1)]
    for peer in range(1, len(heads[0])):
        if own_rank not in (peer - 1, peer) and all(continues(runs[-1], spans) for spans in heads):
            runs[-1] = range(runs[-1].start, peer + 1)
        else:
            runs.append(range(peer, peer + 1))
    return runs


def _heads_of(spec: SendSpec, peers: range) -> Tensor:
    """View the heads of a run of ranks as (peers, batch, tokens, heads, dim)."""
    x, first = spec.tensor, spec.heads[peers.start]
    step = spec.heads[peers.start + 1].start - first.start if len(peers) > 1 else 0
    (batch, tokens, _, dim), strides = x.shape, x.stride()
    offset = x.storage_offset() + first.start * strides[2]
    return x.as_strided((len(peers), batch, tokens, len(first), dim), (step * strides[2], *strides), offset)


def _is_even(group: list[SendSpec]) -> bool:
    """Return whether the packing kernel applies: the tensors have one shape, and the heads are split evenly.

    Each rank's heads must also lie at the same offset within its share.
    """
    x, _, heads = group[0]
    step, odd = divmod(x.shape[2], len(heads))
    even = tuple(range(heads[0].start + peer * step, heads[0].stop + peer * step) for peer in range(len(heads)))
    return not odd and all(item.tensor.shape == x.shape and item.heads == even for item in group)
