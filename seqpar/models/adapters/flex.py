"""Run one call of FlexAttention in a followed model. The tensors are (batch, heads, tokens, head_dim)."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from seqpar_kernels import patterns
from seqpar_kernels.contract import Pattern

from ... import torch_private
from ..follow import attention
from ..follow.follower import FollowScope
from ..replicated_attention import attend_locally, kernels_support
from ..sdpa_call import SdpaCall
from ..sharded import differentiable
from ..stats import ATTENTION, attention_work
from . import heads

_REASON = "FlexAttention"

# caches what has been computed from each block mask
_derived: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def run_flex_attention(follower: FollowScope, function: Callable[..., Any], given: dict[str, Any]) -> Any:
    q, call = given["query"], follower.call
    run = _choose(follower, function, given) if q.ndim == 4 and call.mesh.size > 1 else None
    work = attention_work(q.shape, given["key"].shape[-2])
    call.stats.count(ATTENTION, work, spread=run is not None or call.mesh.size == 1)
    call.record_ulysses(SdpaCall(q, given["key"], given["value"], None, False, None))
    return run() if run else follower.run_gathered(function, (), given, _REASON)


def _choose(follower: FollowScope, function: Callable[..., Any], given: dict[str, Any]) -> Callable[[], Any] | None:
    """Choose how to spread the call. None means that it must run on full tensors."""
    q, k, v, mask, score_mod = (given.get(name) for name in ("query", "key", "value", "block_mask", "score_mod"))
    assert q is not None and k is not None and v is not None
    call, comm = follower.call, follower.call.mesh.groups.sequence
    rows, head_split = heads.rows_of(q, 2, follower.split_policy.split), heads.HeadSplit(comm, q.shape[1])
    work = attention_work(q.shape, k.shape[2])
    plain = score_mod is None and not given.get("return_lse") and given.get("return_aux") is None
    if mask is not None and torch_private.uncompiled(function) is function and _has_no_mask_mod(mask):
        mask = None  # uncompiled FlexAttention uses only `mask_mod`, and ignores the list of tiles
    if plain:
        sdpa = SdpaCall.of(q, k, v, scale=given.get("scale"), enable_gqa=given.get("enable_gqa", False))
        if mask is None:
            return functools.partial(attention.attend, sdpa, call, follower.split_policy)
        fits = tuple(mask.seq_lengths) == (q.shape[2], k.shape[2]) and kernels_support(sdpa)
        if (
            fits
            and not heads.is_head_split_enough(q, q.shape[1], call)
            and (pattern := _cached(_tiles, mask)) is not None
        ):
            return functools.partial(attention.attend_on_schedulers, sdpa, call, rows, pattern)
        if fits and not (_has_kernels(q) and q.shape[1] >= comm.size):
            function = functools.partial(_row_by_row, call.backend)
            call.record_shares(work, head_split.lengths)
            return functools.partial(_by_heads, function, given, head_split, rows)
    # If `score_mod` captures a tensor, each rank would compute only its own heads' part of that tensor's gradient.
    if q.shape[1] < comm.size or (score_mod is not None and torch.is_grad_enabled()):
        return None
    call.record_shares(work, head_split.lengths)
    return functools.partial(_by_heads, function, given, head_split, rows)


def _has_kernels(q: Tensor) -> bool:
    """On a CPU, FlexAttention has no backward pass, and it computes every score unless it is compiled."""
    return not q.is_cpu


def _has_no_mask_mod(mask: Any) -> bool:
    from torch.nn.attention.flex_attention import noop_mask

    return mask.mask_mod is noop_mask


def _cached(derive: Callable[..., Any], mask: Any, *args: Any) -> Any:
    """Return `derive(mask, *args)`, which is computed only once for each block mask."""
    known, key = _derived.setdefault(mask, {}), (derive, *args)
    if key not in known:
        known[key] = derive(mask, *args)
    return known[key]


def _listed(counts: Tensor, indices: Tensor, tiles: int) -> Tensor:
    """Turn a block mask's lists of tiles into a bool map of shape (batch or 1, heads or 1, q tiles, k tiles)."""
    counts, indices = differentiable.full_tensor(counts, _REASON), differentiable.full_tensor(indices, _REASON).long()
    used = torch.arange(indices.shape[3], device=indices.device) < counts[..., None]
    return used.new_zeros(*indices.shape[:3], tiles + 1).scatter_(3, indices.where(used, tiles), True)[..., :tiles]


