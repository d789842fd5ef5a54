"""The collectives that sharded tensors use. Each has a label that says what it is for, which the ranks compare."""

import math
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from seqpar_kernels import contract
from seqpar_kernels.fused.operators import OUTSIDE_CUDA_GRAPHS

from ... import torch_private
from ...comm import Comm
from ...comm.agreement import require_agreement
from ...torch_private.selective import hidden_from_policy
from ..scope import current_scope
from ..stats import BackwardStats

SAME_BRANCHES = "Every rank must run the same code on a model's activations. Only hooks may differ between ranks"


def make_label(reason: str, *details: object) -> str:
    """Return a readable reason followed by a checksum of the details, such as shapes, that all ranks must share."""
    return f"{reason} #{zlib.crc32(repr(details).encode()):08x}"


def check_same_collective(comm: Comm, label: str) -> None:
    """Check that every rank is about to start the same collective, since otherwise they hang or swap wrong bytes.

    CPU ranks compare their labels now. On a GPU that would stall the host in every block, so there the labels are
    compared when the model's call ends.
    """
    if (scope := current_scope()) is not None:
        scope.call.stats.sent(label)
    if contract.device_and_arch(comm.device)[0] == "cpu":
        require_agreement(comm, "a followed model", lambda: ({"the next transfer": label}, ()), SAME_BRANCHES)


def _record(label: str, result: Tensor) -> Tensor:
    reason = label.rpartition(" #")[0]
    if (scope := current_scope()) is not None:
        scope.call.stats.gathered(reason, result.nbytes)
    elif (backward := BackwardStats.running()) is not None:
        backward.gathered("the backward pass", reason, result.nbytes)
    return result


def _gather(x: Tensor, dim: int, lengths: list[int], key: int, label: str) -> Tensor:
    check_same_collective(comm := Comm.find(key), label)
    return _record(label, comm.gather(x, dim, lengths))


def _all_reduce(x: Tensor, key: int, label: str) -> Tensor:
    check_same_collective(comm := Comm.find(key), label)
    return _record(label, comm.sum(x).contiguous())


def _change_shard_dim(
    x: Tensor, old: int, held: list[int], new: int, wanted: list[int], key: int, label: str
) -> Tensor:
    """Go from shards of lengths `held` along dimension `old` to shards of lengths `wanted` along dimension `new`."""
    check_same_collective(comm := Comm.find(key), label)
    sent = x.split(wanted, new)
    shapes = [(*sent[comm.rank].shape[:old], n, *sent[comm.rank].shape[old + 1 :]) for n in held]
    sizes = [math.prod(shape) for shape in shapes]
    arrived = x.new_empty(sum(sizes))
    comm.all_to_all(torch.cat([piece.flatten() for piece in sent]), [p.numel() for p in sent], arrived, sizes).wait()
    return torch.cat([piece.view(shape) for piece, shape in zip(arrived.split(sizes), shapes)], old).contiguous()


def _exchange_tokens(x: Tensor, dim: int, sent: list[int], received: list[int], key: int, label: str) -> Tensor:
    """Run an all-to-all along `dim`, in which `sent[r]` tokens go to rank r and `received[r]` tokens come from it."""
    check_same_collective(comm := Comm.find(key), label)
    return comm.all_to_all_rows(x.movedim(dim, 0), sent, received).movedim(0, dim).contiguous()


def _resized(x: Tensor, sizes: dict[int, int]) -> Tensor:
    return x.new_empty([sizes.get(dim, n) for dim, n in enumerate(x.shape)])


def _as_custom_op(name: str, run: Callable[..., Tensor], fake: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return a function that is a custom operator under torch.compile, and calls `run` directly in eager mode."""
    operator = torch.library.custom_op(f"seqpar::{name}", run, mutates_args=(), tags=OUTSIDE_CUDA_GRAPHS)
    operator.register_fake(fake)
    ordered = torch_private.keep_in_order(operator)  # each rank compiles separately, for its own sizes

    @hidden_from_policy
    def call(*args: Any) -> Tensor:
        return ordered(*args) if torch_private.is_tracing() else run(*args)

    return call


gather = _as_custom_op("gather_followed", _gather, lambda x, dim, lengths, *_: _resized(x, {dim: sum(lengths)}))
exchange_tokens = _as_custom_op(
    "deal", _exchange_tokens, lambda x, dim, _, received, *rest: _resized(x, {dim: sum(received)})
)
all_reduce = _as_custom_op("sum_followed", _all_reduce, lambda x, *_: _resized(x, {}))
change_shard_dim = _as_custom_op(
    "regroup",
    _change_shard_dim,
    lambda x, old, held, new, wanted, key, _: _resized(x, {old: sum(held), new: wanted[Comm.find(key).rank]}),
)
