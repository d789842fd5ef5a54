"""The mesh: which ranks share a sequence, and how they are arranged for Ulysses, the ring, CFG and data parallelism."""

import math
import numbers
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from seqpar_kernels.contract import describe_value, needs_grad
from seqpar_kernels.errors import UsageError

from . import shards, topology
from .comm import Comm, Transfer, distributed, environment, generators
from .comm import accelerator as accelerate
from .comm.agreement import RankReport, require_agreement
from .comm.base import KeyedObject
from .comm.duplex import DuplexComm
from .comm.threads import ThreadRanks
from .comm.values import broadcast_value
from .torch_private import unset_fake_temporarily

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


_AXES = ("dp", "cfg", "ring", "ulysses")
_GROUPS = {
    "sequence": ("ring", "ulysses"),
    "ulysses": ("ulysses",),
    "ring": ("ring",),
    "cfg": ("cfg",),
    "replica": ("cfg", "ring", "ulysses"),
}


@dataclass(frozen=True)
class Groups:
    """The groups that one rank of a mesh belongs to."""

    sequence: Comm  # the ranks that share one sequence
    ulysses: Comm
    ring: Comm
    cfg: Comm  # this rank, and the rank that holds the same tokens in the other guidance pass
    replica: Comm  # the ranks that share one request, over both guidance passes


