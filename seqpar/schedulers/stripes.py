"""Balance causal attention over a ring, by dealing the tokens out like cards: token t to position t % ring.

Every position then holds tokens from all along the sequence, and every step of the ring is half a square.
"""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from ..comm import Comm
from ..shards import shard_lengths


@dataclass(frozen=True)
class Stripes:
    comm: Comm
    lengths: list[int]  # each rank's tokens once dealt
    sends: list[range]  # which of this rank's tokens each rank is dealt
    receives: list[int]  # how many this rank is dealt by each

    @staticmethod
    def of(comm: Comm, grid: list[list[int]], lengths: list[int]) -> "Stripes":
        hands = {}  # by rank: its tokens' places in the sequence
        for position, ranks in enumerate(grid):
            stripe = range(position, sum(lengths), len(grid))
            cuts = itertools.pairwise(itertools.accumulate(shard_lengths(len(stripe), len(ranks)), initial=0))
            hands.update({rank: stripe[a:b] for rank, (a, b) in zip(ranks, cuts)})
        starts = list(itertools.accumulate(lengths, initial=0))

        def dealt(source: int, target: int) -> range:
            hand, start = hands[target], starts[source]
            first, stop = (len(range(hand.start, end, hand.step)) for end in (start, starts[source + 1]))
            part = hand[first:stop]
            return range(part.start - start, part.stop - start, part.step) if part else range(0)

        peers = range(comm.size)
        sends, receives = [dealt(comm.rank, p) for p in peers], [len(dealt(p, comm.rank)) for p in peers]
        return Stripes(comm, [len(hands[peer]) for peer in peers], sends, receives)

    def deal(self, x: Tensor) -> Tensor:
        rows = torch.cat([x.transpose(0, 1)[_slice(tokens)] for tokens in self.sends])
        return self._swap(rows, [len(tokens) for tokens in self.sends], self.receives).transpose(0, 1)

    def undeal(self, x: Tensor) -> Tensor:
        counts = [len(tokens) for tokens in self.sends]
        rows = self._swap(x.transpose(0, 1), self.receives, counts)
        result = x.new_empty(x.shape[0], sum(counts), *x.shape[2:])
        for tokens, block in zip(self.sends, rows.split(counts)):
            result[:, _slice(tokens)] = block.transpose(0, 1)
        return result

    def _swap(self, rows: Tensor, sends: list[int], receives: list[int]) -> Tensor:
        arrived, width = rows.new_empty(sum(receives), *rows.shape[1:]), rows.shape[1:].numel()
        sizes = [n * width for n in sends], [n * width for n in receives]
        self.comm.all_to_all(rows.contiguous().view(-1), sizes[0], arrived.view(-1), sizes[1]).wait()
        return arrived


def _slice(tokens: range) -> slice:
    return slice(tokens.start, tokens.stop, tokens.step)
