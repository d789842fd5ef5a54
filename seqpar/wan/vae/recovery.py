"""Let a rank that has run out of memory in the VAE finish the exchanges that the other ranks are waiting for.

Asking at each exchange whether every rank is well would stall the GPUs hundreds of times a video. Instead, the rank
that failed runs the stage again on a VAE without data, and posts the exchanges that it had not reached, with zeros.
The other ranks finish, learn of the failure, and throw their results away.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ...comm import Comm, Transfer


class ExchangeCounter(Comm):
    """Passes each transfer on to `inner`, and counts it."""

    def __init__(self, inner: Comm) -> None:
        super().__init__(inner.rank, inner.size, inner.device)
        self._inner = inner
        self.posted = 0

    def all_to_all(
        self, send: Tensor, send_sizes: Sequence[int], receive: Tensor, receive_sizes: Sequence[int]
    ) -> Transfer[None]:
        raise NotImplementedError("the VAE only gathers, and exchanges rows with its neighbours")

    def send_recv(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Transfer[None]:
        self.posted += 1
        return self._inner.send_recv(sends, receives)

    def all_gather(self, x: Tensor, whole: Tensor) -> Transfer[None]:
        self.posted += 1
        return self._inner.all_gather(x, whole)


class StandIn(ExchangeCounter):
    """Takes transfers of meta tensors. It skips the first `skipped`, and posts the others on `inner` with zeros."""

    def __init__(self, inner: Comm, skipped: int) -> None:
        super().__init__(inner)
        self._skipped = skipped

    def send_recv(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Transfer[None]:
        if self._skips_one():
            return Transfer(lambda: None)
        sends, receives = ({peer: self._zeros(x) for peer, x in side.items()} for side in (sends, receives))
        return self._inner.send_recv(sends, receives)

    def all_gather(self, x: Tensor, whole: Tensor) -> Transfer[None]:
        if self._skips_one():
            return Transfer(lambda: None)
        return self._inner.all_gather(self._zeros(x), self._zeros(whole))

    def _skips_one(self) -> bool:
        self.posted += 1
        return self.posted <= self._skipped

    def _zeros(self, like: Tensor) -> Tensor:
        return torch.zeros(like.shape, dtype=like.dtype, device=self.device)
