"""Operators that prepare tensors for transfer: packing heads for an all-to-all, and float8 conversion."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .fp8_format import GROUP, fp8_bytes
from .operators import KernelWithFallback, define_op, seeded_randn, triton_supports


def encode(x: Tensor, wire: Tensor) -> None:
    """Write the flat tensor `x` in the float8 format to `wire`, which has `fp8_bytes(len(x))` bytes."""
    (_encode if triton_supports(x) else to_fp8)(x, wire)


def decode(wire: Tensor, x: Tensor) -> None:
    """Convert `wire` from the float8 format, and write the values to the flat tensor `x`."""
    (_decode if triton_supports(x) else from_fp8)(x, wire)


def to_fp8(x: Tensor, wire: Tensor) -> None:
    groups = F.pad(x, (0, -len(x) % GROUP)).view(-1, GROUP).float()
    # Scale each group so that its largest magnitude is under 256.
    exponents = (torch.frexp(groups.abs().amax(1, keepdim=True)).exponent - 8).clamp(-126, 126)
    codes = (groups * torch.exp2(-exponents.float())).to(torch.float8_e4m3fn)
    wire[: codes.numel()] = codes.view(torch.uint8).view(-1)
    wire[codes.numel() :][: len(groups)] = exponents.to(torch.int8).view(torch.uint8).view(-1)


def from_fp8(x: Tensor, wire: Tensor) -> None:
    groups = -(-len(x) // GROUP)
    codes = wire[: groups * GROUP].view(torch.float8_e4m3fn).view(groups, GROUP)
    scales = torch.exp2(wire[groups * GROUP :][:groups].view(torch.int8).float())
    x.copy_((codes.float() * scales[:, None]).view(-1)[: len(x)])


def pack_heads(
    tensors: list[Tensor], send: Tensor, own: Tensor, first: int, count: int, ranks: int, own_rank: int
) -> None:
    """Copy the heads that each rank gets into one block for each rank, of (tokens, batch, all the tensors' heads).

    The tensors have the same shape, and their heads are split evenly among `ranks`. Each block holds `count` heads,
    starting at index `first` of that rank's share. The block of `own_rank` is written to `own`, and the others to
    `send` in rank order. If `send` is uint8 they are converted to float8, which needs a head size that is a multiple of
    GROUP.
    """
    blocks = [x.unflatten(2, (ranks, -1))[:, :, :, first : first + count].permute(2, 1, 0, 3, 4) for x in tensors]
    targets = iter(send.chunk(max(1, ranks - (own_rank < ranks))))
    for rank, block in enumerate(torch.cat(blocks, 3).flatten(1)):
        if rank == own_rank:
            own[: len(block)] = block
        elif send.dtype == torch.uint8:
            to_fp8(block, next(targets))
        else:
            next(targets).copy_(block)


def _flat_sample(x: Tensor, wire: Tensor) -> tuple[Any, ...]:
    values, codes = seeded_randn(x, 5 * GROUP + 16), wire.new_zeros(fp8_bytes(5 * GROUP + 16))
    to_fp8(values.flip(0), codes)
    return values, codes


def _pack_sample(tensors: list[Tensor], send: Tensor, own: Tensor, *sizes: int) -> tuple[Any, ...]:
    (_, count, ranks, own_rank), (_, _, heads, dim) = sizes, tensors[0].shape
    block = 2 * 19 * len(tensors) * count * dim
    travelling = (ranks - (own_rank < ranks)) * (fp8_bytes(block) if send.dtype == torch.uint8 else block)
    small = [seeded_randn(x, 2, 19, heads, dim, seed=seed) for seed, x in enumerate(tensors)]
    return small, send.new_zeros(travelling), own.new_zeros(block), *sizes


def _nothing(*_: Any) -> None:
    return None


_encode = define_op(
    "to_fp8(Tensor x, Tensor(a!) wire) -> ()", KernelWithFallback("wire", to_fp8, _flat_sample), _nothing
)
_decode = define_op(
    "from_fp8(Tensor(a!) x, Tensor wire) -> ()", KernelWithFallback("wire", from_fp8, _flat_sample), _nothing
)
pack = define_op(
    "pack_heads(Tensor[] tensors, Tensor(a!) send, Tensor(b!) own, "
    "int first, int count, int ranks, int own_rank) -> ()",
    KernelWithFallback("wire", pack_heads, _pack_sample),
    _nothing,
)
