"""The transfers that following makes. Each carries a note of what it is for, which the ranks compare."""

import math
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from seqpar_kernels import contract
from seqpar_kernels.operators import OUTSIDE_CUDA_GRAPHS

from ... import torch_private
from ...comm import Comm
from ...comm.agreement import agree
from .. import running

SAME_BRANCHES = "Every rank must run the same code on a model's activations; a hook may do as it likes"


def note(why: str, *details: object) -> str:
    return f"{why} #{zlib.crc32(repr(details).encode()):08x}"


def in_step(comm: Comm, what: str) -> None:
    """Ranks in different transfers hang, or swap the wrong bytes. CPU ranks compare notes first.

    On a GPU that would stall the host in every block, so there the notes are compared when the call ends.
    """
    if (scope := running.current()) is not None:
        scope.call.ledger.sent(what)
    if contract.placement(comm.device)[0] == "cpu":
        agree(comm, "a followed model", lambda: ({"the next transfer": what}, ()), SAME_BRANCHES)


def _record(what: str, result: Tensor) -> Tensor:
    if (scope := running.current()) is not None:
        scope.call.ledger.gathered(what.rpartition(" #")[0], result.nbytes)
    return result


def _gather(x: Tensor, dim: int, lengths: list[int], key: int, what: str) -> Tensor:
    in_step(comm := Comm.find(key), what)
    return _record(what, comm.gather(x, dim, lengths))


def _total(x: Tensor, key: int, what: str) -> Tensor:
    in_step(comm := Comm.find(key), what)
    return _record(what, comm.sum(x).contiguous())


def _regroup(x: Tensor, old: int, held: list[int], new: int, wanted: list[int], key: int, what: str) -> Tensor:
    """Each rank holds `held` of dimension `old`, and ends with all of that, and with `wanted` of dimension `new`."""
    in_step(comm := Comm.find(key), what)
    sent = x.split(wanted, new)
    shapes = [(*sent[comm.rank].shape[:old], n, *sent[comm.rank].shape[old + 1 :]) for n in held]
    sizes = [math.prod(shape) for shape in shapes]
    arrived = x.new_empty(sum(sizes))
    comm.all_to_all(torch.cat([piece.flatten() for piece in sent]), [p.numel() for p in sent], arrived, sizes).wait()
    return torch.cat([piece.view(shape) for piece, shape in zip(arrived.split(sizes), shapes)], old).contiguous()


def _deal(x: Tensor, dim: int, sent: list[int], received: list[int], key: int, what: str) -> Tensor:
    """Consecutive runs of dimension `dim` go to each rank in turn, and arrive likewise."""
    in_step(comm := Comm.find(key), what)
    return comm.deal(x.movedim(dim, 0), sent, received).movedim(0, dim).contiguous()


def _resized(x: Tensor, sizes: dict[int, int]) -> Tensor:
    return x.new_empty([sizes.get(dim, n) for dim, n in enumerate(x.shape)])


def _opaque(name: str, run: Callable[..., Tensor], fake: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """torch.compile sees an operator; eager calls skip the operator's overhead."""
    operator = torch.library.custom_op(f"seqpar::{name}", run, mutates_args=(), tags=OUTSIDE_CUDA_GRAPHS)
    operator.register_fake(fake)
    torch_private.keep_in_order(operator)  # each rank compiles alone, for its own sizes

    def call(*args: Any) -> Tensor:
        return operator(*args) if torch_private.is_tracing() else run(*args)

    return call


gather = _opaque("gather_followed", _gather, lambda x, dim, lengths, *_: _resized(x, {dim: sum(lengths)}))
deal = _opaque("deal", _deal, lambda x, dim, _, received, *rest: _resized(x, {dim: sum(received)}))
total = _opaque("sum_followed", _total, lambda x, *_: _resized(x, {}))
regroup = _opaque(
    "regroup",
    _regroup,
    lambda x, old, held, new, wanted, key, _: _resized(x, {old: sum(held), new: wanted[Comm.find(key).rank]}),
)