class CountingComm(Comm):
    """Passes each transfer to another `Comm`, and adds up the bytes that leave this process, for `Handle.explain`."""

    bytes_sent: ClassVar[int] = 0  # over all groups of all meshes
    _made: ClassVar["weakref.WeakValueDictionary[int, CountingComm]"] = weakref.WeakValueDictionary()

    def __init__(self, inner: Comm) -> None:
        super().__init__(inner.rank, inner.size, inner.device)
        self._inner = inner

    @staticmethod
    def total() -> int:
        return CountingComm.bytes_sent

    @staticmethod
    def around(inner: Comm) -> Comm:
        """Return the one wrapper of `inner`, so that meshes that share a group can also share sharded tensors."""
        return inner if inner.size == 1 else CountingComm._made.setdefault(inner.key, CountingComm(inner))

    def all_to_all(
        self, send: Tensor, send_sizes: Sequence[int], receive: Tensor, receive_sizes: Sequence[int]
    ) -> Transfer[None]:
        CountingComm.bytes_sent += (sum(send_sizes) - send_sizes[self.rank]) * send.itemsize
        return self._inner.all_to_all(send, send_sizes, receive, receive_sizes)

    def send_recv(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Transfer[None]:
        CountingComm.bytes_sent += sum(x.nbytes for x in sends.values())
        return self._inner.send_recv(sends, receives)

    def all_gather(self, x: Tensor, whole: Tensor) -> Transfer[None]:
        CountingComm.bytes_sent += x.nbytes * (self.size - 1)
        return self._inner.all_gather(x, whole)

    def sum(self, x: Tensor) -> Tensor:
        CountingComm.bytes_sent += 2 * x.nbytes * (self.size - 1) // self.size  # as a ring all-reduce sends
        return self._inner.sum(x)

    def broadcast(self, x: Tensor, source: int = 0) -> Tensor:
        CountingComm.bytes_sent += x.nbytes if self.rank == source else 0
        return self._inner.broadcast(x, source)


class Sharding:
    """How `Mesh.shard` and `Mesh.gather` treat tensors. Here, a shard is an ordinary tensor.

    Code that represents shards in another way assigns a subclass to `mesh.sharding` while it runs.
    """

    def shard(self, mesh: "Mesh", x: Tensor, dim: int) -> Tensor:
        dim = _check_dim(x, dim)
        return shards.shard(x, dim, shards.shard_lengths(x.shape[dim], mesh.size), mesh.groups.sequence)

    def gather(self, mesh: "Mesh", x: Tensor, dim: int, lengths: Sequence[int] | None) -> Tensor:
        if lengths is None:
            exchange = torch.compiler.disable(_exchange_lengths) if torch.compiler.is_compiling() else _exchange_lengths
            lengths = exchange(mesh, x, dim)
        dim = _check_dim(x, dim)
        return shards.gather_for_loss(x, dim, mesh.check_lengths(lengths, x.shape[dim]), mesh.groups.sequence)


PLAIN_SHARDING = Sharding()


class Mesh(KeyedObject):
    """The ranks of a job, arranged as (dp, cfg, ring, ulysses). Create it with `seqpar.init` or
    `Mesh.from_device_mesh`.

    size, rank: the number of ranks that share one sequence (ulysses x ring), and this rank's index among them.
    ulysses, ring, cfg, dp: the degree of each kind of parallelism.
    dp_rank: the replica that this rank belongs to. Give each replica its own data.
    device: the device that this rank computes on.
    """

    def __init__(
        self, ranks: Tensor, rank: int, connect: Callable[[str, list[list[int]]], Comm], overlap: bool = True
    ) -> None:
        """`ranks` holds the world ranks in the shape (dp, cfg, ring, ulysses).

        `connect` is called with a name and a list of groups, and returns the group that this rank belongs to.
        """
        super().__init__()
        self.dp, self.cfg, self.ring, self.ulysses = ranks.shape
        self.dp_rank, half, _, _ = (ranks == rank).nonzero()[0].tolist()
        self.overlap = overlap
        self.sharding = PLAIN_SHARDING
        self.count_bytes_sent: Callable[[], int] = CountingComm.total  # ranks that share a process each have their own
        self.pauses = 0  # how many `Handle.paused` blocks this rank is in. In one, it must not wait for the others
        comms: dict[str, Comm] = {}
        for name, axes in _GROUPS.items():
            dims = [_AXES.index(axis) for axis in axes]
            groups = ranks.movedim(dims, list(range(-len(dims), 0))).reshape(
                -1, math.prod(ranks.shape[d] for d in dims)
            )
            same = name == "replica" and self.cfg == 1
            comms[name] = comms["sequence"] if same else connect(name, groups.sort().values.tolist())
        self.groups = Groups(**comms)
        sequence, block = self.groups.sequence, ranks[self.dp_rank, half]
        self.size, self.rank, self.device = sequence.size, sequence.rank, sequence.device
        self.world_ranks: list[int] = block.flatten().sort().values.tolist()
        # The mesh rank at each [ring position][Ulysses position].
        self.grid = [[self.world_ranks.index(rank) for rank in row] for row in block.tolist()]

    def __repr__(self) -> str:
        return f"Mesh(ulysses={self.ulysses}, ring={self.ring}, cfg={self.cfg}, dp={self.dp}, rank={self.rank})"

    @staticmethod
    def from_device_mesh(
        device_mesh: "DeviceMesh", dims: Mapping[str, str] | None = None, *, overlap: bool | None = None
    ) -> "Mesh":
        """Build a mesh from a `DeviceMesh`. Every rank of that mesh must call this.

        Its dimensions named "ulysses", "ring" and "cfg" have those roles, and any other dimension counts as replicas.
        `dims` maps your own names to those, for example {"cp": "ring", "sp": "ulysses"}.
        """
        names = _renamed(list(getattr(device_mesh, "mesh_dim_names", None) or ()), dims or {})
        if not set(names) & set(_AXES[1:]):
            raise UsageError(
                f"device_mesh needs a dimension named 'ulysses', 'ring' or 'cfg', and has {names}; "
                "say what yours stand for, as dims={'cp': 'ulysses'}"
            )
        if device_mesh.get_coordinate() is None:
            raise UsageError("device_mesh does not include this rank")
        ranks = device_mesh.mesh
        for axis in _AXES[1:]:
            if axis not in names:
                ranks, names = ranks.unsqueeze(-1), [*names, axis]
        ranks = ranks.movedim([names.index(axis) for axis in _AXES[1:]], [-3, -2, -1])
        ranks = ranks.reshape(-1, *ranks.shape[-3:])
        topology.choose_degrees(ranks.numel(), ranks.shape[3], ranks.shape[2], ranks.shape[1], ranks.shape[0])
        if any((ranks.diff(dim=dim) < 0).any() for dim in (1, 2, 3)):
            raise UsageError("device_mesh's ranks must increase along its 'ulysses', 'ring' and 'cfg' dimensions")
        return _connect(ranks, distributed.world("cpu" if device_mesh.device_type == "cpu" else None), None, overlap)

    def shard(self, x: Tensor, dim: int = 1) -> Tensor:
        """Return this rank's shard of `x`: `torch.tensor_split(x, size, dim)[rank]`. Shards may be uneven or empty."""
        return self.sharding.shard(self, x, dim)

    def gather(self, x: Tensor, dim: int = 1, lengths: Sequence[int] | None = None) -> Tensor:
        """Concatenate every rank's `x` along `dim`.

        If `lengths` gives every rank's size along `dim`, the ranks skip the exchange in which they compare their
        shapes.
        """
        return self.sharding.gather(self, x, dim, lengths)

    def broadcast(self, value: Any) -> Any:
        """Return the `value` of this replica's first rank. Every rank of the replica must call this.

        It may hold tensors, NumPy arrays, numbers, strings, bytes and paths, in containers and dataclasses. The other
        ranks may pass anything, such as None. A tensor that is on a GPU arrives on this rank's own, with no history.
        """
        return broadcast_value(self.groups.replica, value)

    def sync_rng(self) -> None:
        """Give every rank of this replica its first rank's state of torch's, Python's and NumPy's global generators."""
        generators.synchronize(self.groups.replica)

    def check_lengths(self, lengths: Sequence[int], own: int) -> list[int]:
        """Validate a caller's list of every rank's token count against this rank's `own`, and return it as a list."""
        found = lengths.tolist() if isinstance(lengths, Tensor) else lengths
        if not (
            isinstance(found, Sequence)
            and len(found) == self.size
            and all(isinstance(n, int | torch.SymInt) and n >= 0 for n in found)
        ):
            raise UsageError(
                f"lengths must be {self.size} token counts, one for each rank, got {describe_value(lengths)}"
            )
        if found[self.rank] != own:
            raise UsageError(f"lengths gives rank {self.rank} {found[self.rank]} tokens, but it holds {own}")
        return list(found)

    def check_device(self, name: str, x: Tensor) -> None:
        if self.size > 1 and self.device.type == "cuda" and x.device != self.device:
            raise UsageError(f"{name} is on device {x.device} but this rank of the mesh is on {self.device}")


def _exchange_lengths(mesh: Mesh, x: Tensor, dim: int) -> list[int]:
    """Return every rank's length along `dim`, after checking that their tensors can be concatenated."""

    def report() -> RankReport:
        axis = _check_dim(x, dim)
        mesh.check_device("x", x)
        rest = tuple("*" if index == axis else n for index, n in enumerate(x.shape))
        return {"dim": axis, "shape": rest, "dtype": x.dtype, "requires_grad": needs_grad(x)}, [x.shape[axis]]

    return [length for (length,) in require_agreement(mesh.groups.sequence, "mesh.gather", report)]


def _renamed(names: list[str], dims: Mapping[str, str]) -> list[str]:
    if not isinstance(dims, Mapping):
        raise UsageError(
            f"dims must map device_mesh's names to ours, as {{'cp': 'ulysses'}}; got {describe_value(dims)}"
        )
    for theirs, ours in dims.items():
        if theirs not in names or ours not in _AXES:
            raise UsageError(f"dims maps {theirs!r} to {ours!r}, but must map one of {names} to one of {list(_AXES)}")
    renamed = [dims.get(name, name) for name in names]
    if twice := [axis for axis in _AXES[1:] if renamed.count(axis) > 1]:
        raise UsageError(f"dims makes two of {names} the {twice[0]!r} dimension")
    return renamed


def _check_dim(x: Tensor, dim: int) -> int:
    if not isinstance(x, Tensor):
        raise UsageError(f"x must be a tensor, got {describe_value(x)}")
    if not isinstance(dim, int) or not -x.ndim <= dim < x.ndim:
        raise UsageError(f"dim must be a dimension of x, which is {describe_value(x)}; got {dim!r}")
    return dim % x.ndim


def check_mesh(mesh: object) -> None:
    if not isinstance(mesh, Mesh):
        raise UsageError(f"mesh must come from seqpar.init or seqpar.Mesh.from_device_mesh, got {describe_value(mesh)}")


def init(
    ulysses: int | None = None,
    ring: int | None = None,
    cfg: int = 1,
    dp: int = 1,
    *,
    timeout: float | timedelta | None = None,
    overlap: bool | None = None,
    device: str | None = None,
    accelerator: Any = None,
) -> Mesh:
    """Create the mesh over all ranks. If torch.distributed has not been started, join torchrun's or srun's ranks.

    The product of the degrees must be the world size. A degree of `None` is chosen for you, with Ulysses within a node
    and the ring across nodes.

    timeout: the seconds after which a stalled transfer ends the job. The default is torch's.
    overlap: pipeline Ulysses over chunks of heads. By default this is on unless its ranks are joined by NVLink.
    device: "cpu" or "cuda". The default is a GPU for each rank, or the CPU on a machine that has no GPU.
    accelerator: an `accelerate.Accelerator`, which from now on treats each replica as one process.
    """
    if accelerator is not None:
        accelerate.check(accelerator)
        device = device or ("cpu" if accelerator.device.type == "cpu" else None)
    if isinstance(timeout, numbers.Real) and 0 < float(timeout) < math.inf:
        timeout = timedelta(seconds=float(timeout))
    limit = timeout if isinstance(timeout, timedelta) else None
    distributed.start(limit, device=device)
    world = distributed.world(device)

    def report() -> RankReport:
        if timeout is not limit:
            raise UsageError(f"timeout must be a positive number of seconds, got {timeout!r}")
        topology.choose_degrees(world.size, ulysses, ring, cfg, dp)
        if accelerator is not None:
            accelerate.check_world(world)
        fields: dict[str, object] = {
            "ulysses": ulysses,
            "ring": ring,
            "cfg": cfg,
            "dp": dp,
            "timeout": limit,
            "overlap": overlap,
        }
        fields["accelerator"] = "absent" if accelerator is None else "given"
        return fields, [topology.ranks_per_node() or environment.slurm_ranks_on_node() or world.size]

    per_node = math.gcd(*(count for (count,) in require_agreement(world, "seqpar.init", report)))
    ulysses, ring = topology.choose_degrees(world.size, ulysses, ring, cfg, dp, per_node)
    with unset_fake_temporarily():
        ranks = torch.arange(world.size, device="cpu").view(dp, cfg, ring, ulysses)
        # within one node, a duplex link only adds cost
        duplex = world.device.type == "cpu" and not _within_nodes(ranks, per_node)
        mesh = _connect(ranks, world, limit, overlap, duplex)
    if accelerator is not None:
        replica = accelerate.Replica(mesh.groups.replica, mesh.dp_rank, mesh.dp, lambda: mesh.pauses > 0)
        accelerate.treat_as_one_process(accelerator, replica)
    return mesh


def of_threads(threads: ThreadRanks, ulysses: int) -> list[Mesh]:
    """Return each rank's mesh, for ranks that are threads. The ring's degree is their number divided by `ulysses`."""
    ranks = torch.arange(len(threads.devices), device="cpu").view(1, 1, -1, ulysses)

    def mesh_of(rank: int) -> Mesh:
        mesh = Mesh(ranks, rank, lambda name, groups: threads.comm(rank, name, next(x for x in groups if rank in x)))
        mesh.count_bytes_sent = lambda: threads.bytes_sent[rank]
        return mesh

    return [mesh_of(rank) for rank in range(len(threads.devices))]


def _within_nodes(ranks: Tensor, per_node: int) -> bool:
    """Whether each Ulysses group lies on one node."""
    nodes = ranks // per_node
    return bool((nodes == nodes[..., :1]).all())


def _connect(ranks: Tensor, world: Comm, timeout: timedelta | None, overlap: bool | None, duplex: bool = False) -> Mesh:
    # Ulysses and the ring get process groups of their own. Each group is one NCCL stream, and their transfers must not
    # queue behind those of the weights.
    def connect(name: str, groups: list[list[int]]) -> Comm:
        comm = CountingComm.around(distributed.split(world, name, groups, timeout, name in ("sequence", "replica")))
        if duplex and name == "ulysses":
            return DuplexComm(comm, CountingComm.around(distributed.split(world, "ulysses, downward", groups, timeout)))
        return comm

    mesh = Mesh(ranks, world.rank, connect, overlap is not False)
    if overlap is None and world.device.type == "cuda" and mesh.ulysses > 1:
        fast = _within_nodes(ranks, topology.ranks_per_node() or torch.cuda.device_count()) and topology.has_nvlink()
        votes = require_agreement(mesh.groups.sequence, "seqpar.init", lambda: ({}, [int(fast)]))
        mesh.overlap = not all(vote for (vote,) in votes)
    return mesh
