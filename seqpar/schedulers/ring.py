"""The ring: keys and values pass from rank to rank, each block travelling while the one before is used."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..comm import Comm, Transfer


class Block(NamedTuple):
    source: int  # the ring position that these keys came from
    k: Tensor
    v: Tensor
    last: bool


@dataclass(frozen=True)
class Ring:
    comm: Comm
    lengths: list[int]  # each position's keys

    def blocks(self, k: Tensor, v: Tensor) -> Iterator[Block]:
        """Every position's keys, ours first, which are posted at once. A block is valid until the next is asked for."""
        if self.comm.size == 1:
            return iter([Block(0, k, v, True)])
        rank, size, (batch, _, heads, key_dim) = self.comm.rank, self.comm.size, k.shape
        dims = [key_dim, v.shape[3]]
        memory = k.new_empty(2, batch * max(self.lengths) * heads * sum(dims))

        @functools.cache  # shards have few different lengths, and views cost host time
        def buffer(which: int, length: int) -> tuple[Tensor, ...]:
            # Heads outermost, so that the kernel finds a head's keys next to each other.
            packed = memory[which, : batch * heads * length * sum(dims)].view(batch, heads, length, sum(dims))
            return packed, *packed.transpose(1, 2).split_with_sizes(dims, 3)

        held = [buffer(step % 2, self.lengths[rank - step]) for step in range(size)]

        def turn(arriving: Transfer[Tensor]) -> Iterator[Block]:
            for step in range(size):
                yield Block((rank - step) % size, held[step][1], held[step][2], step + 1 == size)
                if step + 1 < size:
                    arriving.wait()  # our send has ended too, so its buffer is free for the next receive
                if step + 2 < size:
                    arriving = self.pass_on(held[step + 1][0], held[step + 2][0])

        held[0][1].copy_(k)
        held[0][2].copy_(v)
        return turn(self.pass_on(held[0][0], held[1][0]))

    def pass_on(self, x: Tensor, into: Tensor) -> Transfer[Tensor]:
        rank, size = self.comm.rank, self.comm.size
        return self.comm.exchange({(rank + 1) % size: x}, {(rank - 1) % size: into}).then(lambda _: into)

    def pass_on_grads(self, grads: Tensor, source: int) -> Transfer[Tensor]:
        """Gradients follow their keys one step behind, and after a full turn are home."""
        if self.comm.size == 1:
            return Transfer(lambda: grads)
        return self.pass_on(grads, grads.new_empty(grads.shape[0], self.lengths[source - 1], *grads.shape[2:]))
