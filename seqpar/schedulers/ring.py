"""How keys reach each position of a ring, each hop's travelling while the hop before is computed."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..comm import Comm, Transfer
from .layout import Needs
from .rows import Rows


@dataclass(frozen=True)
class Relay:
    """Every position needs every key, so each passes on what it holds, and only neighbours talk."""

    comm: Comm
    lengths: Sequence[int]  # each position's keys

    def pass_keys(self, hop: int, held: Rows) -> Transfer[tuple[Rows, Rows]]:
        """The keys for `hop`, and what to hold for the next."""
        return self._pass_on(hop, held).then(lambda arrived: (arrived, arrived))

    def pass_grads(self, hop: int, grads: Rows, carried: Rows | None) -> Transfer[Rows]:
        """Gradients follow their keys one hop behind, gathering each rank's share, and after a full turn are home."""
        if carried is not None:
            grads.buffer.add_(carried.buffer)
        return Transfer(lambda: grads) if self.comm.size == 1 else self._pass_on(hop + 1, grads)

    def _pass_on(self, hop: int, rows: Rows) -> Transfer[Rows]:
        rank, size = self.comm.rank, self.comm.size
        arriving = rows.resized(self.lengths[(rank - hop) % size])
        transfer = self.comm.exchange({(rank + 1) % size: rows.buffer}, {(rank - 1) % size: arriving.buffer})
        return transfer.then(lambda _: arriving)


@dataclass(frozen=True)
class Direct:
    """Under a pattern, each position holds on to its own keys, and sends each other just the run that it needs."""

    comm: Comm
    needs: Needs
    distances: Sequence[int]

    def pass_keys(self, hop: int, held: Rows) -> Transfer[tuple[Rows, Rows]]:
        source, user, given = self._peers(hop)
        arriving = held.resized(len(self.needs[self.comm.rank][source]))
        transfer = self.comm.exchange({user: held.buffer[given]}, {source: arriving.buffer})
        return transfer.then(lambda _: (arriving, held))

    def pass_grads(self, hop: int, grads: Rows, carried: Rows | None) -> Transfer[Rows]:
        """Gradients go straight home, where they join those of hop 0."""
        if carried is None:
            return Transfer(lambda: grads)
        source, user, given = self._peers(hop)
        arriving = grads.resized(given.stop - given.start)

        def add(_: None) -> Rows:
            carried.buffer[given] += arriving.buffer
            return carried

        return self.comm.exchange({source: grads.buffer}, {user: arriving.buffer}).then(add)

    def _peers(self, hop: int) -> tuple[int, int, slice]:
        """Whose keys we use at this hop, who uses ours, and which."""
        rank, size, distance = self.comm.rank, self.comm.size, self.distances[hop]
        given = self.needs[(rank + distance) % size][rank]
        return (rank - distance) % size, (rank + distance) % size, slice(given.start, given.stop)
