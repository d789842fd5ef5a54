"""Attention against a KV cache, for chunked prefill and autoregressive video."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from . import contract
from .api import attention
from .contract import AttentionInputs, Part, describe_value
from .errors import UsageError


def attention_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: int | Sequence[int] | Tensor,
    *,
    k: Tensor | None = None,
    v: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    key_mask: Tensor | None = None,
    sinks: Tensor | None = None,
    backend: str = "auto",
    **not_offered: object,
) -> Part:
    """Attend to the first `cache_seqlens` tokens of each row of the cache. The other slots are never read.

    k_cache, v_cache: (batch, capacity, heads, head_dim).
    cache_seqlens: one length, or one a row. It is read on the host, and not advanced.
    k, v: new tokens, which are written into the cache at `cache_seqlens` and attended to as well.
    key_mask: bool (batch, capacity).
    """
    contract.refuse_options(not_offered)
    try:
        contract.check_inputs(AttentionInputs(q, k_cache, v_cache, key_mask, sinks))
    except UsageError as error:
        raise UsageError(f"{error} (here k means k_cache, and v means v_cache)") from None
    # Validate everything before the cache is written.
    contract.validate_call(AttentionInputs(q, k_cache, v_cache), scale, causal)
    new = _new_tokens(q, k_cache, v_cache, k, v)
    lengths = _lengths(cache_seqlens, q.shape[0], k_cache.shape[1] - new)

    # Neighbouring rows of one length share a kernel call. Slicing, unlike masking, is safe against NaN in the
    # unused slots and puts the causal diagonal at each row's own end.
    runs, start = [], 0
    for length, run in itertools.groupby(lengths):
        runs.append((slice(start, start := start + len(list(run))), length))
    if k is not None and v is not None:
        for rows, length in runs:
            k_cache[rows, length : length + new] = k[rows]
            v_cache[rows, length : length + new] = v[rows]
    parts = []
    for rows, length in runs or [(slice(0), 0)]:
        filled = (rows, slice(length + new))
        mask = None if key_mask is None else key_mask[filled]
        keys, values = k_cache[filled], v_cache[filled]
        parts.append(
            attention(q[rows], keys, values, scale=scale, causal=causal, key_mask=mask, sinks=sinks, backend=backend)
        )
    if len(parts) == 1:
        return parts[0]
    return torch.cat([out for out, _ in parts]), torch.cat([lse for _, lse in parts])


def _new_tokens(q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None, v: Tensor | None) -> int:
    """Validate the new keys and values, and return how many tokens they hold."""
    if k is None and v is None:
        return 0
    if k is None or v is None:
        raise UsageError("k and v must be given together")
    contract.check_inputs(AttentionInputs(q, k, v))
    for name, x, cache in (("k", k, k_cache), ("v", v, v_cache)):
        if x.shape[2:] != cache.shape[2:]:
            raise UsageError(f"{name} is {describe_value(x)}, which does not fit {name}_cache, {describe_value(cache)}")
    return k.shape[1]


def _lengths(cache_seqlens: int | Sequence[int] | Tensor, batch: int, room: int) -> list[int]:
    """Validate `cache_seqlens` and return one length for each row of the batch."""
    given = cache_seqlens.tolist() if isinstance(cache_seqlens, Tensor) else cache_seqlens
    lengths = list(given) if isinstance(given, Sequence) else [given] * batch
    if len(lengths) != batch or not all(type(n) is int and 0 <= n <= room for n in lengths):
        raise UsageError(
            f"cache_seqlens must be one integer or a list of {batch}, each from 0 to {room} "
            f"(the cache's capacity minus the new tokens), got {describe_value(given)}"
        )
    return lengths
