"""Ulysses' two all-to-alls: from tensors that are sharded by token to tensors that are sharded by head, and back."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from seqpar_kernels.fused import wire
from seqpar_kernels.fused.operators import triton_supports

from ..comm import Comm, Transfer
from ..comm.base import join_transfers
from .rounds import Round
from .rows import PackedRows, columns, width
from .steps import TokenSubset


class LocalShard(NamedTuple):
    """A local tensor, and how its tokens and heads are divided among the ranks in one exchange."""

    tensor: Tensor  # (batch, own tokens, heads, dim)
    lengths: list[int]  # the number of tokens on each rank
    heads: tuple[range, ...]  # each rank's heads in this round


class RoundTensors(NamedTuple):
    """The tensors that a rank received for one round, each of (batch, the group's tokens, this rank's heads, dim)."""

    q_side: list[Tensor]  # the tensors with a row for each query: q, and in the backward pass out, dout and lse
    k: Tensor
    v: Tensor
    ring_buffer: PackedRows | None  # the buffer of keys and values that the ring sends next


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

    def q_shard(self, x: Tensor, heads: Round) -> LocalShard:
        return LocalShard(x, self.q_lengths, tuple(h.q for h in heads))

    def kv_shard(self, x: Tensor, heads: Round) -> LocalShard:
        return LocalShard(x, self.k_lengths, tuple(h.kv for h in heads))

    def to_head_shards(
        self, q_side: list[Tensor], k: Tensor, v: Tensor, heads: Round, ring: bool
    ) -> Transfer[RoundTensors]:
        """Start exchanging a round's inputs.

        Tensors with the same dtype and lengths share one all-to-all. With `ring`, k and v get a buffer of
        their own, which the ring can then pass on.
        """
        specs = [*(self.q_shard(x, heads) for x in q_side), self.kv_shard(k, heads), self.kv_shard(v, heads)]
        groups: dict[object, list[int]] = {}
        for index, item in enumerate(specs):
            if ring and index >= len(q_side):
                groups.setdefault("keys", []).append(index)
            elif self.comm.size > 1:
                groups.setdefault((item.tensor.dtype, *item.lengths), []).append(index)
        transfers = join_transfers(
            [self._pack_and_send([specs[index] for index in shards]) for shards in groups.values()]
        )

        def arrived(buffers: list[PackedRows]) -> RoundTensors:
            found = {
                index: x for shards, rows in zip(groups.values(), buffers) for index, x in zip(shards, rows.tensors)
            }
            *queries, k, v = (
                found[i] if i in found else narrow_heads(x, spans[0]) for i, (x, _, spans) in enumerate(specs)
            )
            return RoundTensors(queries, k, v, buffers[-1] if ring else None)

        return transfers.then(arrived)

    def scatter_by_query(self, x: Tensor, heads: Round) -> Transfer[Tensor]:
        """Start exchanging one tensor that has a row for each query."""
        return self._pack_and_send([self.q_shard(x, heads)]).then(lambda rows: rows.tensors[0])

    def _pack_and_send(self, shards: list[LocalShard]) -> Transfer[PackedRows]:
        """Pack these tensors into one buffer and start its all-to-all."""
        rank, (first, lengths, _) = self.comm.rank, shards[0]
        batch, own = first.shape[:2]
        shapes = [[(len(item.heads[peer]), item.tensor.shape[3]) for item in shards] for peer in range(self.comm.size)]
        gathered = PackedRows.empty(first, sum(lengths), shapes[rank])
        send_sizes = self._without_own_block([own * batch * width(shape) for shape in shapes])
        receive_sizes = self._without_own_block([length * batch * width(shapes[rank]) for length in lengths])
        flat, size = gathered.buffer.view(-1), self.comm.size

        send = first.new_empty(sum(send_sizes))
        if own and triton_supports(first) and _can_fuse_pack(shards):
            heads = shards[0].heads[0]
            bypass_rank = size if self._bypass_rank is None else self._bypass_rank  # `size` means none
            wire.pack([item.tensor for item in shards], send, flat, heads.start, len(heads), size, bypass_rank)
        else:
            for peers in _peer_ranges(tuple(item.heads for item in shards), self._bypass_rank):
                block = flat if peers.start == self._bypass_rank else send[sum(send_sizes[: peers.start]) :]
                for target, item in zip(columns(block, batch, own, shapes[peers.start], len(peers)), shards):
                    target.copy_(_heads_of(item, peers))

        if self.comm.size == 1:
            return Transfer(lambda: gathered)
        receive = flat[len(flat) - sum(receive_sizes) :]
        return self.comm.all_to_all(send, send_sizes, receive, receive_sizes).then(lambda _: gathered)

    def to_token_shards(
        self, x: Tensor, into: LocalShard, tokens: TokenSubset = "all", add: bool = False
    ) -> Transfer[None]:
        """Undo `to_head_shards` for the given subset of tokens, writing to `into`.

        The results from other ranks are written when you wait on the transfer that is returned.
        """
        own = 0 if tokens == "others" or self._bypass_rank is None else into.lengths[self._bypass_rank]
        transfer = Transfer(lambda: None)
        if tokens != "own" and self.comm.size > 1:
            transfer = self._send_back(x[:, own:], into, add)
        if own:
            _write(narrow_heads(into.tensor, into.heads[self.comm.rank]), x[:, :own], add)
        return transfer

    def _send_back(self, x: Tensor, into: LocalShard, add: bool) -> Transfer[None]:
        result, lengths, heads = into
        batch, own, _, dim = result.shape
        send = x.transpose(0, 1).to(result.dtype, memory_format=torch.contiguous_format).contiguous().view(-1)
        send_sizes = self._without_own_block([length * batch * x.shape[2] * dim for length in lengths])
        receive_sizes = self._without_own_block([own * batch * len(span) * dim for span in heads])
        receive = result.new_empty(sum(receive_sizes))

        def unpack(_: None) -> None:
            for peers in _peer_ranges((heads,), self._bypass_rank):
                if receive_sizes[peers.start]:
                    flat, shape = receive[sum(receive_sizes[: peers.start]) :], (len(heads[peers.start]), dim)
                    _write(_heads_of(into, peers), columns(flat, batch, own, [shape], len(peers))[0], add)

        return self.comm.all_to_all(send, send_sizes, receive, receive_sizes).then(unpack)

    @property
    def _bypass_rank(self) -> int | None:
        """This rank, if its own block bypasses the all-to-all, and None otherwise."""
        return None if self.ordered and self.comm.size > 1 else self.comm.rank

    def _without_own_block(self, sizes: list[int]) -> list[int]:
        return [0 if peer == self._bypass_rank else size for peer, size in enumerate(sizes)]


def narrow_heads(x: Tensor, heads: range) -> Tensor:
    return x.narrow(2, heads.start, len(heads))


def _write(target: Tensor, x: Tensor, add: bool) -> None:
    (target.add_ if add else target.copy_)(x)


@functools.lru_cache(maxsize=1024)
def _peer_ranges(heads: tuple[tuple[range, ...], ...], bypass_rank: int | None) -> list[range]:
    """Group the ranks into ranges whose head ranges are equally long, evenly spaced and disjoint.

    Each such range of ranks is moved in one strided copy, which saves launch overhead. `bypass_rank` is always alone.
    """

    def continues(run: range, spans: tuple[range, ...]) -> bool:
        first, second, last, new = (spans[peer] for peer in (run.start, run.start + 1, run.stop - 1, run.stop))
        return len(new) == len(first) and len(first) <= new.start - last.start == second.start - first.start

    runs = [range(1)]
    for peer in range(1, len(heads[0])):
        if bypass_rank not in (peer - 1, peer) and all(continues(runs[-1], spans) for spans in heads):
            runs[-1] = range(runs[-1].start, peer + 1)
        else:
            runs.append(range(peer, peer + 1))
    return runs


def _heads_of(spec: LocalShard, peers: range) -> Tensor:
    """View the heads of a run of ranks as (peers, batch, tokens, heads, dim)."""
    x, first = spec.tensor, spec.heads[peers.start]
    step = spec.heads[peers.start + 1].start - first.start if len(peers) > 1 else 0
    (batch, tokens, _, dim), strides = x.shape, x.stride()
    offset = x.storage_offset() + first.start * strides[2]
    return x.as_strided((len(peers), batch, tokens, len(first), dim), (step * strides[2], *strides), offset)


def _can_fuse_pack(shards: list[LocalShard]) -> bool:
    """Return whether the packing kernel applies: the tensors have one shape, and the heads are split evenly.

    Rank r's heads must also be rank 0's, shifted by r x heads / ranks.
    """
    x, _, heads = shards[0]
    step, odd = divmod(x.shape[2], len(heads))
    even = tuple(range(heads[0].start + peer * step, heads[0].stop + peer * step) for peer in range(len(heads)))
    return not odd and all(item.tensor.shape == x.shape and item.heads == even for item in shards)
