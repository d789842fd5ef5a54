"""The operator that packs heads for an all-to-all."""

from typing import Any

import torch
from torch import Tensor

from .operators import KernelWithFallback, define_op, seeded_randn


def pack_heads(
    tensors: list[Tensor], send: Tensor, own: Tensor, first: int, count: int, ranks: int, own_rank: int
) -> None:
    """Copy the heads that each rank gets into one block for each rank, of (tokens, batch, all the tensors' heads).

    The tensors have the same shape, and their heads are split evenly among `ranks`. Each block holds `count` heads,
    starting at index `first` of that rank's share. The block of `own_rank` is written to `own`, and the others to
    `send` in rank order.
    """
    blocks = [x.unflatten(2, (ranks, -1))[:, :, :, first : first + count].permute(2, 1, 0, 3, 4) for x in tensors]
    targets = iter(send.chunk(max(1, ranks - (own_rank < ranks))))
    for rank, block in enumerate(torch.cat(blocks, 3).flatten(1)):
        if rank == own_rank:
            own[: len(block)] = block
        else:
            next(targets).copy_(block)


def _sample(tensors: list[Tensor], send: Tensor, own: Tensor, *sizes: int) -> tuple[Any, ...]:
    _, count, ranks, own_rank = sizes
    _, _, heads, dim = tensors[0].shape
    block = 2 * 19 * len(tensors) * count * dim
    small = [seeded_randn(x, 2, 19, heads, dim, seed=seed) for seed, x in enumerate(tensors)]
    return small, send.new_zeros((ranks - (own_rank < ranks)) * block), own.new_zeros(block), *sizes


pack = define_op(
    "pack_heads(Tensor[] tensors, Tensor(a!) send, Tensor(b!) own, "
    "int first, int count, int ranks, int own_rank) -> ()",
    KernelWithFallback("wire", pack_heads, _sample),
    lambda *_: None,
)
