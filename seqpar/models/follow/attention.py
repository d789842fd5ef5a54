"""`scaled_dot_product_attention` in a followed model, where each input may be a sharded or a full tensor."""

import math

import torch
from torch import Tensor

from seqpar_kernels.contract import Pattern, needs_grad

from ... import shards, torch_private
from ..call import ModelCall
from ..replicated_attention import attend_locally, attend_replicated, kernels_support
from ..sdpa_call import SdpaCall
from ..sharded import collectives, differentiable
from ..sharded.head_split import HeadSplit
from ..sharded.spec import TokenSplit, even_runs
from ..sharded.tensor import ShardedTensor, split_of
from . import caches, key_masks
from .split_policy import SplitPolicy

_REASON = "attention"


def attend(sdpa: SdpaCall, call: ModelCall, split_policy: SplitPolicy) -> Tensor:
    """Choose how to spread one attention from the shapes and splits of its inputs, and run it."""
    q, k, v, _, causal, _ = sdpa
    rows, comm, split = q.ndim - 2, call.mesh.groups.sequence, split_of(q)
    queries, keys = int(q.shape[rows]), int(k.shape[rows])
    if q.ndim == 4 and (head_split := caches.head_split_for(q, k, 1, comm)) is not None and q.numel():
        return _over_split_cache(sdpa, call, head_split, split_policy)
    if (
        split is not None
        and split.stop <= rows
        and q.shape[: split.stop] == k.shape[: split.stop] == v.shape[: split.stop]
    ):
        return _by_batch(sdpa, call, split)

    if isinstance(k, ShardedTensor) and keys * comm.size >= queries:
        sdpa = sdpa._replace(mask=key_masks.as_bool(sdpa.mask))
    same_batch = all(n >= max(m, o) for n, m, o in zip(q.shape[:rows], k.shape, v.shape))
    # If the keys are few, gathering them costs less than exchanging the queries.
    exchanges = kernels_support(sdpa) and (queries == keys or (not causal and keys * comm.size >= queries))
    if split is None or (split.start, split.stop) != (rows, rows + 1):
        split = split_policy.split(rows, rows + 1, queries) if queries >= comm.size > 1 else None
    if split is None or not same_batch or (causal and not exchanges) or not q.numel() or not k.numel():
        return _on_full_tensors(sdpa, call)
    ordered = causal or call.is_sparse(sdpa, queries, keys)
    if exchanges and (ordered or isinstance(k, ShardedTensor) or isinstance(v, ShardedTensor)):
        return attend_on_schedulers(sdpa, call, split)
    return _by_rows(sdpa, call, split)


def _heads_divide_badly(heads: int, call: ModelCall) -> bool:
    """Return whether to gather the keys instead of using Ulysses, because some ranks would get too many heads.

    Splitting by queries balances at any head count, but sends more. A model that has a built-in plan never does it, so
    that it sends the same bytes whether or not it is followed.
    """
    ranks = call.mesh.ulysses
    return not (call.has_plan or call.wire or call.sparse) and math.ceil(heads / ranks) > 1.25 * heads / ranks


def attend_on_schedulers(sdpa: SdpaCall, call: ModelCall, split: TokenSplit, pattern: Pattern | None = None) -> Tensor:
    """Attend with both queries and keys sharded. Here `causal` is aligned bottom-right."""
    comm = call.mesh.groups.sequence
    by_position = sdpa.causal or pattern is not None or call.is_sparse(sdpa, sdpa.q.shape[2], sdpa.k.shape[2])

    def usable(found: TokenSplit | None, tokens: int) -> TokenSplit:
        if found is not None and found[:3] == split[:3] and (found.in_rank_order() or not by_position):
            return found
        return split._replace(runs=even_runs(int(tokens), comm.size))

    rows = usable(split, sdpa.q.shape[2])
    keys = rows if sdpa.k.shape[2] == sdpa.q.shape[2] else usable(split_of(sdpa.k), sdpa.k.shape[2])
    q, k, v = (differentiable.to_local(x, where, _REASON) for x, where in zip(sdpa[:3], (rows, keys, keys)))
    key_mask, lengths = sdpa.key_mask(), keys.lengths()
    if key_mask is not None:
        key_mask = differentiable.to_local(key_mask, keys.with_start_dim(1), _REASON)
    _check_same_attention(sdpa, call, (rows.runs, keys.runs, pattern and pattern.numbers))
    if by_position or not _heads_divide_badly(q.shape[1], call):
        out = call.attend_shards(sdpa._replace(q=q, k=k, v=v), key_mask, rows.lengths(), lengths, pattern)
    else:  # every rank gets all keys, as it would in a ring, and their order does not matter
        both = shards.replicated(shards.gather(torch.cat([k, v], 3), 2, lengths, comm), comm)
        k, v = both.split([k.shape[3], v.shape[3]], 3)
        mask = None if key_mask is None else shards.gather(key_mask, 1, lengths, comm)[:, None, None]
        out = attend_locally(sdpa._replace(q=q, k=k, v=v, mask=mask), call.backend)
    result = _result(out, sdpa, rows)
    return (
        result
        if rows == split
        else differentiable.redistribute(result.transpose(1, 2), split.with_start_dim(1), _REASON).transpose(1, 2)
    )