def _maps(mask: Any) -> tuple[Tensor, Tensor]:
    """Return bool maps of the partial tiles, in which `mask_mod` decides, and of the full tiles."""
    tiles = -(-mask.seq_lengths[1] // mask.BLOCK_SIZE[1])
    partial = _listed(mask.kv_num_blocks, mask.kv_indices, tiles)
    if mask.full_kv_num_blocks is None:
        return partial, torch.zeros_like(partial)
    return partial, _listed(mask.full_kv_num_blocks, mask.full_kv_indices, tiles)


def _tiles(mask: Any) -> Pattern | None:
    """Return the mask as a pattern of tiles, or None unless all of its tiles are square and full."""
    (partial, full), (rows, columns) = _cached(_maps, mask), mask.BLOCK_SIZE
    if rows != columns or (not _has_no_mask_mod(mask) and partial.any()):
        return None
    return patterns.tiles((partial | full).contiguous(), rows)


def _by_heads(function: Callable[..., Any], given: dict[str, Any], head_split: heads.HeadSplit, rows: Any) -> Any:
    """Call `function` on this rank's heads, with the head indices in `score_mod` and the block mask shifted."""
    own = given | {name: head_split.to_local(given[name], 1).contiguous() for name in ("query", "key", "value")}
    first, score_mod = head_split.own.start, given.get("score_mod")
    if score_mod is not None:
        own["score_mod"] = lambda score, batch, head, query, key: score_mod(score, batch, head + first, query, key)
    if given.get("block_mask") is not None:
        own["block_mask"] = _cached(_of_heads, given["block_mask"], first, head_split.own.stop)

    def joined(x: Any) -> Any:
        if isinstance(x, tuple):
            return type(x)(*map(joined, x)) if hasattr(x, "_fields") else tuple(map(joined, x))
        return None if x is None else head_split.from_local(x, 1, rows)

    return joined(function(**own))


def _of_heads(mask: Any, first: int, end: int) -> Any:
    """Return the block mask for the heads from `first` up to `end`."""

    def own(x: Tensor | None) -> Tensor | None:
        x = None if x is None else differentiable.full_tensor(x, _REASON)
        return x if x is None or x.shape[1] == 1 else x[:, first:end].contiguous()

    mask_mod = mask.mask_mod
    return type(mask).from_kv_blocks(
        *map(own, (mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices)),
        BLOCK_SIZE=mask.BLOCK_SIZE,
        mask_mod=lambda batch, head, query, key: mask_mod(batch, head + first, query, key),
        seq_lengths=mask.seq_lengths,
    )


def _row_by_row(backend: str, query: Tensor, key: Tensor, value: Tensor, block_mask: Any, **options: Any) -> Tensor:
    """Compute FlexAttention with SDPA: each row of tiles attends to the keys of the tiles that it lists."""
    from torch.nn.attention.flex_attention import create_mask

    (partial, full), (height, width), outs = _cached(_maps, block_mask), block_mask.BLOCK_SIZE, []
    if not query.shape[1]:  # a rank with no head still takes part in the backward pass
        return query[..., :1].expand(-1, -1, -1, value.shape[3]) + key.sum() + value.sum()
    for row, (q, keys) in enumerate(zip(query.split(height, 2), _cached(_keys_by_row, block_mask))):
        rule, tiles = _within(block_mask.mask_mod, row * height, keys), keys // width
        seen = create_mask(rule, len(q), q.shape[1], q.shape[2], len(keys), q.device)
        seen = seen & partial[:, :, row : row + 1, tiles] | full[:, :, row : row + 1, tiles]
        sdpa = SdpaCall.of(q, key[:, :, keys], value[:, :, keys], seen, scale=options.get("scale"), enable_gqa=True)
        outs.append(attend_locally(sdpa, backend))
    return torch.cat(outs, 2)


def _keys_by_row(mask: Any) -> list[Tensor]:
    """Return, for each row of tiles, the indices of the keys that any sample or head lists. There is at least one."""
    partial, full = _cached(_maps, mask)
    tile_of = torch.arange(mask.seq_lengths[1], device=full.device) // mask.BLOCK_SIZE[1]
    found = [row[tile_of].nonzero()[:, 0] for row in (partial | full).flatten(0, 1).any(0)]
    return [keys if len(keys) else tile_of[:1] for keys in found]


def _within(mask_mod: Callable[..., Tensor], first: int, keys: Tensor) -> Callable[..., Tensor]:
    """Adapt `mask_mod` to queries that start at position `first`, and to the keys at the positions `keys`."""
    return lambda batch, head, query, key: mask_mod(batch, head, query + first, keys[key])
