"""Lossy sparse self-attention: choose the most important tiles from q and k, and estimate the resulting error."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

import seqpar_kernels
from seqpar_kernels.contract import Part, Pattern, accumulation_dtype
from seqpar_kernels.merging import to_out_layout

from ..mesh import Mesh
from ..shards import shard_lengths

TILE = 128
SAMPLED_ROWS = 32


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
def estimate_loss(
    qkv: Sequence[Tensor], found: Part, mesh: Mesh, lengths: Sequence[int], scale: float | None
) -> Tensor:
    """Estimate the softmax mass that a sparse result kept, and its relative L2 error, by computing a few rows densely.

    The two values are the same on every rank. They stay on the device, so the host does not wait for them.
    """
    (q, k, v), (out, lse), comm = qkv, found, mesh.groups.sequence
    total, start = sum(lengths), sum(lengths[: mesh.rank])
    # The step is odd, so that the sampled tokens do not all fall in one column of the frames.
    step = max(1, total // SAMPLED_ROWS) | 1
    rows = range(step // 2, total, step)
    first, stop = (len(range(rows.start, end, step)) for end in (start, start + q.shape[1]))
    own = slice(rows.start + first * step - start, None, step)
    table = q.new_zeros(q.shape[0], len(rows), q.shape[2], q.shape[3] + v.shape[3] + 1, dtype=lse.dtype)
    table[:, first:stop] = torch.cat([x[:, own].to(lse.dtype) for x in (q, out, to_out_layout(lse))], 3)
    queries, sparse_out, sparse_lse = comm.sum(table).split([q.shape[3], v.shape[3], 1], 3)

    dense_out, dense_lse = seqpar_kernels.attention(queries.to(q.dtype), k, v, scale=scale)
    parts = comm.gather(torch.cat([dense_out.to(lse.dtype), to_out_layout(dense_lse)], 3)[None], 0, [1] * comm.size)
    dense_out, dense_lse = seqpar_kernels.merge(*((x[..., :-1], x[..., -1].transpose(1, 2)) for x in parts))
    mass = (sparse_lse - to_out_layout(dense_lse)).exp().clamp_(max=1).mean()
    return torch.stack([mass, (sparse_out - dense_out).norm() / dense_out.norm()])
