"""One call of flash-attn's dense or varlen entry, of any release. Tokens lead, and heads are the last but one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from seqpar_kernels.errors import UsageError

from ... import shards
from ...comm import Comm
from ..ledger import ATTENTION, attention_work
from . import edges, parts
from .follower import Follower
from .heads import Heads, rows_of
from .layout import Split
from .tensor import Sharded

_TOKENS = ("q", "k", "v", "kv", "qkv")
_BY_HEAD = ("alibi_slopes", "learnable_sink")
_LENGTHS = ("cu_seqlens", "cu_seqlens_q", "cu_seqlens_k", "seqused_k", "max_seqlen", "max_seqlen_q", "max_seqlen_k")
# Options that mean the same for any subset of the queries.
_FOR_ANY_QUERIES = (*_TOKENS, *_LENGTHS, "softmax_scale", "softcap", "deterministic", "num_splits", "sm_margin")
_WHY = "flash-attn"


def serve(follower: Follower, function: Callable[..., Any], given: dict[str, Any]) -> Any:
    if given.get("dropout_p"):
        raise UsageError(
            f"dropout_p={given['dropout_p']}: attention dropout is not offered; set it to 0 or call eval()"
        )
    q, k = given.get("q", given.get("qkv")), given.get("k", given.get("kv", given.get("qkv")))
    if not (isinstance(q, Tensor) and isinstance(k, Tensor)):
        return follower.shielded(function, (), given, _WHY)
    packed = any(name.startswith("cu_seqlens") and x is not None for name, x in given.items())
    comm, dim = follower.call.mesh.groups.sequence, 0 if packed else 1
    set_ = {name for name, x in given.items() if not _is_off(name, x)}
    opaque = {name for name in set_ if not isinstance(given[name], int | float | tuple | list)}
    short_keys = k.shape[dim] * comm.size < q.shape[dim]  # gathering them costs less than moving the queries
    by_rows = "q" in given and set_ <= set(_FOR_ANY_QUERIES) and q.shape[dim] >= comm.size > 1
    by_heads = opaque <= {*_TOKENS, *_BY_HEAD, *_LENGTHS, "seqused_q"} and q.shape[-2] >= comm.size > 1
    work = attention_work((*q.shape[: dim + 1], *q.shape[-2:]), k.shape[dim])

    rows = rows_of(q, dim, follower.streams.split)
    if (
        by_rows
        and min(rows.lengths())
        and (short_keys or not by_heads or q.shape[-2] % comm.size or not isinstance(k, Sharded))
    ):
        result = _by_rows(function, given, rows)
    elif by_heads:
        result = _by_heads(function, given, Heads(comm, q.shape[-2]), rows)
    else:
        follower.call.ledger.count(ATTENTION, work, spread=comm.size == 1)
        return follower.shielded(function, (), given, _WHY)
    follower.call.ledger.count(ATTENTION, work, spread=True)
    return result


def _is_off(name: str, value: Any) -> bool:
    if name == "window_size":
        return value is None or all(side in (-1, None) for side in value)
    return value is None or (isinstance(value, int | float) and not value and name != "softmax_scale")


def _by_heads(function: Callable[..., Any], given: dict[str, Any], heads: Heads, rows: Split) -> Any:
    def own(name: str, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if name in _LENGTHS or name == "seqused_q":
            return edges.whole(x, _WHY)
        return heads.part(x, -2 if name in _TOKENS else -1).contiguous()

    result = function(**{name: own(name, x) for name, x in given.items()})
    if isinstance(result, Tensor):
        return heads.joined(result, -2, rows)
    out, *rest = result  # lse is (batch, heads, tokens), or (heads, tokens)
    others = [x if x is None or not x.numel() else heads.joined(x, rows.start, rows.at(x.ndim - 1)) for x in rest]
    return heads.joined(out, -2, rows), *others


def _by_rows(function: Callable[..., Any], given: dict[str, Any], rows: Split) -> Any:
    """This rank's queries against all the keys."""
    q, comm = given["q"], Comm.find(rows.comm)
    own = {
        name: shards.replicated(edges.whole(x, "attention's keys"), comm) if isinstance(x, Tensor) else x
        for name, x in given.items()
        if name != "q"
    }
    own["q"] = edges.part(q, rows, _WHY)
    if given.get("cu_seqlens_q") is not None:  # how many of this rank's rows lie before each boundary
        ends = own["cu_seqlens_q"]
        positions = parts.cut(torch.arange(len(q), dtype=ends.dtype, device=ends.device), rows).contiguous()
        own["cu_seqlens_q"] = torch.searchsorted(positions, ends.contiguous(), out_int32=True)
    result = function(**own)

    def joined(x: Tensor | None, dim: int) -> Tensor | None:
        if x is None or not x.numel():
            return x
        dim %= x.ndim
        return edges.of_parts(x, (*x.shape[:dim], q.shape[rows.start], *x.shape[dim + 1 :]), rows.at(dim))

    if isinstance(result, Tensor):
        return joined(result, rows.start)
    return joined(result[0], rows.start), *(joined(x, -1) for x in result[1:])
