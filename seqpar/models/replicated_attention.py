"""Attention for which a rank already holds all of the keys, so that the schedulers are not needed."""

import torch
from torch import Tensor

from seqpar_kernels import contract
from seqpar_kernels.api import local_attention
from seqpar_kernels.errors import UsageError
from seqpar_kernels.selection import resolve_backend

from .. import shards
from .call import ModelCall
from .sdpa_call import SdpaCall


def attend_replicated(sdpa: SdpaCall, call: ModelCall) -> Tensor:
    """Attend when every rank holds all of q, k and v: compute some heads or some queries, and gather the result.

    This is exact for any mask or bias, because no row of the softmax is ever split.
    """
    comm, (q, k, v, mask, causal, scale) = call.mesh.groups.sequence, sdpa
    if call.is_sparse(sdpa, q.shape[-2], k.shape[-2]):
        lengths = shards.shard_lengths(q.shape[2], comm.size)
        q, k, v = (shards.shard(x, 2, lengths, comm) for x in (q, k, v))
        return shards.gather(call.attend_shards(sdpa._replace(q=q, k=k, v=v), None, lengths), 2, lengths, comm)
    heads = q.shape[-3] if q.ndim > 2 else 1
    # Splitting the queries balances the work at any head count. Splitting the heads is better for causal attention,
    # whose rows differ in cost, and when the queries do not divide evenly.
    by_heads = heads >= comm.size and (causal or (q.shape[-2] % comm.size > 0 and heads % comm.size == 0))
    dim = q.ndim - (3 if by_heads and q.ndim > 2 else 2)
    lengths = shards.shard_lengths(q.shape[dim], comm.size)
    if not torch.compiler.is_compiling() and (by_heads or q.shape[dim] < comm.size):
        call.record_shares(sdpa.work(), lengths)

    def own(x: Tensor, along_dim: bool) -> Tensor:
        if not along_dim or x.shape[dim] == 1:
            return shards.replicated(x, comm)
        if x.shape[dim] != q.shape[dim]:  # GQA
            x = x.repeat_interleave(q.shape[dim] // x.shape[dim], dim)
        return shards.shard(x, dim, lengths, comm)

    by_rows = dim == q.ndim - 2
    local_mask = None if mask is None else own(mask, True)
    local = SdpaCall(
        shards.shard(q, dim, lengths, comm), own(k, not by_rows), own(v, not by_rows), local_mask, causal, scale
    )
    out = _attend(local, sum(lengths[: comm.rank]) if by_rows else 0, kernels_support(sdpa), call.backend)
    out = shards.gather(out, dim, lengths, comm)
    call.record_gather("attention", out)
    return out


def attend_locally(sdpa: SdpaCall, backend: str) -> Tensor:
    """Attend with no communication, because this rank holds all of the keys that its queries need."""
    kernels = kernels_support(sdpa)
    return _attend(sdpa, 0, kernels, backend if kernels else "sdpa")


def kernels_support(sdpa: SdpaCall) -> bool:
    """Return whether `seqpar_kernels` can take this call. If not, it goes to torch's own SDPA."""
    q, k, v, mask, causal, _ = sdpa
    if q.ndim != 4 or k.shape[:3] != v.shape[:3] or q.shape[0] != k.shape[0] or q.shape[1] < k.shape[1]:
        return False  # it relies on broadcasting
    return (mask is None or sdpa.key_mask() is not None) and not (causal and q.shape[2] > k.shape[2])


def _attend(sdpa: SdpaCall, first_row: int, kernels: bool, backend: str) -> Tensor:
    """`first_row` is the position of this rank's first query in the sequence, which a causal mask needs."""
    q, k, v, mask, causal, scale = sdpa
    if kernels:
        key_mask = sdpa.key_mask()
        # SDPA aligns a causal mask top-left and our kernels bottom-right. The two agree once the keys that no query
        # sees are dropped.
        if causal:
            end = first_row + q.shape[2]
            k, v, key_mask = k[:, :, :end], v[:, :, :end], None if key_mask is None else key_mask[:, :end]
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        call = contract.validate_call(
            contract.AttentionInputs(q, k, v, key_mask), scale, causal, backend, return_lse=False
        )
        return local_attention(*call)[0].transpose(1, 2)

    if (name := resolve_backend(backend)) not in ("auto", "sdpa", "reference"):
        raise UsageError(f"backend {name!r} takes no bias or mask over pairs of tokens; use backend='auto'")
    if causal:
        seen = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).tril(first_row)
        mask = seen if mask is None else mask & seen if mask.dtype == torch.bool else mask.where(seen, -torch.inf)
    # Fused kernels refuse zero queries. A dummy query keeps every input in the graph, as on the other ranks.
    if q.shape[-2] == 0:
        q = torch.cat([q, q.new_zeros(*q.shape[:-2], 1, q.shape[-1])], -2)
        mask = None if mask is None else mask.sum(-2, keepdim=True).to(mask.dtype)
    gqa = q.ndim > 2 and q.shape[-3] > k.shape[-3]
    # Call the aten operator, so that our function modes do not take this for the model's own attention.
    out = torch.ops.aten.scaled_dot_product_attention.default(q, k, v, mask, scale=scale, enable_gqa=gqa)
    return out[..., : sdpa.q.shape[-2], :]
