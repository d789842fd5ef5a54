"""Run one call of FlexAttention in a followed model. The tensors are (batch, heads, tokens, head_dim)."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from seqpar_kernels import patterns
from seqpar_kernels.contract import Pattern

from ... import torch_private
from ...torch_private.selective import hidden_from_policy
from ..follow import attention, caches
from ..follow.follower import FollowScope
from ..replicated_attention import attend_locally, kernels_support
from ..sdpa_call import SdpaCall
from ..sharded import differentiable
from ..sharded.head_split import HeadSplit
from ..sharded.spec import TokenSplit, even_runs
from ..stats import ATTENTION, attention_work
from . import heads

_REASON = "FlexAttention"
_MAX_PADDING = 256  # tokens, which models add to reach a multiple of the tile size
_COMPARED_ROWS = 256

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
    rows, head_split = heads.rows_of(q, 2, follower.split_policy.split), HeadSplit(comm, q.shape[1])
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
        few_heads = q.shape[1] < comm.size <= q.shape[2]
        # If the heads cannot be split, a short sequence's keys are gathered at once, which saves a ring's hops.
        on_ring = call.mesh.ring > 1 and not (few_heads and q.shape[2] <= mask.BLOCK_SIZE[0] * comm.size)
        if fits and on_ring and (found := _cached(_block_causal, mask, *q.shape[:2])) is not None:
            return functools.partial(_without_padding, follower, sdpa, *found)
        if fits and few_heads:
            return functools.partial(_by_rows, follower, sdpa, mask)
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


@hidden_from_policy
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


def _seen(mask: Any, first: int, end: int, batch: int, heads: int) -> Tensor:
    """Return which keys the queries from `first` up to `end` see, as bool (batch, heads, queries, keys)."""
    from torch.nn.attention.flex_attention import create_mask

    (partial, full), (height, width) = _cached(_maps, mask), mask.BLOCK_SIZE
    keys = torch.arange(mask.seq_lengths[1], device=full.device)
    rows, columns = keys[first:end, None] // height, keys // width
    rule = create_mask(_within(mask.mask_mod, first, keys), batch, heads, len(rows), len(keys), full.device)
    return (rule & partial[:batch, :heads, rows, columns]) | full[:batch, :heads, rows, columns]


def _block_causal(mask: Any, batch: int, heads: int) -> tuple[Pattern, int] | None:
    """Return the block-causal pattern that equals the mask, and the number of tokens that it covers, or None.

    Any further tokens must be padding that sees only itself. The pattern is guessed from two rows of the mask, and
    then compared with all of it.
    """
    length = mask.seq_lengths[0]
    if length != mask.seq_lengths[1] or not (size := int(_seen(mask, 0, 1, 1, 1).sum())):
        return None
    tail = max(length - _MAX_PADDING, 0)
    tokens = length - int((_seen(mask, tail, length, 1, 1)[0, 0].sum(1).flip(0) <= 1).cumprod(0).sum())
    if not tokens:
        return None
    blocks = _seen(mask, tokens - 1, tokens, 1, 1)[0, 0, 0, :tokens:size]
    window = None if blocks.all() else int(blocks.flip(0).cumprod(0).sum())
    sink = 0 if window is None else int(blocks.cumprod(0).sum())
    keys = torch.arange(length, device=blocks.device)
    for first in range(0, length, _COMPARED_ROWS):
        queries = keys[first : first + _COMPARED_ROWS, None]
        age = queries // size - keys // size
        near = (age >= 0) & ((age < (window or length)) | (keys // size < sink)) & (keys < tokens)
        expected = torch.where(queries < tokens, near, queries == keys)
        if window == 0 or (_seen(mask, first, first + len(queries), batch, heads) != expected).any():
            return None
    return patterns.block_causal(size, window, sink), tokens


def _without_padding(follower: FollowScope, sdpa: SdpaCall, pattern: Pattern, tokens: int) -> Tensor:
    """Attend the first `tokens` on the schedulers. Each of the others sees only itself, so its output is its value."""
    q, k, v = (x[:, :, :tokens] for x in sdpa[:3])
    rows = heads.rows_of(q, 2, follower.split_policy.split)
    out = attention.attend_on_schedulers(sdpa._replace(q=q, k=k, v=v), follower.call, rows, pattern)
    if tokens == sdpa.q.shape[2]:
        return out
    last = heads.rows_of(sdpa.v[:, :, tokens:], 2, follower.split_policy.split)
    padding = differentiable.to_local(sdpa.v[:, :, tokens:], last, _REASON).repeat_interleave(
        q.shape[1] // v.shape[1], 1
    )
    shape = (*out.shape[:2], sdpa.q.shape[2] - tokens, out.shape[3])
    return torch.cat([out, differentiable.from_local(padding, shape, last)], 2)


def _by_heads(function: Callable[..., Any], given: dict[str, Any], head_split: HeadSplit, rows: Any) -> Any:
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


def _by_rows(follower: FollowScope, sdpa: SdpaCall, mask: Any) -> Tensor:
    """Attend this rank's queries to the keys that their tiles list. This spreads any mask at any head count."""
    call, comm, tokens = follower.call, follower.call.mesh.groups.sequence, sdpa.q.shape[2]
    rows = TokenSplit(comm.key, 2, 3, even_runs(tokens, comm.size))
    starts, listed = list(itertools.accumulate(rows.lengths(), initial=0)), _cached(_keys_by_row, mask)
    scores = [
        sum(len(listed[row]) * count for row, _, count in _tile_rows(first, end, mask.BLOCK_SIZE[0]))
        for first, end in itertools.pairwise(starts)
    ]
    call.record_shares(sdpa.work(), scores)
    k, v = (caches.for_own_queries(x, comm) for x in (sdpa.k, sdpa.v))
    q = differentiable.to_local(sdpa.q, rows, _REASON)
    out = _row_by_row(call.backend, q, k, v, mask, starts[comm.rank], scale=sdpa.scale)
    return differentiable.from_local(out, (*sdpa.q.shape[:3], v.shape[3]), rows)


def _tile_rows(first: int, end: int, height: int) -> Iterator[tuple[int, int, int]]:
    """Yield each row of tiles that these queries lie in, with the first of them in it and their number."""
    for row in range(first // height, -(-end // height)):
        start = max(first, row * height)
        yield row, start, min(end, (row + 1) * height) - start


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


def _row_by_row(
    backend: str, query: Tensor, key: Tensor, value: Tensor, block_mask: Any, first: int = 0, **options: Any
) -> Tensor:
    """Compute FlexAttention with SDPA: each row of tiles attends to the keys of the tiles that it lists.

    `first` is the position of the first query in the sequence.
    """
    from torch.nn.attention.flex_attention import create_mask

    (partial, full), (height, width), outs = _cached(_maps, block_mask), block_mask.BLOCK_SIZE, []
    if not query.shape[1]:  # a rank with no head still takes part in the backward pass
        return query[..., :1].expand(-1, -1, -1, value.shape[3]) + key.sum() + value.sum()
    for row, start, count in _tile_rows(first, first + query.shape[2], height):
        q, keys = query.narrow(2, start - first, count), _cached(_keys_by_row, block_mask)[row]
        rule, tiles = _within(block_mask.mask_mod, start, keys), keys // width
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
