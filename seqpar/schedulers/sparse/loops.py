"""The forward pass of sparse attention. It takes the steps of dense attention, and chooses its tiles in each round.

After Ulysses' all-to-all a rank has every token of its heads, so it orders them and ranks their tiles by itself. On a
ring the tokens are already in order, and the positions gather the tiles' means.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqpar_kernels.contract import NATIVE_TILE as TILE
from seqpar_kernels.contract import Part
from seqpar_kernels.fused import tile_means
from seqpar_kernels.fused.tile_means import TileMeans
from seqpar_kernels.local import KernelInput
from seqpar_kernels.regions import TileMap

from ..int8 import Int8ForwardLoop
from ..loops import ForwardLoop
from ..steps import Attend, Post, Return


class Sparsity(NamedTuple):
    keep: float  # the fraction of the key tiles that each tile of queries keeps
    kept_tiles: int  # how many of the first tiles are always among those
    order: Tensor | None  # in which to take the tokens that arrive, if they are not yet in order


class _Round(NamedTuple):
    block: KernelInput  # in order, with this position's own keys
    means: TileMeans  # of the whole sequence
    keep: Tensor  # bool (batch, heads, this position's tiles, all the tiles)


class SparseLoop(ForwardLoop):
    """`out` counts each dropped tile by its means. `lse` covers only the kept tiles, so it shows how much they hold."""

    def __init__(self, sparsity: Sparsity, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._sparsity = sparsity
        self._rounds: dict[int, _Round] = {}

    def receive(self, posted: Post, received: Any) -> None:
        super().receive(posted, received)
        if posted.kind == "inputs":
            self._rounds[posted.round] = self._choose_tiles(super().block(Attend(posted.round, 0)))

    def block(self, step: Attend) -> KernelInput:
        chosen = self._rounds[step.round]
        block = chosen.block if step.hop == 0 else super().block(step)
        keys = self.context.schedule.keys.block(self.context.source_of(step.hop))
        keep = chosen.keep[..., keys.start // TILE : math.ceil(keys.stop / TILE)]
        assert block.region is not None
        return block._replace(region=block.region._replace(tiles=TileMap(keep, TILE)))

    def finished(self, step: Return) -> Part:
        (block, means, keep), order = self._rounds.pop(step.round), self._sparsity.order
        out, lse = part = super().finished(step)
        q_scales = None if block.scales is None else block.scales.q
        out = tile_means.with_dropped_tiles(part, block.q, q_scales, means, keep, self.context.kernel.scale, order)
        if self.lse is not None and order is not None:
            lse = torch.empty_like(lse).index_copy_(2, order, lse)
        return out, lse

    def _choose_tiles(self, block: KernelInput) -> _Round:
        order, scales = self._sparsity.order, block.scales
        averaged = map(tile_means.order_and_average, block[:3], scales or [None] * 3, [order] * 3)
        (q, q_means), (k, k_means), (v, v_means) = averaged
        if scales is not None and order is not None:
            scales = scales._replace(q=scales.q[:, order], k=scales.k[:, order])

        ring, placement = self.context.ring.comm, self.context.schedule.keys
        blocks = list(map(placement.block, range(ring.size)))
        if ring.size > 1:
            both = ring.gather(torch.cat([k_means, v_means], 3), 1, [math.ceil(len(x) / TILE) for x in blocks])
            k_means, v_means = both.split([k.shape[3], v.shape[3]], 3)
        keep = select_tiles(q_means, k_means, blocks[ring.rank].start // TILE, self._sparsity)
        means = TileMeans(k_means, v_means, sum(map(len, blocks)))
        return _Round(block._replace(q=q, k=k, v=v, scales=scales), means, keep)


class Int8SparseLoop(SparseLoop, Int8ForwardLoop):
    """The same, on int8 codes. The means are those of the centred keys, so the two parts merge as they are."""


def select_tiles(q_means: Tensor, k_means: Tensor, first_tile: int, sparsity: Sparsity) -> Tensor:
    """Return the tile map for the tiles of queries from `first_tile` on. Each keeps its own tile of keys.

    Tiles are ranked by the dot product of their mean query and mean key.
    """
    with torch.autocast(q_means.device.type, enabled=False):
        scores = q_means.transpose(1, 2) @ k_means.permute(0, 2, 3, 1)
    tiles = torch.arange(k_means.shape[1], device=scores.device)
    forced = (tiles[first_tile : first_tile + q_means.shape[1], None] == tiles) | (tiles < sparsity.kept_tiles)
    best = scores.masked_fill_(forced, math.inf).topk(math.ceil(sparsity.keep * len(tiles)), sorted=False).indices
    return forced.expand(scores.shape).scatter(3, best, True)
