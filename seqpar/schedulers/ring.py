"""The two ways of moving keys round a ring. The keys of the next hop are sent while the current hop is computed."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..comm import Comm, Transfer
from .layout import NeededKeys
from .rows import PackedRows


@dataclass(frozen=True)
class RelayRing:
    """A ring in which every position needs every key. Each one forwards the block that it holds to its neighbour."""

    comm: Comm
    lengths: Sequence[int]  # the number of keys at each position

    def pass_keys(self, hop: int, held: PackedRows) -> Transfer[tuple[PackedRows, PackedRows]]:
        """Start the transfer for `hop`. It yields the keys to attend to, and the keys to hold for the next hop."""
        return self._pass_on(hop, held).then(lambda arrived: (arrived, arrived))

    def pass_grads(self, hop: int, grads: PackedRows, ring_grads: PackedRows | None) -> Transfer[PackedRows]:
        """Add this rank's dk and dv to the running sum, and pass it on.

        The sum follows its keys one hop behind, and reaches their owner after a full turn of the ring.
        """
        if ring_grads is not None:
            grads.buffer.add_(ring_grads.buffer)
        return Transfer(lambda: grads) if self.comm.size == 1 else self._pass_on(hop + 1, grads)

    def _pass_on(self, hop: int, rows: PackedRows) -> Transfer[PackedRows]:
        rank, size = self.comm.rank, self.comm.size
        arriving = rows.resized(self.lengths[(rank - hop) % size])
        transfer = self.comm.send_recv({(rank + 1) % size: rows.buffer}, {(rank - 1) % size: arriving.buffer})
        return transfer.then(lambda _: arriving)


@dataclass(frozen=True)
class DirectRing:
    """A ring under a pattern. Each position keeps its own keys, and sends every other just the range that it needs."""

    comm: Comm
    needs: NeededKeys
    ring_offsets: Sequence[int]

    def pass_keys(self, hop: int, held: PackedRows) -> Transfer[tuple[PackedRows, PackedRows]]:
        source, destination, sent = self._peers(hop)
        arriving = held.resized(len(self.needs[self.comm.rank][source]))
        transfer = self.comm.send_recv({destination: held.buffer[sent]}, {source: arriving.buffer})
        return transfer.then(lambda _: (arriving, held))

    def pass_grads(self, hop: int, grads: PackedRows, ring_grads: PackedRows | None) -> Transfer[PackedRows]:
        """Send dk and dv straight to the keys' owner, which adds them to its own from hop 0."""
        if ring_grads is None:
            return Transfer(lambda: grads)
        source, destination, sent = self._peers(hop)
        arriving = grads.resized(sent.stop - sent.start)

        def add(_: None) -> PackedRows:
            ring_grads.buffer[sent] += arriving.buffer
            return ring_grads

        return self.comm.send_recv({source: grads.buffer}, {destination: arriving.buffer}).then(add)

    def _peers(self, hop: int) -> tuple[int, int, slice]:
        """Return the position whose keys we use in this hop, the one that uses ours, and the slice that it uses."""
        rank, size, distance = self.comm.rank, self.comm.size, self.ring_offsets[hop]
        sent = self.needs[(rank + distance) % size][rank]
        return (rank - distance) % size, (rank + distance) % size, slice(sent.start, sent.stop)
