"""The lossy `wire="fp8"` option."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from seqpar_kernels.fused.wire import decode, encode, fp8_bytes

from .base import Comm, Transfer


class Fp8Comm(Comm):
    """Wraps a `Comm`, converting tensors to float8 before they are sent and back after they arrive."""

    def __init__(self, exact: Comm) -> None:
        super().__init__(exact.rank, exact.size, exact.device)
        self._exact = exact

    def all_to_all(
        self, send: Tensor, send_sizes: Sequence[int], receive: Tensor, receive_sizes: Sequence[int]
    ) -> Transfer[None]:
        """If `send` is uint8, it already holds the output of `encode`. The sizes still count values, not bytes."""
        send_bytes, receive_bytes = ([fp8_bytes(n) for n in sizes] for sizes in (send_sizes, receive_sizes))
        outgoing = send
        if send.dtype != torch.uint8:
            outgoing = send.new_empty(sum(send_bytes), dtype=torch.uint8)
            for x, encoded in zip(send.split(send_sizes), outgoing.split(send_bytes)):
                if len(x):
                    encode(x, encoded)
        incoming = outgoing.new_empty(sum(receive_bytes))
        transfer = self._exact.all_to_all(outgoing, send_bytes, incoming, receive_bytes)
        return _decoded(transfer, incoming.split(receive_bytes), receive.split(receive_sizes))

    def send_recv(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Transfer[None]:
        outgoing, incoming = (
            {peer: x.new_empty(fp8_bytes(x.numel()), dtype=torch.uint8) for peer, x in side.items()}
            for side in (sends, receives)
        )
        for peer, x in sends.items():
            encode(x.view(-1), outgoing[peer])
        return _decoded(self._exact.send_recv(outgoing, incoming), list(incoming.values()), list(receives.values()))


def _decoded(transfer: Transfer[None], buffers: Sequence[Tensor], targets: Sequence[Tensor]) -> Transfer[None]:
    def finish(_: None) -> None:
        for encoded, target in zip(buffers, targets):
            if len(encoded):
                decode(encoded, target.view(-1))

    return transfer.then(finish)
