"""One call of FlexAttention: (batch, heads, tokens, head_dim)."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from seqpar_kernels.contract import needs_grad

from ..ledger import ATTENTION, attention_work
from ..sdpa_call import SdpaCall
from . import attention, edges
from .follower import Follower
from .heads import Heads, rows_of

_WHY = "FlexAttention"

_masks: weakref.WeakKeyDictionary[Any, dict[tuple[int, int], Any]] = weakref.WeakKeyDictionary()


def serve(follower: Follower, function: Callable[..., Any], given: dict[str, Any]) -> Any:
    q, k, v = given["query"], given["key"], given["value"]
    comm, mask, score_mod = follower.call.mesh.groups.sequence, given.get("block_mask"), given.get("score_mod")
    only_out = not given.get("return_lse") and given.get("return_aux") is None
    plain = only_out and score_mod is None and q.ndim == 4
    as_sdpa = plain and (mask is None or (needs_grad(q, k, v) and not _has_backward(q)))
    # Each rank would find only its own heads' part of the gradient of a tensor that `score_mod` captures.
    may_train = score_mod is not None and torch.is_grad_enabled()
    spread = as_sdpa or (q.ndim == 4 and q.shape[1] >= comm.size > 1 and not may_train)
    follower.call.ledger.count(ATTENTION, attention_work(q.shape, k.shape[-2]), spread or comm.size == 1)
    if as_sdpa:
        dense = None if mask is None else _dense(mask, q, k)
        sdpa = SdpaCall.of(q, k, v, dense, scale=given.get("scale"), enable_gqa=given.get("enable_gqa", False))
        return attention.attend(sdpa, follower.call, follower.streams)
    if not spread:
        return follower.shielded(function, (), given, _WHY)

    heads, rows = Heads(comm, q.shape[1]), rows_of(q, 2, follower.streams.split)
    own = given | {name: heads.part(given[name], 1).contiguous() for name in ("query", "key", "value")}
    if score_mod is not None:
        own["score_mod"] = _from_head(score_mod, heads.own.start)
    if mask is not None:
        key = heads.own.start, heads.own.stop
        if key not in _masks.setdefault(mask, {}):
            _masks[mask][key] = _mask_of_heads(mask, heads.own)
        own["block_mask"] = _masks[mask][key]

    def joined(x: Any) -> Any:
        if isinstance(x, tuple):
            return type(x)(*map(joined, x)) if hasattr(x, "_fields") else tuple(map(joined, x))
        return None if x is None else heads.joined(x, 1, rows)

    return joined(function(**own))


def _has_backward(q: Tensor) -> bool:
    return not q.is_cpu


def _from_head(score_mod: Callable[..., Tensor], first: int) -> Callable[..., Tensor]:
    return lambda score, batch, head, query, key: score_mod(score, batch, head + first, query, key)


def _mask_of_heads(mask: Any, own: slice) -> Any:
    mask_mod, first = mask.mask_mod, own.start
    lists = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
    return type(mask).from_kv_blocks(
        *(x if x is None or x.shape[1] == 1 else edges.whole(x, _WHY)[:, own].contiguous() for x in lists),
        BLOCK_SIZE=mask.BLOCK_SIZE,
        mask_mod=lambda batch, head, query, key: mask_mod(batch, head + first, query, key),
        seq_lengths=mask.seq_lengths,
    )


def _dense(mask: Any, q: Tensor, k: Tensor) -> Tensor:
    """Listed blocks count: full ones wholly, and partial ones where `mask_mod` says."""
    from torch.nn.attention.flex_attention import create_mask

    def tokens(counts: Tensor, indices: Tensor) -> Tensor:
        blocks = type(mask).from_kv_blocks(counts, indices, BLOCK_SIZE=mask.BLOCK_SIZE).to_dense().bool()
        rows, columns = mask.BLOCK_SIZE
        return blocks.repeat_interleave(rows, 2).repeat_interleave(columns, 3)[..., : q.shape[2], : k.shape[2]]

    seen = create_mask(mask.mask_mod, len(q), q.shape[1], q.shape[2], k.shape[2], q.device)
    seen = seen & tokens(mask.kv_num_blocks, mask.kv_indices)
    if mask.full_kv_num_blocks is not None:
        seen = seen | tokens(mask.full_kv_num_blocks, mask.full_kv_indices)
    return seen
