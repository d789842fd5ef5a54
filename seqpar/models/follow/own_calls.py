"""`mesh.shard`, `mesh.gather` and `seqpar.attention`, called inside a followed model or its hooks.

Such code was written for shards. Its tensors now show their whole shape, so the mesh answers as a mesh of one would.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ... import schedulers
from ...comm.agreement import share
from ...torch_private import eager
from .. import fingerprint, ledger
from . import edges, transfers
from .layout import Split, even
from .tensor import Sharded, split_of

if TYPE_CHECKING:
    from .follower import Follower


class StandIn:
    def __init__(self, follower: "Follower") -> None:
        self._follower, self._mesh = follower, follower.call.mesh

    def shard(self, x: Tensor, dim: int) -> Tensor:
        return x

    def gather(self, x: Tensor, dim: int, lengths: Sequence[int] | None) -> Tensor:
        if torch.compiler.is_compiling() or self._is_whole(x):
            return self._follower.whole(x, "mesh.gather")
        with self._follower.aside():
            return self._mesh.gather(x, dim, lengths)

    @eager
    def attention(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        paused = self._follower.paused
        whole = all(isinstance(x, Tensor) and x.ndim == 4 for x in (q, k, v)) and self._is_whole(q, k, v)
        with self._follower.aside():
            if not whole:
                return schedulers.attention(q, k, v, mesh=self._mesh, **options)
            results = self._attend(q, k, v, options)
        results = [edges.whole(x, "seqpar.attention") for x in results] if paused else results
        return tuple(results) if options.get("return_lse") else results[0]

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> list[Tensor]:
        comm, why = self._mesh.groups.sequence, "seqpar.attention"
        by_position = options.get("causal") or options.get("pattern") is not None

        def split(x: Tensor) -> Split:
            own = split_of(x)
            if own is not None and (own.start, own.stop) == (1, 2) and (own.in_rank_order() or not by_position):
                return own
            return Split(comm.key, 1, 2, even(x.shape[1], comm.size))

        rows, keys = split(q), split(k)
        own: dict[str, Any] = {"lengths": rows.lengths(), "key_lengths": keys.lengths()}
        if isinstance(options.get("key_mask"), Tensor):
            own["key_mask"] = edges.part(options["key_mask"], keys, why)
        if isinstance(options.get("sinks"), Tensor):
            own["sinks"] = edges.whole(options["sinks"], why)
        parts = edges.part(q, rows, why), edges.part(k, keys, why), edges.part(v, keys, why)
        transfers.in_step(comm, transfers.note(why, rows.runs, keys.runs))
        found = schedulers.attention(*parts, mesh=self._mesh, **options | own)
        self._follower.call.ledger.count(ledger.ATTENTION, ledger.attention_work(q.shape, k.shape[1]), spread=True)
        out, *lse = found if options.get("return_lse") else [found]
        results = [edges.of_parts(out, (*q.shape[:3], v.shape[3]), rows)]
        return results + [edges.of_parts(x, (len(q), q.shape[2], q.shape[1]), rows.at(2)) for x in lse]

    @eager
    def _is_whole(self, *tensors: Tensor) -> bool:
        """False for what the caller has cut by hand, or made differently on each rank."""
        if any(isinstance(x, Sharded) for x in tensors):
            return True
        with self._follower.aside():
            transfers.in_step(self._mesh.groups.sequence, "a call of the mesh")
            found = share(self._mesh.groups.sequence, fingerprint.of_inputs(tensors, {}))
        return all(isinstance(x, Tensor) for x in tensors) and all(other == found[0] for other in found)
