"""The ring: keys and values pass from rank to rank, each block travelling while the one before is used."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..comm import Comm, Transfer
from .rows import Rows


@dataclass(frozen=True)
class Ring:
    comm: Comm
    lengths: Sequence[int]  # each position's keys

    def pass_keys(self, hop: int, held: Rows) -> Transfer[Rows]:
        """The keys for `hop`, in exchange for those of the hop before."""
        rank, size = self.comm.rank, self.comm.size
        arriving = held.resized(self.lengths[(rank - hop) % size])
        transfer = self.comm.exchange({(rank + 1) % size: held.buffer}, {(rank - 1) % size: arriving.buffer})
        return transfer.then(lambda _: arriving)

    def pass_grads(self, hop: int, grads: Rows, carried: Rows | None) -> Transfer[Rows]:
        """Gradients follow their keys one hop behind, gathering each rank's share, and after a full turn are home."""
        if carried is not None:
            grads.buffer.add_(carried.buffer)
        return Transfer(lambda: grads) if self.comm.size == 1 else self.pass_keys(hop + 1, grads)
