"""The ring: keys and values pass from rank to rank, each block travelling while the one before is used."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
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
        """Every position's keys, ours first. A block is valid until the next is asked for."""
        if self.comm.size == 1:
            yield Block(0, k, v, True)
            return
        batch, _, heads, key_dim = k.shape
        dims = [key_dim, v.shape[3]]
        buffers = k.new_empty(2, batch * max(self.lengths) * heads * sum(dims)).unbind()

        def buffer(step: int) -> Tensor:
            shape = (batch, self.lengths[(self.comm.rank - step) % self.comm.size], heads, sum(dims))
            return buffers[step % 2][: math.prod(shape)].view(shape)

        block = torch.cat([k, v], 3, out=buffer(0))
        for step in range(self.comm.size):
            last = step + 1 == self.comm.size
            arriving = None if last else self.pass_on(block, buffer(step + 1))
            yield Block((self.comm.rank - step) % self.comm.size, *block.split_with_sizes(dims, 3), last)
            if arriving is not None:
                block = arriving.wait()  # our send has ended too, so its buffer is free for the next receive

    def pass_on(self, x: Tensor, into: Tensor) -> Transfer[Tensor]:
        rank, size = self.comm.rank, self.comm.size
        return self.comm.exchange({(rank + 1) % size: x}, {(rank - 1) % size: into}).then(lambda _: into)

    def pass_on_grads(self, grads: Tensor, source: int) -> Transfer[Tensor]:
        """Gradients follow their keys one step behind, and after a full turn are home."""
        if self.comm.size == 1:
            return Transfer(lambda: grads)
        return self.pass_on(grads, grads.new_empty(grads.shape[0], self.lengths[source - 1], *grads.shape[2:]))
