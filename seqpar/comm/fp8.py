"""The lossy `wire="fp8"`: a `Comm` that sends float8 in place of what it is given."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import Comm, Transfer

BLOCK = 64  # values that share one exponent byte


def encode(x: Tensor) -> Tensor:
    """e4m3 with a power-of-two scale a block, so that a ring which passes a block on does not round it again."""
    blocks = F.pad(x.view(-1), (0, -x.numel() % BLOCK)).view(-1, BLOCK).float()
    exponent = (torch.frexp(blocks.abs().amax(1, keepdim=True)).exponent - 8).clamp(-126, 126)  # largest under 256
    codes = (blocks * torch.exp2(-exponent.float())).to(torch.float8_e4m3fn)
    return torch.cat([codes.view(torch.uint8), exponent.to(torch.int8).view(torch.uint8)], 1).view(-1)


def decode(wire: Tensor, into: Tensor) -> None:
    blocks = wire.view(-1, BLOCK + 1)
    values = blocks[:, :BLOCK].view(torch.float8_e4m3fn).float() * torch.exp2(
        blocks[:, BLOCK:].view(torch.int8).float()
    )
    into.view(-1).copy_(values.view(-1)[: into.numel()])


def wire_size(values: int) -> int:
    return -(-values // BLOCK) * (BLOCK + 1)


class Fp8Comm(Comm):
    def __init__(self, exact: Comm) -> None:
        super().__init__(exact.rank, exact.size, exact.device)
        self._exact = exact

    def all_to_all(
        self, send: Tensor, send_sizes: Sequence[int], receive: Tensor, receive_sizes: Sequence[int]
    ) -> Transfer[None]:
        outgoing = torch.cat([encode(x) for x in send.split(send_sizes)])
        sizes = [wire_size(n) for n in receive_sizes]
        incoming = outgoing.new_empty(sum(sizes))
        transfer = self._exact.all_to_all(outgoing, [wire_size(n) for n in send_sizes], incoming, sizes)
        return _decoded(transfer, incoming.split(sizes), receive.split(receive_sizes))

    def exchange(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Transfer[None]:
        incoming = {peer: x.new_empty(wire_size(x.numel()), dtype=torch.uint8) for peer, x in receives.items()}
        transfer = self._exact.exchange({peer: encode(x) for peer, x in sends.items()}, incoming)
        return _decoded(transfer, list(incoming.values()), list(receives.values()))


def _decoded(transfer: Transfer[None], wires: Sequence[Tensor], targets: Sequence[Tensor]) -> Transfer[None]:
    def finish(_: None) -> None:
        for wire, target in zip(wires, targets):
            decode(wire, target)

    return transfer.then(finish)