def _by_rows(sdpa: SdpaCall, call: ModelCall, split: TokenSplit) -> Tensor:
    """Attend this rank's queries to all keys. This serves cross-attention, a KV cache, or a mask over token pairs."""
    comm, mask = call.mesh.groups.sequence, sdpa.mask
    k, v = (caches.for_own_queries(x, comm) for x in (sdpa.k, sdpa.v))
    if mask is not None:
        by_query = mask.shape[split.start] > 1
        mask = (
            differentiable.to_local(mask, split, _REASON)
            if by_query
            else shards.replicated(differentiable.full_tensor(mask, _REASON), comm)
        )
    local = sdpa._replace(q=differentiable.to_local(sdpa.q, split, _REASON), k=k, v=v, mask=mask)
    return _result(attend_locally(local, call.backend), sdpa, split)


def _over_split_cache(sdpa: SdpaCall, call: ModelCall, head_split: HeadSplit, split_policy: SplitPolicy) -> Tensor:
    """Attend to the heads of a cache that this rank holds. Only the queries and the output are exchanged."""
    (q, k, v, mask, _, _), comm, rows = sdpa, call.mesh.groups.sequence, split_of(sdpa.q)
    if rows is None or (rows.start, rows.stop) != (2, 3):
        rows = split_policy.split(2, 3, int(q.shape[2])) if q.shape[2] >= comm.size else None
    if needs_grad(q, k, v, mask):
        k, v = map(caches.kept_for_backward, (k, v))
    if mask is not None and mask.shape[1] > 1:
        mask = head_split.to_local(mask, 1)
    elif mask is not None:
        mask = shards.replicated(differentiable.full_tensor(mask, _REASON), comm)
    q, k, v = (head_split.to_local(x, 1) for x in (q, k, v))
    call.record_shares(sdpa.work(), head_split.lengths)
    out = attend_locally(sdpa._replace(q=q, k=k, v=v, mask=mask), call.backend)
    return head_split.from_local(out.transpose(1, 2), 2, rows and rows.with_start_dim(1)).transpose(1, 2)


def _by_batch(sdpa: SdpaCall, call: ModelCall, split: TokenSplit) -> Tensor:
    """Attend locally where the sharded dimension is the attention's batch, as when each pixel attends over time."""
    mask, tokens = sdpa.mask, sdpa.q.shape[split.start : split.stop]
    if mask is not None and all(n == 1 for n in mask.shape[split.start : split.stop]):
        mask = shards.replicated(differentiable.full_tensor(mask, _REASON), call.mesh.groups.sequence)
    elif mask is not None:
        mask = differentiable.to_local(
            mask.expand(*mask.shape[: split.start], *tokens, *mask.shape[split.stop :]), split, _REASON
        )
    q, k, v = (differentiable.to_local(x, split, _REASON) for x in sdpa[:3])
    return _result(attend_locally(sdpa._replace(q=q, k=k, v=v, mask=mask), call.backend), sdpa, split)


def _on_full_tensors(sdpa: SdpaCall, call: ModelCall) -> Tensor:
    """Gather all inputs, and spread the attention as attention-only mode does."""
    q, k, v, mask = (None if x is None else differentiable.full_tensor(x, _REASON) for x in sdpa[:4])
    _check_same_attention(sdpa, call, None)
    return attend_replicated(sdpa._replace(q=q, k=k, v=v, mask=mask), call)  # type: ignore[arg-type]


def _check_same_attention(sdpa: SdpaCall, call: ModelCall, layout: object) -> None:
    """Check that every rank is about to run this same attention."""
    if not torch_private.is_tracing():
        details = sdpa.q.shape, sdpa.v.shape, sdpa.q.dtype, sdpa.mask is None, sdpa.causal, layout
        collectives.check_same_collective(call.mesh.groups.sequence, collectives.make_label(_REASON, details))


def _result(local: Tensor, sdpa: SdpaCall, split: TokenSplit) -> Tensor:
    """Wrap the local output as a sharded tensor. In memory, tokens come before heads, as in torch's own kernels."""
    shape = tuple(map(int, (*sdpa.q.shape[:-1], sdpa.v.shape[-1])))
    if len(shape) != 4 or (split.stop > 1 and split.start != 2):
        return differentiable.from_local(local, shape, split)
    swapped = (shape[0], shape[2], shape[1], shape[3])
    return torch.transpose(
        differentiable.from_local(local.transpose(1, 2), swapped, split.with_start_dim(min(split.start, 1))), 1, 2
    )
