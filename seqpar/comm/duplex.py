"""An all-to-all that uses a gloo link in both directions at once."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from .base import Comm, Transfer


class DuplexComm(Comm):
    """Sends to higher ranks over one process group, and to lower ranks over another.

    A gloo rank may not send until its peer signals that it is ready. On a shared socket that signal queues behind the
    peer's own data, so the two directions would take turns.
    """

    def __init__(self, up: Comm, down: Comm) -> None:
        super().__init__(up.rank, up.size, up.device)
        self._up, self._down = up, down

    def all_to_all(
        self, send: Tensor, send_sizes: Sequence[int], receive: Tensor, receive_sizes: Sequence[int]
    ) -> Transfer[None]:
        to_lower, to_higher = _halves(send, send_sizes, self.rank)
        # This rank's own block uses the `up` group.
        from_lower, from_higher = _halves(receive, receive_sizes, self.rank + 1)
        up, down = self._up.all_to_all(*to_higher, *from_lower), self._down.all_to_all(*to_lower, *from_higher)
        return up.then(lambda _: down.wait())

    def send_recv(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Transfer[None]:
        return self._up.send_recv(sends, receives)


def _halves(flat: Tensor, sizes: Sequence[int], rank: int) -> list[tuple[Tensor, list[int]]]:
    """Split the buffer and sizes in two: those for the ranks below `rank`, and those for the rest."""
    low, high = sizes[:rank], sizes[rank:]
    return [(flat[: sum(low)], [*low, *[0] * len(high)]), (flat[sum(low) :], [*[0] * len(low), *high])]
