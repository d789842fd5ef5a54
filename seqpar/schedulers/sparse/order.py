"""The order in which sparse attention takes a video's tokens, so that each tile is a small cube and not a thin strip.

Tokens that lie close together have similar keys. So a cube is more often wanted or unwanted as a whole, and its mean
stands in better for it. Only attention sees this order, so the model and any hooks on it see their own.
"""

import functools
import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from seqpar_kernels.contract import NATIVE_TILE as TILE

from ...comm import Comm
from ...torch_private import unset_fake_temporarily
from ..positions import whole_tile_lengths

CUBE_FRAMES = 4


class TokenGrid(NamedTuple):
    """A video's tokens, which come frame by frame and row by row."""

    frames: int
    rows: int
    columns: int
    kept_frames: int = 1  # how many of the first frames every query attends to in full

    @property
    def kept_tiles(self) -> int:
        return math.ceil(self.kept_frames * self.rows * self.columns / TILE)


@functools.lru_cache(maxsize=16)
def cube_order(grid: TokenGrid, device: torch.device) -> Tensor:
    """Return the tokens' indices, tile by tile. The kept frames come first, and then the others, four at a time."""
    frame, total = grid.rows * grid.columns, grid.frames * grid.rows * grid.columns
    later = range(grid.kept_frames + CUBE_FRAMES, grid.frames, CUBE_FRAMES)
    ends = sorted({0, grid.kept_tiles * TILE, *(round(first * frame / TILE) * TILE for first in later)})
    spans = itertools.pairwise([*(end for end in ends if end < total), total])
    with unset_fake_temporarily():
        tiles = [tile for span in spans for tile in _compact_tiles(torch.arange(*span, device="cpu"), grid)]
        return torch.cat(tiles).to(device)


def _compact_tiles(tokens: Tensor, grid: TokenGrid) -> list[Tensor]:
    """Halve the tokens across their longer side, again and again. Any short tile comes last."""
    if len(tokens) <= TILE:
        return [tokens.sort().values]
    row, column = tokens // grid.columns % grid.rows, tokens % grid.columns
    is_wide = column.max() - column.min() >= row.max() - row.min()
    along = column * grid.rows + row if is_wide else row * grid.columns + column
    halves = tokens[along.argsort(stable=True)].tensor_split([math.ceil(len(tokens) / TILE) // 2 * TILE])
    return [tile for half in halves for tile in _compact_tiles(half, grid)]


class Exchange(NamedTuple):
    """Moves the ranks' tokens into cube order, with whole tiles on each rank, and back."""

    lengths: list[int]  # every rank's count of tokens in cube order
    sent: Tensor  # this rank's tokens, in the order that they leave
    send_counts: list[int]
    arrived: Tensor  # for each token that arrives, its place in this rank's new shard
    receive_counts: list[int]

    def to_cubes(self, x: Tensor, comm: Comm) -> Tensor:
        return _move(x, comm, self.sent, self.send_counts, self.arrived, self.receive_counts)

    def from_cubes(self, x: Tensor, comm: Comm) -> Tensor:
        return _move(x, comm, self.arrived, self.receive_counts, self.sent, self.send_counts)


@functools.lru_cache(maxsize=16)
def exchange_for(grid: TokenGrid, lengths: tuple[int, ...], rank: int, device: torch.device) -> Exchange:
    """`lengths` are every rank's count of tokens in the model's own order."""
    new_lengths = whole_tile_lengths(sum(lengths), len(lengths), TILE)
    with unset_fake_temporarily():
        order = cube_order(grid, torch.device("cpu"))
        ranks = torch.arange(len(lengths), device="cpu")
        owner = ranks.repeat_interleave(torch.tensor(lengths, device="cpu"))[order]
        new_owner = ranks.repeat_interleave(torch.tensor(new_lengths, device="cpu"))
        sent = order[owner == rank] - sum(lengths[:rank])
        sources = owner[new_owner == rank]
        counts = (x.bincount(minlength=len(lengths)).tolist() for x in (new_owner[owner == rank], sources))
        send_counts, receive_counts = counts
        return Exchange(
            new_lengths, sent.to(device), send_counts, sources.argsort(stable=True).to(device), receive_counts
        )


def _move(
    x: Tensor, comm: Comm, taken: Tensor, send_counts: list[int], put: Tensor, receive_counts: list[int]
) -> Tensor:
    rows = comm.all_to_all_rows(x.transpose(0, 1).index_select(0, taken), send_counts, receive_counts)
    return x.new_empty(len(x), len(rows), *x.shape[2:]).index_copy_(1, put, rows.transpose(0, 1))
