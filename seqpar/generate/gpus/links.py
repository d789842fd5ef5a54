"""Use each of a mesh's links once, in the way that a request will.

NCCL allocates a link's buffers at its first use, outside torch's allocator: 3 GB for an all-to-all between 8 H100s.
Left to the first attention, that could come when torch's cache holds the whole card.
"""

import torch
from torch import Tensor

from ...comm import Comm
from ...mesh import Mesh

_VALUES = 2**15  # in each message


def warm_up_links(mesh: Mesh, follows_tokens: bool) -> None:
    """Raises RuntimeError if a transfer delivers the wrong data, as one over broken peer access can."""
    groups = mesh.groups
    _all_to_all(groups.ulysses)
    if follows_tokens:  # a followed model also regroups tokens over all the ranks of a sequence
        _all_to_all(groups.sequence)
    _pass_on(groups.ring, 1)
    for step in (1, -1):  # the VAE's edge rows
        _pass_on(groups.replica, step)
    _send_to_first(groups.replica)
    for comm in (groups.sequence, groups.cfg, groups.replica):
        if comm.size > 1:
            _expect(comm.gather(_message(comm, comm.rank), 0, [_VALUES] * comm.size), _from_each(comm))
            _expect(comm.sum(_message(comm, 1)), _message(comm, comm.size))
            _expect(comm.broadcast(_message(comm, comm.rank + 1)), _message(comm, 1))


def _message(comm: Comm, value: int) -> Tensor:
    return torch.full((_VALUES,), float(value), dtype=torch.float32, device=comm.device)


def _from_each(comm: Comm) -> Tensor:
    return torch.cat([_message(comm, rank) for rank in range(comm.size)])


def _expect(found: Tensor, expected: Tensor) -> None:
    if not torch.equal(found, expected):
        raise RuntimeError("a transfer between the GPUs delivered the wrong data")


def _all_to_all(comm: Comm) -> None:
    if comm.size > 1:
        sizes = [_VALUES] * comm.size
        _expect(comm.all_to_all_rows(_message(comm, comm.rank).repeat(comm.size), sizes, sizes), _from_each(comm))


def _pass_on(comm: Comm, step: int) -> None:
    if comm.size > 1:
        target = (comm.rank + step) % comm.size
        source = (comm.rank - step) % comm.size
        received = _message(comm, -1)
        comm.send_recv({target: _message(comm, comm.rank)}, {source: received}).wait()
        _expect(received, _message(comm, source))


def _send_to_first(comm: Comm) -> None:
    """As the finished frames travel."""
    if comm.rank > 0:
        comm.send_recv({0: _message(comm, comm.rank)}, {}).wait()
        return
    for peer in range(1, comm.size):
        received = _message(comm, -1)
        comm.send_recv({}, {peer: received}).wait()
        _expect(received, _message(comm, peer))
