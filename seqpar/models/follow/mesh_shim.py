"""`mesh.shard`, `mesh.gather` and `seqpar.attention`, when they are called inside a followed model or its hooks.

Such code was written for local shards, but under following its tensors report their full shape. So these functions
behave as they would on a mesh of one rank, while attention is still spread. They do so in a paused model too.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import schedulers
from ...comm.agreement import all_gather_json
from ...comm.base import SingleRankComm
from ...mesh import Mesh, Sharding
from ...torch_private import eager
from .. import fingerprint, stats
from ..sdpa_call import SdpaCall
from ..sharded import collectives, differentiable
from ..sharded.spec import TokenSplit, even_runs
from ..sharded.tensor import ShardedTensor, split_of
from .follower import FollowScope


class _OnFullTensors(Sharding):
    """Takes the place of `mesh.sharding` while a model runs on tensors that have their full shape."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        outer, self._mesh.sharding = self._mesh.sharding, self
        try:
            yield
        finally:
            self._mesh.sharding = outer

    def shard(self, mesh: Mesh, x: Tensor, dim: int) -> Tensor:
        return x


class Alone(_OnFullTensors):
    """For a call that this rank makes by itself."""

    def gather(self, mesh: Mesh, x: Tensor, dim: int, lengths: Sequence[int] | None) -> Tensor:
        return x

    @eager
    def attention(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        options.update(lengths=None, key_lengths=None)  # they count the tokens of every rank of the real mesh
        return schedulers.attention(q, k, v, mesh=_mesh_of_one(self._mesh.device), **options)


@functools.cache
def _mesh_of_one(device: torch.device) -> Mesh:
    return Mesh(torch.zeros(1, 1, 1, 1, dtype=torch.int64, device="cpu"), 0, lambda *_: SingleRankComm(device))


class MeshShim(_OnFullTensors):
    """For a followed call."""

    def __init__(self, follower: FollowScope) -> None:
        super().__init__(follower.call.mesh)
        self._follower = follower

    def gather(self, mesh: Mesh, x: Tensor, dim: int, lengths: Sequence[int] | None) -> Tensor:
        if torch.compiler.is_compiling() or self._is_whole(x):
            return self._follower.gather_all(x, "mesh.gather")
        with self._follower.working_on_shards():
            return mesh.gather(x, dim, lengths)

    @eager
    def attention(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        paused = self._follower.paused
        whole = all(isinstance(x, Tensor) and x.ndim == 4 for x in (q, k, v)) and self._is_whole(q, k, v)
        with self._follower.working_on_shards():
            if not whole:
                return schedulers.attention(q, k, v, mesh=self._mesh, **options)
            results = self._attend(q, k, v, options)
        results = [differentiable.full_tensor(x, "seqpar.attention") for x in results] if paused else results
        return tuple(results) if options.get("return_lse") else results[0]

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> list[Tensor]:
        comm, reason = self._mesh.groups.sequence, "seqpar.attention"
        by_position = options.get("causal") or options.get("pattern") is not None

        def split(x: Tensor) -> TokenSplit:
            own = split_of(x)
            if own is not None and (own.start, own.stop) == (1, 2) and (own.in_rank_order() or not by_position):
                return own
            return TokenSplit(comm.key, 1, 2, even_runs(x.shape[1], comm.size))

        rows, keys = split(q), split(k)
        own: dict[str, Any] = {"lengths": rows.lengths(), "key_lengths": keys.lengths()}
        if isinstance(options.get("key_mask"), Tensor):
            own["key_mask"] = differentiable.to_local(options["key_mask"], keys, reason)
        if isinstance(options.get("sinks"), Tensor):
            own["sinks"] = differentiable.full_tensor(options["sinks"], reason)
        parts = (
            differentiable.to_local(q, rows, reason),
            differentiable.to_local(k, keys, reason),
            differentiable.to_local(v, keys, reason),
        )
        collectives.check_same_collective(comm, collectives.make_label(reason, rows.runs, keys.runs))
        found = schedulers.attention(*parts, mesh=self._mesh, **options | own)
        self._follower.call.stats.count(stats.ATTENTION, stats.attention_work(q.shape, k.shape[1]), spread=True)
        self._follower.call.record_ulysses(
            SdpaCall(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), None, False, None)
        )
        out, *lse = found if options.get("return_lse") else [found]
        results = [differentiable.from_local(out, (*q.shape[:3], v.shape[3]), rows)]
        return results + [
            differentiable.from_local(x, (len(q), q.shape[2], q.shape[1]), rows.with_start_dim(2)) for x in lse
        ]

    @eager
    def _is_whole(self, *tensors: Tensor) -> bool:
        """Return False for tensors that the caller has sharded by hand, or that otherwise differ between the ranks."""
        if any(isinstance(x, ShardedTensor) for x in tensors):
            return True
        with self._follower.working_on_shards():
            collectives.check_same_collective(self._mesh.groups.sequence, "a call of the mesh")
            found = all_gather_json(self._mesh.groups.sequence, fingerprint.describe_inputs(tensors, {}))
        return all(isinstance(x, Tensor) for x in tensors) and all(other == found[0] for other in found)


@functools.wraps(schedulers.attention, assigned=("__doc__", "__annotations__"))
def attention(q: Tensor, k: Tensor, v: Tensor, *, mesh: Mesh, **options: Any) -> Any:
    # This is `seqpar.attention`. Outside a followed or paused call it is exactly the schedulers' function.
    if isinstance(mesh, Mesh) and isinstance(mesh.sharding, (MeshShim, Alone)):
        return mesh.sharding.attention(q, k, v, **options)
    return schedulers.attention(q, k, v, mesh=mesh, **options)
