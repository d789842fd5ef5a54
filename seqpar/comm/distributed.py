"""The `Comm` for torch.distributed (NCCL on GPUs, gloo on CPUs), and the creation of its process groups."""

import contextlib
import functools
import logging
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from seqpar_kernels.errors import UsageError

from .. import torch_private
from ..torch_private.selective import hidden_from_policy
from . import environment
from .base import Comm, SingleRankComm, Transfer

_NATIVE_DTYPES = {torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8}
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed in torch 2.13

# Ulysses, the ring and the sharded weights each have a communicator, and their transfers are in flight together. NCCL
# may deadlock on that unless it keeps the order in which the host launched them, which is the same on every rank. They
# still overlap. NCCL reads this variable once, at its first launch, and the program may start torch.distributed itself,
# so it is set at import and not in `start`.
_ORDER = "NCCL_LAUNCH_ORDER_IMPLICIT"
_ORDERED = os.environ.get(_ORDER, "0" if dist.is_initialized() else "1") == "1"
os.environ.setdefault(_ORDER, "1")

log = logging.getLogger("seqpar")


class TorchComm(Comm):
    """A `Comm` over one torch.distributed process group."""

    def __init__(self, group: Any, device: torch.device) -> None:
        super().__init__(dist.get_rank(group), dist.get_world_size(group), device)
        self.group = group
        self.world_ranks = dist.get_process_group_ranks(group)

    def all_to_all(
        self, send: Tensor, send_sizes: Sequence[int], receive: Tensor, receive_sizes: Sequence[int]
    ) -> Transfer[None]:
        width = 1 if send.dtype in _NATIVE_DTYPES else send.itemsize
        sizes = [n * width for n in receive_sizes], [n * width for n in send_sizes]
        work = dist.all_to_all_single(_sendable(receive), _sendable(send), *sizes, group=self.group, async_op=True)
        return _in_flight([work], send, receive)

    def send_recv(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Transfer[None]:
        # Receives are posted first, because gloo announces a receive over the same socket, where the announcement would
        # otherwise queue behind our own data.
        ops = [
            dist.P2POp(op, _sendable(x), self.world_ranks[peer], self.group)
            for op, tensors in ((dist.irecv, receives), (dist.isend, sends))
            for peer, x in tensors.items()
            if x.numel()
        ]
        return _in_flight(dist.batch_isend_irecv(ops) if ops else [], sends, receives)

    def all_gather(self, x: Tensor, whole: Tensor) -> Transfer[None]:
        return _in_flight([_all_gather(_sendable(whole), _sendable(x), group=self.group, async_op=True)], x, whole)

    @hidden_from_policy
    def broadcast(self, x: Tensor, source: int = 0) -> Tensor:
        result = x.clone(memory_format=torch.contiguous_format)
        dist.broadcast(_sendable(result), self.world_ranks[source], group=self.group)
        return result

    @hidden_from_policy
    def sum(self, x: Tensor) -> Tensor:
        total = x.to(self.device, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total.to(x.device)


def _sendable(x: Tensor) -> Tensor:
    """View `x` as bytes if gloo or NCCL may not support its dtype."""
    if x.dtype in _NATIVE_DTYPES:
        return x
    return x.view(-1).view(torch.uint8) if x.numel() else x.new_empty(0, dtype=torch.uint8)


def _in_flight(works: list[Any], *buffers: object) -> Transfer[None]:
    # NCCL works on a stream of its own, unknown to the allocator. Holding the buffers until our stream has waited
    # for that one keeps their memory from being handed out while it is still being read or written.
    def finish(held: object = buffers) -> None:
        for work in works:
            work.wait()

    return Transfer(finish)


def start(timeout: timedelta | None, store: dist.Store | None = None, device: str | None = None) -> None:
    """Start torch.distributed from torchrun's or srun's variables, unless it is running or they are not set."""
    if dist.is_initialized() or not environment.is_launched():
        return
    options: dict[str, Any] = {"timeout": timeout}
    if store is not None:
        options.update(store=store, rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"]))
    else:
        environment.check_address()
    if cuda := _uses_gpu(device):
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        check_gpu_count(int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1)))
        gpu = local_rank % torch.cuda.device_count()  # a Slurm task may see only its own
        torch.cuda.set_device(gpu)
        options["device_id"] = torch.device("cuda", gpu)
    dist.init_process_group("nccl" if cuda else "gloo", **options)


def _uses_gpu(device: str | None) -> bool:
    if device not in (None, "cpu", "cuda"):
        raise UsageError(f"device must be 'cpu', 'cuda' or None, got {device!r}")
    if device == "cuda" and not torch.cuda.is_available():
        raise UsageError("device is 'cuda', but torch finds no GPU")
    return device != "cpu" and torch.cuda.is_available()


def has_gpu_each(ranks: int) -> bool:
    """Return whether this many ranks on this machine can each have a GPU of their own."""
    return (gpus := torch.cuda.device_count()) >= ranks or (gpus > 0 and environment.has_own_gpus(gpus))


def check_gpu_count(ranks: int) -> None:
    if (gpus := torch.cuda.device_count()) and not has_gpu_each(ranks):
        raise UsageError(f"{ranks} ranks on this machine need a GPU each, but it has {gpus}; start fewer")


def _backends() -> dict[str, str]:
    """Return the backend for each device type. `dist.get_backend()` says "undefined" if torch chose the backends."""
    return dict(pair.split(":") for pair in dist.get_backend_config().split(","))


def _has_nccl() -> bool:
    return "nccl" in _backends().get("cuda", "")


def describe_nccl() -> str:
    """Return NCCL's version, and which of torch's two process groups for it this release uses."""
    if not dist.is_nccl_available():
        return "this build of torch has none"
    version = ".".join(map(str, torch.cuda.nccl.version()))
    if torch.__version__ < "2.15.0.dev0" or os.environ.get("TORCH_DIST_USE_NCCL2") == "0":
        return f"{version}, through torch's ProcessGroupNCCL"
    return (
        f"{version}, through torch's ProcessGroupNCCL2, which seqpar has not been tested with; "
        "TORCH_DIST_USE_NCCL2=0 selects the earlier one"
    )


def world(device: str | None = None) -> Comm:
    """Return the group of all ranks. `device` is "cpu" or "cuda"; the default is a GPU if the ranks can use one."""
    cuda = _uses_gpu(device)
    if not dist.is_initialized():
        return SingleRankComm(torch.device("cuda", torch.cuda.current_device()) if cuda else torch.device("cpu"))
    if (device == "cuda" and not _has_nccl()) or (device == "cpu" and "cpu" not in _backends()):
        raise UsageError(f"device is {device!r}, but torch.distributed was started with {dist.get_backend_config()}")
    if not (_has_nccl() and cuda):
        return TorchComm(dist.group.WORLD, torch.device("cpu"))
    # The user started torch.distributed without selecting this rank's GPU.
    if torch.cuda.current_device() == 0 and "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return TorchComm(dist.group.WORLD, torch.device("cuda", torch.cuda.current_device()))


def split(parent: Comm, name: str, groups: list[list[int]], timeout: timedelta | None, reuse: bool = False) -> Comm:
    """Return this rank's group among `groups`, which list world ranks.

    With `reuse`, a group that contains every rank is `parent` itself.

    Groups of one name and shape are made once, since each holds sockets and threads until the job ends.
    """
    if len(groups[0]) == 1:
        return SingleRankComm(parent.device)
    if reuse and len(groups[0]) == parent.size and timeout is None:
        return parent
    made, key = _group_cache(dist.group.WORLD), (name, tuple(map(tuple, groups)), timeout, parent.device)
    if key not in made:
        made[key] = _new_groups(parent, name, groups, timeout)
    return made[key]


@functools.lru_cache(maxsize=1)
def _group_cache(world_group: Any) -> dict[Any, Comm]:
    """Return the cache of subgroups for this world, which starts empty whenever torch.distributed is restarted."""
    if not _ORDERED and _has_nccl() and dist.get_rank() == 0:
        log.warning("seqpar: NCCL may deadlock: set %s=1, or import seqpar before starting torch.distributed", _ORDER)
    return {}


def _new_groups(parent: Comm, name: str, groups: list[list[int]], timeout: timedelta | None) -> Comm:
    # new_group needs the whole world to take part, unless told that only the members do.
    members_only = sum(map(len, groups)) < parent.size
    with contextlib.ExitStack() as stack:
        if members_only:
            stack.enter_context(_unbound())
            salt = zlib.crc32(repr((name, groups, timeout, parent.device.type)).encode())
            stack.enter_context(torch_private.uncounted_group(salt))
        for ranks in groups:
            if parent.rank in ranks:
                comm = TorchComm(dist.new_group(ranks, timeout, use_local_synchronization=members_only), parent.device)
            elif not members_only:
                dist.new_group(ranks, timeout)
    if parent.device.type == "cuda":
        # NCCL requires all members in a group's first operation, and ranks with empty shards skip point-to-point.
        comm.sum(torch.zeros(1, device=parent.device))
    return comm


@contextlib.contextmanager
def _unbound() -> Iterator[None]:
    """Temporarily unbind the world group from its device.

    While it is bound, torch makes a new group by splitting the world's communicator, which waits for all ranks.
    """
    world_group: Any = dist.group.WORLD
    device, world_group.bound_device_id = world_group.bound_device_id, None
    try:
        yield
    finally:
        world_group.bound_device_id = device


def finish() -> None:
    """End torch.distributed after a barrier, since a rank that leaves early can cut off another's last transfer."""
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
