"""Sparse self-attention over a mesh, and the estimate of its error."""

from collections.abc import Sequence

import torch
from torch import Tensor

from seqpar_kernels import contract, quantized
from seqpar_kernels.contract import NATIVE_TILE as TILE
from seqpar_kernels.contract import AttentionInputs, Part, Pattern
from seqpar_kernels.merging import to_out_layout
from seqpar_kernels.selection import backend_for_tiles

from ...mesh import Mesh
from ..context import RankContext
from ..error_meter import relative_error, sample_rows
from .loops import Int8SparseLoop, SparseLoop, Sparsity
from .order import TokenGrid, cube_order, exchange_for


@torch.no_grad()
def attention(
    qkv: Sequence[Tensor],
    mesh: Mesh,
    lengths: Sequence[int],
    grid: TokenGrid,
    keep: float,
    *,
    scale: float | None = None,
    backend: str = "auto",
    wire: str | None = None,
    return_lse: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Return this rank's shard of the output and, if it is asked for, of the lse of the kept tiles.

    Each tile of queries keeps the fraction `keep` of the key tiles, and the others count by their means. The tiles are
    those of the whole video, so the choice does not depend on the mesh.
    """
    comm, device = mesh.groups.sequence, qkv[0].device
    if mesh.ring == 1:
        sparsity = Sparsity(keep, grid.kept_tiles, cube_order(grid, device))
        return _run(qkv, mesh, list(lengths), sparsity, scale, backend, wire, return_lse)
    # No rank of a ring ever has all the tokens, so they are first sent to the ranks that own their tiles.
    exchange = exchange_for(grid, tuple(lengths), mesh.rank, device)
    ordered = [exchange.to_cubes(x, comm) for x in qkv]
    sparsity = Sparsity(keep, grid.kept_tiles, order=None)
    out, lse = _run(ordered, mesh, exchange.lengths, sparsity, scale, backend, wire, return_lse)
    return exchange.from_cubes(out, comm), None if lse is None else exchange.from_cubes(lse.mT, comm).mT


def _run(
    qkv: Sequence[Tensor],
    mesh: Mesh,
    lengths: list[int],
    sparsity: Sparsity,
    scale: float | None,
    backend: str,
    wire: str | None,
    return_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    comm, tiles = mesh.groups.sequence, Pattern("tiles", (TILE,))  # each round makes its own map
    inputs, options = contract.validate_call(AttentionInputs(*qkv), scale, pattern=tiles)
    options = options._replace(backend=backend_for_tiles(backend, contract.case_of(inputs, options)))
    context = RankContext(mesh, inputs, options, wire if mesh.size > 1 else None, (lengths, lengths))
    mean = quantized.key_mean(inputs.k, None, comm.sum) if context.sends_codes else None
    if mean is None:
        loop = SparseLoop(sparsity, context, context.redistributed(inputs, comm), return_lse, inputs.q.dtype)
    else:
        loop = Int8SparseLoop(sparsity, context, inputs, mean, comm, return_lse)
    loop.run(context.schedule.forward)
    out, lse = loop.shard_of_out(comm), loop.shard_of_lse(comm)
    return (
        (out, lse) if mean is None or lse is None else quantized.undo_centring((out, lse), inputs, mean, options.scale)
    )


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
