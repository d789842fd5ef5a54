"""Which tokens each rank and ring position holds during attention, and the exchange that moves them there."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..comm import Comm
from ..shards import shard_lengths

Grid = tuple[tuple[int, ...], ...]
"""The mesh rank at each [ring position][Ulysses position]."""


@dataclass(frozen=True)
class TokenPlacement:
    """The placement of the queries, or of the keys. Every range holds positions in the whole sequence."""

    grid: Grid
    shards: tuple[range, ...]  # for each rank, the tokens that the caller passed
    assigned: tuple[range, ...]  # for each rank, its tokens after `redistribute`
    # For each ring position, the tokens assigned to its ranks, in order. It is None if the order does not matter.
    blocks: tuple[range, ...] | None

    @staticmethod
    def unordered(grid: Grid, lengths: Sequence[int]) -> "TokenPlacement":
        """Leave the shards where they are, for attention that does not depend on the order of tokens."""
        shards = _cut(range(sum(lengths)), lengths)
        return TokenPlacement(grid, shards, shards, None)

    @staticmethod
    def in_place(grid: Grid, lengths: Sequence[int]) -> "TokenPlacement":
        """Leave the shards where they are, in order. Each row of the grid must hold consecutive ranks."""
        shards = _cut(range(sum(lengths)), lengths)
        return TokenPlacement(
            grid, shards, shards, tuple(range(shards[row[0]].start, shards[row[-1]].stop) for row in grid)
        )

    @staticmethod
    def even(grid: Grid, lengths: Sequence[int], unit: int = 1) -> "TokenPlacement":
        """Give each ring position an equal, contiguous range of the sequence, in whole tiles of `unit` tokens."""
        sizes = whole_tile_lengths(sum(lengths), len(grid), unit)
        return TokenPlacement._from_blocks(grid, lengths, _cut(range(sum(lengths)), sizes))

    @staticmethod
    def striped(grid: Grid, lengths: Sequence[int]) -> "TokenPlacement":
        """Give token t to position t % ring, so that every rank has the same work in every hop."""
        return TokenPlacement._from_blocks(
            grid, lengths, tuple(range(at, sum(lengths), len(grid)) for at in range(len(grid)))
        )

    @staticmethod
    def _from_blocks(grid: Grid, lengths: Sequence[int], blocks: tuple[range, ...]) -> "TokenPlacement":
        shards = _cut(range(sum(lengths)), lengths)
        assigned: dict[int, range] = {}
        for ranks, block in zip(grid, blocks):
            assigned.update(zip(ranks, _cut(block, shard_lengths(len(block), len(ranks)))))
        return TokenPlacement(grid, shards, tuple(assigned[rank] for rank in sorted(assigned)), blocks)

    @property
    def ordered(self) -> bool:
        return self.blocks is not None

    def cuts(self, tile: int) -> bool:
        """Return whether some ring position starts inside a tile of this many tokens."""
        return any(block.start % tile for block in self.blocks or () if block)

    def block(self, position: int) -> range:
        assert self.blocks is not None
        return self.blocks[position]

    def lengths(self, position: int) -> list[int]:
        """Return the number of tokens assigned to each rank of the Ulysses group at a ring position."""
        return [len(self.assigned[rank]) for rank in self.grid[position]]

    def select(self, whole: Tensor, position: int, first: int) -> Tensor:
        """Select a position's columns of a (batch, sequence) tensor, ordered as Ulysses rank `first` holds them."""
        if self.blocks is not None:
            return whole[:, _slice(self.blocks[position])]
        ranks = self.grid[position]
        order = (ranks[first], *ranks[:first], *ranks[first + 1 :])
        return torch.cat([whole[:, _slice(self.assigned[rank])] for rank in order], 1)

    def redistribute(self, x: Tensor, comm: Comm) -> Tensor:
        """Exchange this rank's shard, of (batch, tokens, ...), for the tokens that are assigned to it."""
        if self.assigned == self.shards:
            return x
        sends, receives = self._routes(comm.rank)
        rows = torch.cat([x.transpose(0, 1)[_slice(tokens)] for tokens in sends])
        return comm.all_to_all_rows(rows, [len(tokens) for tokens in sends], receives).transpose(0, 1)

    def restore_shard(self, x: Tensor, comm: Comm) -> Tensor:
        """Undo `redistribute`: return the rows for the tokens of this rank's original shard."""
        if self.assigned == self.shards:
            return x
        sends, receives = self._routes(comm.rank)
        counts = [len(tokens) for tokens in sends]
        rows = comm.all_to_all_rows(x.transpose(0, 1), receives, counts)
        result = x.new_empty(x.shape[0], sum(counts), *x.shape[2:])
        for tokens, block in zip(sends, rows.split(counts)):
            result[:, _slice(tokens)] = block.transpose(0, 1)
        return result

    def _routes(self, rank: int) -> tuple[list[range], list[int]]:
        """Return which of this rank's tokens go to each rank, and how many tokens it receives from each."""

        def overlap(shard: range, wanted: range) -> range:
            first, stop = (len(range(wanted.start, end, wanted.step)) for end in (shard.start, shard.stop))
            part = wanted[first:stop]
            return range(part.start - shard.start, part.stop - shard.start, part.step) if part else range(0)

        sends = [overlap(self.shards[rank], wanted) for wanted in self.assigned]
        return sends, [len(overlap(shard, self.assigned[rank])) for shard in self.shards]


def whole_tile_lengths(tokens: int, parts: int, tile: int) -> list[int]:
    """Divide the tokens as evenly as whole tiles allow."""
    ends = itertools.accumulate(shard_lengths(-(-tokens // tile), parts), initial=0)
    return [min(stop * tile, tokens) - min(start * tile, tokens) for start, stop in itertools.pairwise(ends)]


def _cut(tokens: range, lengths: Sequence[int]) -> tuple[range, ...]:
    return tuple(tokens[a:b] for a, b in itertools.pairwise(itertools.accumulate(lengths, initial=0)))


def _slice(tokens: range) -> slice:
    return slice(tokens.start, tokens.stop, tokens.step)
