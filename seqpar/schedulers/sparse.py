"""Lossy sparse self-attention: choose the most important tiles from q and k, and estimate the resulting error."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from seqpar_kernels import contract
from seqpar_kernels.contract import AttentionInputs, Part, Pattern, accumulation_dtype
from seqpar_kernels.merging import to_out_layout

from ..mesh import Mesh
from ..shards import shard_lengths
from .error_meter import relative_error, sample_rows

TILE = 128


@torch.no_grad()
def select_tiles(q: Tensor, k: Tensor, mesh: Mesh, lengths: Sequence[int], keep: float, always: int) -> Pattern:
    """Return a pattern that keeps the fraction `keep` of the key tiles, for each head and query tile.

    Tiles are ranked by the dot product of their mean query and mean key. A query tile always keeps its neighbours and
    the tiles of the first `always` keys. The tiles are those of the whole sequence, so the choice does not depend on
    the mesh. Each rank fills in only the heads that it will compute.
    """
    total, start = sum(lengths), sum(lengths[: mesh.rank])
    count, ulysses = math.ceil(total / TILE), mesh.groups.ulysses
    sums = q.new_zeros(2, q.shape[0], count, *q.shape[2:], dtype=accumulation_dtype(q.dtype))
    for x, target in zip((q, k), sums):
        _sum_tiles(x, start, target)
    sums = mesh.groups.sequence.sum(sums)
    # Correct for a short last key tile. The length of a query tile does not affect its ranking.
    sums[1, :, -1] *= TILE / (total - (count - 1) * TILE)

    head_counts = shard_lengths(q.shape[2], ulysses.size)
    heads = slice(sum(head_counts[: ulysses.rank]), sum(head_counts[: ulysses.rank + 1]))
    with torch.autocast(q.device.type, enabled=False):
        scores = sums[0, :, :, heads].transpose(1, 2) @ sums[1, :, :, heads].permute(0, 2, 3, 1)
    tiles = torch.arange(count, device=q.device)
    forced = ((tiles[:, None] - tiles).abs() <= 1) | (tiles * TILE < always)
    best = scores.masked_fill_(forced, math.inf).topk(math.ceil(keep * count), sorted=False).indices
    kept = q.new_zeros(q.shape[0], q.shape[2], count, count, dtype=torch.bool)
    kept[:, heads].copy_(forced).scatter_(3, best, True)
    return Pattern("tiles", (TILE, 0), kept)


def _sum_tiles(x: Tensor, start: int, sums: Tensor) -> None:
    """Write each tile's sum of `x` to `sums`. The shard starts at token `start`, and may start or end inside a tile."""
    lead, first = min(-start % TILE, x.shape[1]), math.ceil(start / TILE)
    whole = (x.shape[1] - lead) // TILE
    head, body, tail = x.split([lead, whole * TILE, x.shape[1] - lead - whole * TILE], 1)
    sums[:, first : first + whole] = body.unflatten(1, (whole, TILE)).sum(2, dtype=sums.dtype)
    for part, tile in ((head, first - 1), (tail, first + whole)):
        if part.shape[1]:
            sums[:, tile] = part.sum(1, dtype=sums.dtype)


@torch.no_grad()
def estimate_loss(qkv: Sequence[Tensor], found: Part, mesh: Mesh, lengths: list[int], scale: float | None) -> Tensor:
    """Estimate the softmax mass that a sparse result kept, and its relative L2 error, by computing a few rows densely.

    The two values are the same on every rank. They stay on the device, so the host does not wait for them.
    """
    q, k, v = qkv
    out, lse = found
    inputs, options = contract.validate_call(AttentionInputs(q, k, v), scale)
    sampled, (dense_out, dense_lse) = sample_rows(inputs, options, [out, to_out_layout(lse)], mesh, (lengths, lengths))
    sparse_out, sparse_lse = sampled
    mass = (sparse_lse - to_out_layout(dense_lse)).exp().clamp_(max=1).mean()
    return torch.stack([mass.float(), relative_error(sparse_out, dense_out)])
