"""`scaled_dot_product_attention` in a followed model, where each of its tensors may be sharded or whole."""

import math

import torch
from torch import Tensor

from seqpar_kernels.contract import Pattern

from ... import shards, torch_private
from ..sdpa_call import SdpaCall
from ..streams import Call
from ..whole import attend_here, attend_whole, kernels_serve
from . import edges, transfers
from .layout import Split, even
from .streams import Streams
from .tensor import Sharded, split_of

_WHY = "attention"


def attend(sdpa: SdpaCall, call: Call, streams: Streams) -> Tensor:
    q, k, v, _, causal, _ = sdpa
    rows, comm, split = q.ndim - 2, call.mesh.groups.sequence, split_of(q)
    queries, keys = int(q.shape[rows]), int(k.shape[rows])
    if (
        split is not None
        and split.stop <= rows
        and q.shape[: split.stop] == k.shape[: split.stop] == v.shape[: split.stop]
    ):
        return _by_batch(sdpa, call, split)

    same_batch = all(n >= max(m, o) for n, m, o in zip(q.shape[:rows], k.shape, v.shape))
    # Gathering short keys costs less than an exchange of the queries.
    exchanges = kernels_serve(sdpa) and (queries == keys or (not causal and keys * comm.size >= queries))
    if split is None or (split.start, split.stop) != (rows, rows + 1):
        split = streams.split(rows, rows + 1, queries) if queries >= comm.size > 1 else None
    if split is None or not same_batch or (causal and not exchanges) or not q.numel() or not k.numel():
        return _whole(sdpa, call)
    ordered = causal or call.is_sparse(sdpa, queries, keys)
    if exchanges and (ordered or isinstance(k, Sharded) or isinstance(v, Sharded)):
        return by_exchange(sdpa, call, split)
    return _by_rows(sdpa, call, split)


def _heads_divide_badly(heads: int, call: Call) -> bool:
    """Queries balance at any head count, for more traffic. A model with a built-in plan sends what that would."""
    ranks = call.mesh.ulysses
    return not (call.has_plan or call.wire or call.sparse) and math.ceil(heads / ranks) > 1.25 * heads / ranks


def by_exchange(sdpa: SdpaCall, call: Call, split: Split, pattern: Pattern | None = None) -> Tensor:
    """Queries and keys both stay sharded, and meet on the schedulers. Here `causal` aligns bottom-right."""
    comm = call.mesh.groups.sequence
    by_position = sdpa.causal or pattern is not None or call.is_sparse(sdpa, sdpa.q.shape[2], sdpa.k.shape[2])

    def usable(found: Split | None, tokens: int) -> Split:
        if found is not None and found[:3] == split[:3] and (found.in_rank_order() or not by_position):
            return found
        return split._replace(runs=even(int(tokens), comm.size))

    rows = usable(split, sdpa.q.shape[2])
    keys = rows if sdpa.k.shape[2] == sdpa.q.shape[2] else usable(split_of(sdpa.k), sdpa.k.shape[2])
    q, k, v = (edges.part(x, where, _WHY) for x, where in zip(sdpa[:3], (rows, keys, keys)))
    key_mask, lengths = sdpa.key_mask(), keys.lengths()
    if key_mask is not None:
        key_mask = edges.part(key_mask, keys.at(1), _WHY)
    _in_step(sdpa, call, (rows.runs, keys.runs, pattern and pattern.numbers))
    if by_position or not _heads_divide_badly(q.shape[1], call):
        out = call.attend_shards(sdpa._replace(q=q, k=k, v=v), key_mask, rows.lengths(), lengths, pattern)
    else:  # the keys go to every rank, as they would round a ring; their order does not matter
        both = shards.replicated(shards.gather(torch.cat([k, v], 3), 2, lengths, comm), comm)
        k, v = both.split([k.shape[3], v.shape[3]], 3)
        mask = None if key_mask is None else shards.gather(key_mask, 1, lengths, comm)[:, None, None]
        out = attend_here(sdpa._replace(q=q, k=k, v=v, mask=mask), call.backend)
    result = _result(out, sdpa, rows)
    return result if rows == split else edges.move(result.transpose(1, 2), split.at(1), _WHY).transpose(1, 2)


def _by_rows(sdpa: SdpaCall, call: Call, split: Split) -> Tensor:
    """This rank's queries against all the keys: cross-attention, a KV cache, or a mask over pairs of tokens."""
    comm, mask = call.mesh.groups.sequence, sdpa.mask
    k, v = (shards.replicated(edges.whole(x, "attention's keys"), comm) for x in (sdpa.k, sdpa.v))
    if mask is not None:
        by_query = mask.shape[split.start] > 1
        mask = edges.part(mask, split, _WHY) if by_query else shards.replicated(edges.whole(mask, _WHY), comm)
    local = sdpa._replace(q=edges.part(sdpa.q, split, _WHY), k=k, v=v, mask=mask)
    return _result(attend_here(local, call.backend), sdpa, split)


def _by_batch(sdpa: SdpaCall, call: Call, split: Split) -> Tensor:
    """The tokens are this attention's batch, as when each pixel attends over time."""
    mask, tokens = sdpa.mask, sdpa.q.shape[split.start : split.stop]
    if mask is not None and all(n == 1 for n in mask.shape[split.start : split.stop]):
        mask = shards.replicated(edges.whole(mask, _WHY), call.mesh.groups.sequence)
    elif mask is not None:
        mask = edges.part(mask.expand(*mask.shape[: split.start], *tokens, *mask.shape[split.stop :]), split, _WHY)
    q, k, v = (edges.part(x, split, _WHY) for x in sdpa[:3])
    return _result(attend_here(sdpa._replace(q=q, k=k, v=v, mask=mask), call.backend), sdpa, split)


def _whole(sdpa: SdpaCall, call: Call) -> Tensor:
    q, k, v, mask = (None if x is None else edges.whole(x, _WHY) for x in sdpa[:4])
    _in_step(sdpa, call, None)
    return attend_whole(sdpa._replace(q=q, k=k, v=v, mask=mask), call)  # type: ignore[arg-type]


def _in_step(sdpa: SdpaCall, call: Call, layout: object) -> None:
    if not torch_private.is_tracing():
        details = sdpa.q.shape, sdpa.v.shape, sdpa.q.dtype, sdpa.mask is None, sdpa.causal, layout
        transfers.in_step(call.mesh.groups.sequence, transfers.note(_WHY, details))


def _result(local: Tensor, sdpa: SdpaCall, split: Split) -> Tensor:
    """In memory the tokens come before the heads, as they do from torch's kernels."""
    shape = tuple(map(int, (*sdpa.q.shape[:-1], sdpa.v.shape[-1])))
    if len(shape) != 4 or (split.stop > 1 and split.start != 2):
        return edges.of_parts(local, shape, split)
    swapped = (shape[0], shape[2], shape[1], shape[3])
    return torch.transpose(edges.of_parts(local.transpose(1, 2), swapped, split.at(min(split.start, 1))), 1, 2)
