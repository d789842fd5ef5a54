"""Ulysses around a ring, forward and backward. Here lse is (batch, tokens, heads, 1), to travel like out."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from seqpar_kernels.contract import Grads, Part, Upstream, wide
from seqpar_kernels.merging import add_sinks, per_row

from ..comm import Transfer
from .rounds import Round
from .schedule import EARLY_ROUNDS, Schedule
from .ulysses import Cargo, take


def forward(
    s: Schedule, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, want_lse: bool
) -> tuple[Tensor, Tensor | None]:
    ulysses, me, own = s.ulysses, s.ulysses.comm.rank, q.shape[1]
    out = q.new_empty(*q.shape[:3], v.shape[3])
    lse = q.new_empty(*q.shape[:3], 1, dtype=wide(q.dtype)) if want_lse else None

    def results(part: Part, heads: Round) -> Iterator[tuple[Tensor, Cargo]]:
        if sinks is not None:
            part = add_sinks(part, sinks[heads[me].q.start : heads[me].q.stop])
        yield part[0], ulysses.queries(out, heads)
        if lse is not None:
            yield per_row(part[1]), ulysses.queries(lse, heads)

    routes = (ulysses, s.exact_ulysses)
    arrivals = _pipelined(s, lambda h: [ulysses.queries(q, h), ulysses.keys(k, h), ulysses.keys(v, h)])
    # The first round is in flight and nothing has arrived: attend our own queries to our own keys.
    own_mask = None if s.masks is None else s.masks[s.ring.comm.rank][:, : k.shape[1]]
    early = [
        s.kernel.forward(take(q, h[me].q), _dense(k, h[me].kv), _dense(v, h[me].kv), False, own_mask, more=True)
        for h in s.rounds[: EARLY_ROUNDS * s.edges]
    ]

    returning: list[Transfer[None]] = []
    turns, upcoming = map(lambda qkv: (qkv[0], s.ring.blocks(*qkv[1:])), arrivals), None  # noqa: C417 (keeps no item)
    for heads in s.rounds:
        (queries, blocks), upcoming = upcoming or next(turns), None
        # Own queries run apart when they have a head start, and in the last round, to hide the others' return.
        apart = s.edges and (bool(early) or heads is s.rounds[-1])
        mine, skip = (early.pop(0), k.shape[1]) if early else (None, 0)
        part = None
        for block in blocks:
            if block.last and ulysses.comm.size == 1:  # the link is idle, and the next round's keys are at hand
                upcoming = next(turns, None)
            part = s.kernel.forward(queries[:, own:] if apart else queries, *s.keys(block), part, not block.last)
            if block.last:
                _finish(returning)
                for route, (x, into) in zip(routes, results(part, heads)):
                    returning.append(route.send_back(x, into) if apart else route.restore(x, into))
            if apart:
                mine = s.kernel.forward(queries[:, :own], *s.keys(block, skip), mine, not block.last)
                skip = 0
        for x, into in results(mine, heads) if mine else ():
            ulysses.keep(x, into)
        del queries, blocks, block, part, mine  # or they would outlive the allocation of the round after next
    _finish(returning)
    return out, lse


def backward(
    s: Schedule, dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor
) -> Grads:
    """Exchanges q, k and v again rather than saving what was gathered, so a rank saves its own shards alone."""
    ulysses = s.ulysses
    by_query = [q, dout, out, lse, *([] if dlse is None else [dlse])]
    # Under GQA several ranks may hold one kv head, and their gradients add up.
    shared = sum(len(heads.kv) for hands in s.rounds for heads in hands) > k.shape[2]
    dq, dk, dv = q.new_empty(q.shape), *(x.new_zeros(x.shape, dtype=wide(x.dtype) if shared else None) for x in (k, v))

    arrivals = _pipelined(
        s, lambda h: [ulysses.keys(k, h), ulysses.keys(v, h), *(ulysses.queries(x, h) for x in by_query)]
    )
    returning: list[Transfer[None]] = []
    for heads in s.rounds:
        keys, values, queries, upstream, result, *rows = next(arrivals)
        row_lse, *row_dlse = (x.squeeze(3).transpose(1, 2) for x in rows)
        dqueries, following = torch.zeros_like(queries, dtype=wide(q.dtype)), None
        for block in s.ring.blocks(keys, values):
            block_k, block_v, causal, mask = s.keys(block)
            start = Upstream(upstream, row_dlse[0] if row_dlse else None, result, row_lse)
            grads = s.kernel.backward(start, queries, block_k, block_v, causal, mask)
            dqueries += grads[0]
            dblock = following.wait() if following else dqueries.new_zeros(*keys.shape[:3], k.shape[3] + v.shape[3])
            dblock[:, : block_k.shape[1], :, : k.shape[3]] += grads[1]
            dblock[:, : block_k.shape[1], :, k.shape[3] :] += grads[2]
            following = s.ring.pass_on_grads(dblock, block.source)
        assert following is not None
        _finish(returning)
        returning.append(ulysses.restore(dqueries, ulysses.queries(dq, heads)))
        for grad, total in zip(following.wait().split([k.shape[3], v.shape[3]], 3), (dk, dv)):
            returning.append(ulysses.restore(grad, ulysses.keys(total, heads), add=shared))
    _finish(returning)
    return dq, dk.to(k.dtype), dv.to(v.dtype)


def _pipelined(s: Schedule, cargo: Callable[[Round], list[Cargo]]) -> Iterator[list[Tensor]]:
    """Each round's gathered tensors. The first is posted at once, and each later one as the one before arrives."""

    def arrivals(arriving: Transfer[list[Tensor]]) -> Iterator[list[Tensor]]:
        for heads in s.rounds[1:]:
            arrived = arriving.wait()
            arriving = s.ulysses.scatter(cargo(heads))
            yield arrived
            del arrived
        yield arriving.wait()

    return arrivals(s.ulysses.scatter(cargo(s.rounds[0])))


def _dense(x: Tensor, heads: range) -> Tensor:
    """A few heads out of many lie kilobytes apart, which can cost a CPU's kernel a fifth of its speed."""
    return take(x, heads).contiguous() if x.is_cpu else take(x, heads)


def _finish(transfers: list[Transfer[None]]) -> None:
    while transfers:
        transfers.pop(0).wait()
