"""Run one call of a dense or varlen function of flash-attn, of any release, or of SageAttention, in a followed model.

The tensors are (batch, tokens, heads, head_dim), or (tokens, heads, head_dim) for a varlen function.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from seqpar_kernels import patterns
from seqpar_kernels.contract import Pattern, needs_grad
from seqpar_kernels.errors import UsageError

from ... import torch_private
from ...comm import Comm
from ...torch_private.selective import hidden_from_policy
from ..follow import attention, caches
from ..follow.follower import FollowScope
from ..sdpa_call import SdpaCall
from ..sharded import differentiable, shard_ops
from ..sharded.head_split import HeadSplit
from ..sharded.spec import TokenSplit
from ..sharded.tensor import ShardedTensor, split_of
from ..stats import ATTENTION, attention_work
from . import heads

Given = dict[str, Any]
"""A call's arguments, by name."""

_TOKENS = {"q", "k", "v", "kv", "qkv"}
_BY_HEAD = {"alibi_slopes", "learnable_sink"}
_LENGTHS = {"cu_seqlens", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen", "max_seqlen_q", "max_seqlen_k"}
_USED = {"seqused_q", "seqused_k"}
_HARMLESS = {"softmax_scale", "deterministic", "num_splits", "sm_margin"}
_FOR_ANY_QUERIES = _TOKENS | _LENGTHS | _HARMLESS | {"softcap", "seqused_k"}
_FOR_SCHEDULERS = {"q", "k", "v", "causal", "window_size"} | _LENGTHS | _HARMLESS
_REASON = "flash-attn"

_read: WeakIdKeyDictionary = WeakIdKeyDictionary()  # caches the version and the values of each cu_seqlens tensor


def run_flash_attn(follower: FollowScope, function: Callable[..., Any], given: Given) -> Any:
    if dropout := given.get("dropout_p"):
        raise UsageError(f"dropout_p={dropout}: attention dropout is not offered; set it to 0 or call eval()")
    ranks = follower.call.mesh.size
    q, k = given.get("q", given.get("qkv")), given.get("k", given.get("kv", given.get("qkv")))
    if not (isinstance(q, Tensor) and isinstance(k, Tensor)):
        return follower.run_gathered(function, (), given, _REASON)
    on = {name for name, x in given.items() if not _is_off(name, x)}
    dim = 0 if on & {"cu_seqlens", "cu_seqlens_q"} else 1
    run = _choose(follower, function, given, on, q, k, dim) if ranks > 1 and q.numel() and k.numel() else None
    _count(follower, q, k, dim, spread=run is not None or ranks == 1)
    return run() if run else follower.run_gathered(function, (), given, _REASON)


def run_sage_attention(follower: FollowScope, function: Callable[..., Any], given: Given) -> Any:
    """Call SageAttention on this rank's heads or queries. It rounds each head separately, so heads may be split."""
    call, comm, packed = follower.call, follower.call.mesh.groups.sequence, "cu_seqlens_q" in given
    tensors = {name for name, x in given.items() if isinstance(x, Tensor)}
    dim, heads_first = int(not packed), not packed and given.get("tensor_layout", "HND") == "HND"

    def swapped(x: Tensor) -> Tensor:
        return x.transpose(1, 2) if heads_first else x

    def tokens_first(**own: Any) -> Any:
        result = function(**own | {name: swapped(own[name]) for name in "qkv"})
        return swapped(result) if isinstance(result, Tensor) else (swapped(result[0]), *result[1:])

    if comm.size > 1 and tensors - _LENGTHS == set("qkv") and given["q"].ndim == 3 + dim and given["k"].numel():
        own = given | {name: swapped(given[name]) for name in "qkv"}
        q, k = own["q"], own["k"]
        rows, result = heads.rows_of(q, dim, follower.split_policy.split), None
        fits_rows = not given.get("is_causal") and min(rows.lengths()) > 0
        of_cache = caches.head_split_for(q, k, -2, comm)
        if of_cache or (q.shape[-2] >= comm.size and not (fits_rows and _has_few_keys(q, k, dim, comm))):
            head_split = of_cache or HeadSplit(comm, q.shape[-2])
            call.record_shares(_work(q, k, dim), head_split.lengths)
            result = _by_heads(tokens_first, own, head_split, rows)
        elif fits_rows:
            result = _by_rows(tokens_first, own, rows)
        if result is not None:
            _count(follower, q, k, dim, spread=True)
            return swapped(result) if isinstance(result, Tensor) else (swapped(result[0]), *result[1:])
    follower.count_opaque_attention(list(given.values()))
    return follower.run_gathered(function, (), given, function.__name__)


def _count(follower: FollowScope, q: Tensor, k: Tensor, dim: int, spread: bool) -> None:
    stats = follower.call.stats
    stats.count(ATTENTION, _work(q, k, dim), spread)
    per_token = 2 * q.itemsize * (1 if dim == 0 else len(q)) * (q.shape[-2] + k.shape[-2]) * q.shape[-1]
    stats.count_ulysses(q.shape[dim], k.shape[dim], per_token, follower.call.mesh.size)


def _has_few_keys(q: Tensor, k: Tensor, dim: int, comm: Comm) -> bool:
    """Return whether giving every rank all keys costs less than exchanging the queries."""
    return not isinstance(k, ShardedTensor) or k.shape[dim] * comm.size < q.shape[dim]


def _work(q: Tensor, k: Tensor, dim: int) -> int:
    return attention_work((*q.shape[: dim + 1], *q.shape[-2:]), k.shape[dim])


def _is_off(name: str, value: Any) -> bool:
    """Return whether an argument has a value that leaves its feature switched off."""
    if name == "window_size":
        return value is None or all(side in (-1, None) for side in value)
    return value is None or (isinstance(value, int | float) and not value and name != "softmax_scale")


def _choose(
    follower: FollowScope, function: Callable[..., Any], given: Given, on: set[str], q: Tensor, k: Tensor, dim: int
) -> Callable[[], Any] | None:
    """Choose how to spread the call, given the arguments that are `on`. None means that it must run on full tensors."""
    call, comm = follower.call, follower.call.mesh.groups.sequence
    rows, count = heads.rows_of(q, dim, follower.split_policy.split), q.shape[-2]
    opaque = {name for name in on if not isinstance(given[name], int | float | tuple | list)}
    fits_rows = "q" in given and on <= _FOR_ANY_QUERIES and min(rows.lengths()) > 0
    fits_heads = opaque <= _TOKENS | _BY_HEAD | _LENGTHS | _USED and count >= comm.size
    if fits_heads and (head_split := caches.head_split_for(q, k, -2, comm)) is not None:
        call.record_shares(_work(q, k, dim), head_split.lengths)
        own = (
            {name: caches.kept_for_backward(x) for name, x in given.items()}
            if needs_grad(q, k, given.get("v"))
            else given
        )
        return functools.partial(_by_heads, function, own, head_split, rows)
    if fits_rows and _has_few_keys(q, k, dim, comm):
        return functools.partial(_by_rows, function, given, rows)
    if on <= _FOR_SCHEDULERS and not (fits_heads and heads.is_head_split_enough(q, count, call)):
        fits, pattern = _pattern(given, on)
        if fits and (extras := _extras(function, given)) is not None:
            return functools.partial(_on_schedulers, follower, given, rows, pattern, extras)
    if fits_heads and not (fits_rows and count % comm.size):
        head_split = HeadSplit(comm, count)
        call.record_shares(_work(q, k, dim), head_split.lengths)
        return functools.partial(_by_heads, function, given, head_split, rows)
    return functools.partial(_by_rows, function, given, rows) if fits_rows else None


def _pattern(given: Given, on: set[str]) -> tuple[bool, Pattern | None]:
    """Return whether the schedulers can express the call's mask, and the pattern that they need for it, if any."""
    q, k = given["q"], given["k"]
    if "cu_seqlens_q" not in on:
        sides = [None if side is None or side < 0 else side for side in given.get("window_size") or ()]
        return q.shape[1] <= k.shape[1], patterns.window(*sides) if "window_size" in on else None
    of_queries, of_keys = given["cu_seqlens_q"], given["cu_seqlens_k"]
    # If the lengths are made anew on the GPU for each call, reading them would cost a host sync in every block.
    if "window_size" in on or not (of_queries is of_keys or of_queries.is_cpu):
        return False, None
    ends = _values(of_queries)
    fits = ends == _values(of_keys) and ends[0] == 0 and ends[-1] == len(q) == len(k)
    return fits, patterns.packed(ends) if fits and len(ends) > 2 else None


@hidden_from_policy
def _values(ends: Tensor) -> list[int]:
    version = torch_private.version(ends)
    if ends.is_cpu or ends not in _read or _read[ends][0] != version:
        _read[ends] = version, ends.tolist()
    return _read[ends][1]


_returns: dict[tuple[Any, ...], tuple[None, ...] | None] = {}


@hidden_from_policy
def _extras(function: Callable[..., Any], given: Given) -> tuple[None, ...] | None:
    """Return the Nones that the function returns after `out`, or None if it returns more tensors.

    Releases of flash-attn differ in this, so we find out once, by calling the function with a single token.
    """
    q = given["q"]
    key = function, q.dtype, q.device
    if key not in _returns:
        one: Given = {
            name: torch.zeros(1, *x.shape[-2:], dtype=x.dtype, device=q.device) for name in "qkv" for x in [given[name]]
        }
        if q.ndim == 4:
            one = {name: x[None] for name, x in one.items()}
        else:
            ends = torch.arange(2, dtype=torch.int32, device=q.device)
            one |= {name: ends if name.startswith("cu") else 1 for name in _LENGTHS & given.keys()}
        with torch.no_grad():
            found = function(**given | one)
        extras = () if isinstance(found, Tensor) else tuple(found[1:])
        _returns[key] = extras if all(x is None for x in extras) else None
    return _returns[key]


def _on_schedulers(
    follower: FollowScope, given: Given, rows: TokenSplit, pattern: Pattern | None, extras: tuple[None, ...]
) -> Any:
    packed = rows.start == 0
    q, k, v = (given[name][None] if packed else given[name] for name in "qkv")
    # Equally long sequences are a batch. Packed, each rank's tokens would first have to be put in sequence order.
    if packed and pattern is not None and len({b - a for a, b in itertools.pairwise(pattern.numbers)}) == 1:
        batch = [given[name].unflatten(0, (len(pattern.numbers) - 1, -1)) for name in "qkv"]
        if (split := split_of(batch[0])) is not None and (split.start, split.stop) == (1, 2):
            (q, k, v), rows, pattern = batch, split, None
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    scale = given.get("softmax_scale")
    sdpa = SdpaCall(q, k, v, None, bool(given.get("causal")), None if scale is None else float(scale))
    out = attention.attend_on_schedulers(sdpa, follower.call, rows.with_start_dim(2), pattern).transpose(1, 2)
    out = out.flatten(0, 1) if packed else out
    return (out, *extras) if extras else out


def _by_heads(function: Callable[..., Any], given: Given, head_split: HeadSplit, rows: TokenSplit) -> Any:
    """Call the user's function on this rank's heads, over all tokens."""

    def own(name: str, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if name in _LENGTHS | _USED:
            return differentiable.full_tensor(x, _REASON)
        return head_split.to_local(x, -2 if name in _TOKENS else -1).contiguous()

    result = function(**{name: own(name, x) for name, x in given.items()})
    if isinstance(result, Tensor):
        return head_split.from_local(result, -2, rows)
    out, *rest = result  # lse is (batch, heads, tokens), or (heads, tokens)
    others = [
        x if x is None or not x.numel() else head_split.from_local(x, rows.start, rows.with_start_dim(x.ndim - 1))
        for x in rest
    ]
    return head_split.from_local(out, -2, rows), *others


def _by_rows(function: Callable[..., Any], given: Given, rows: TokenSplit) -> Any:
    """Call the user's function on this rank's queries, against all keys."""
    q, comm = given["q"], Comm.find(rows.comm)
    own = {
        name: caches.for_own_queries(x, comm) if isinstance(x, Tensor) else x
        for name, x in given.items()
        if name != "q"
    }
    own["q"] = differentiable.to_local(q, rows, _REASON)
    if given.get("cu_seqlens_q") is not None:  # count how many of this rank's queries lie before each boundary
        ends = own["cu_seqlens_q"]
        positions = shard_ops.local_shard(torch.arange(len(q), dtype=ends.dtype, device=ends.device), rows).contiguous()
        own["cu_seqlens_q"] = torch.searchsorted(positions, ends.contiguous(), out_int32=True)
    result = function(**own)

    def joined(x: Tensor | None, dim: int) -> Tensor | None:
        if x is None or not x.numel():
            return x
        dim %= x.ndim
        return differentiable.from_local(
            x, (*x.shape[:dim], q.shape[rows.start], *x.shape[dim + 1 :]), rows.with_start_dim(dim)
        )

    if isinstance(result, Tensor):
        return joined(result, rows.start)
    return joined(result[0], rows.start), *(joined(x, -1) for x in result[1:])
