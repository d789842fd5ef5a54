"""One call of a model: its settings, and under a plan its token streams, with the cuts and joins on them."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from seqpar_kernels.contract import Pattern
from seqpar_kernels.errors import UsageError

from .. import schedulers, shards
from ..families.wan.sparse import Sparsifier
from ..mesh import Mesh
from .ledger import Ledger
from .plan import Cut, Join, Keys, names
from .running import Scope
from .sdpa_call import SdpaCall


class NeedsWholeTokens(Exception):
    """The plan does not hold for this call. Every rank raises it at one point."""


@dataclass
class Visit:
    """One call of a module whose keys a plan shards."""

    keys: Keys
    reached: bool = False  # it has attended
    projected: bool = False  # it has run a linear layer


@dataclass
class Call:
    mesh: Mesh
    backend: str
    wire: str | None
    sharded: bool  # by a plan
    ledger: Ledger
    has_plan: bool = False  # its class has a built-in one, in use or not
    hooks_differ: bool = False  # between the ranks
    scope: Scope | None = None
    surroundings: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    intercepting: bool = False  # the scope is on torch's stack of modes
    lengths: dict[str, list[int]] = field(default_factory=dict)  # by stream, each rank's tokens
    visit: Visit | None = None
    sparse: Sparsifier | None = None

    def is_sparse(self, sdpa: SdpaCall, queries: int, keys: int) -> bool:
        """Whether this is a self-attention that `sparse` is for. Its shards must then be in the sequence's order."""
        plain = sdpa.mask is None and not sdpa.causal and sdpa.q.ndim == 4 and sdpa.q.shape[:2] == sdpa.k.shape[:2]
        return self.sparse is not None and plain and queries == keys == self.sparse.tokens

    def attend_shards(
        self,
        sdpa: SdpaCall,
        key_mask: Tensor | None,
        lengths: list[int] | None,
        key_lengths: list[int] | None = None,
        pattern: Pattern | None = None,
    ) -> Tensor:
        """Every attention whose keys are sharded reaches the schedulers here. `sdpa` holds this rank's parts."""
        qkv = [x.transpose(1, 2) for x in (sdpa.q, sdpa.k, sdpa.v)]
        if self.sparse and lengths and not pattern and self.is_sparse(sdpa, sum(lengths), sum(key_lengths or lengths)):
            return self.sparse.attend(qkv, sdpa.scale, self.backend, self.wire, lengths).transpose(1, 2)
        out = schedulers.attention(
            *qkv,
            mesh=self.mesh,
            scale=sdpa.scale,
            causal=sdpa.causal,
            key_mask=key_mask,
            backend=self.backend,
            lengths=lengths,
            wire=self.wire,
            key_lengths=key_lengths,
            pattern=pattern,
        )
        return out.transpose(1, 2)

    def record_gather(self, operation: str, whole: Tensor) -> None:
        if not torch.compiler.is_compiling() and self.mesh.size > 1:
            self.ledger.gathered(operation, whole.nbytes)

    def is_shard(self, rows: Sequence[int]) -> bool:
        """Whether a tensor with these leading dimensions holds this rank's part of a stream, or of all together."""
        own = [lengths[self.mesh.rank] for lengths in self.lengths.values()]
        found = (*rows[1:], math.prod(rows[1:])) if len(rows) > 1 else rows
        return self.mesh.size == 1 or self.visit is not None or any(n in found for n in (*own, sum(own)))

    def lengths_of(self, streams: tuple[str, ...], where: str) -> list[int]:
        for stream in streams:
            if stream not in self.lengths:
                raise UsageError(f"plan: {where} needs the stream {stream!r}, which has not been cut in this call")
        return [sum([self.lengths[stream][rank] for stream in streams]) for rank in range(self.mesh.size)]

    def cut(self, value: Any, rule: Cut) -> Any:
        if rule.item is None:
            return self._cut_all(value, rule)
        return _like(value, [self._cut_all(x, rule) if index == rule.item else x for index, x in enumerate(value)])

    def _cut_all(self, value: Any, rule: Cut) -> Any:
        if isinstance(value, tuple | list):
            return _like(value, [self._cut_all(x, rule) for x in value])
        if isinstance(value, dict):
            return {key: self._cut_all(x, rule) for key, x in value.items()}
        if isinstance(value, Tensor):
            return self._cut_tensor(value, rule) if rule.ndim in (None, value.ndim) else value
        if rule.prefix and value is not None:
            return self._own_prefix(value, rule)[1]
        return value

    def _cut_tensor(self, x: Tensor, rule: Cut) -> Tensor:
        dims, streams = (rule.dim,) if isinstance(rule.dim, int) else rule.dim, names(rule.stream)
        dim = dims[0] % x.ndim
        x = x.flatten(dim, dims[-1])
        total = x.shape[dim]
        if rule.prefix:
            x = x.narrow(dim, *self._own_prefix(total, rule))
        elif not (rule.broadcast and total == 1):
            if len(streams) == 1 and streams[0] not in self.lengths:
                if total < self.mesh.size:  # many models cannot reshape an empty shard
                    raise NeedsWholeTokens(f"its {streams[0]!r} stream has fewer tokens than the mesh has ranks")
                self.lengths[streams[0]] = shards.shard_lengths(total, self.mesh.size)
            expected = sum(self.lengths_of(streams, rule.module))
            if total != expected:
                raise UsageError(
                    f"{rule} found {total} tokens in shape {tuple(x.shape)}, where {expected} were expected"
                )
            segments = x.split([sum(self.lengths[stream]) for stream in streams], dim)
            # A copy even of one segment: a view would keep the whole tensor alive.
            x = torch.cat(
                [shards.own_slice(s, dim, self.lengths[n], self.mesh.rank) for s, n in zip(segments, streams)], dim
            )
        return x.reshape(*x.shape[: dim + 1], *[1] * (len(dims) - 1), *x.shape[dim + 1 :])

    def _own_prefix(self, count: int, rule: Cut) -> tuple[int, int]:
        """The start and length of this rank's part of the stream's first `count` tokens."""
        lengths = self.lengths_of(names(rule.stream), rule.module)
        start = min(sum(lengths[: self.mesh.rank]), count)
        return start, min(lengths[self.mesh.rank], count - start)

    def join(self, value: Any, rule: Join) -> Any:
        if isinstance(value, tuple | list):
            return _like(value, [self.join(x, rule) for x in value])
        if not isinstance(value, Tensor):
            raise UsageError(f"{rule} needs a tensor, or a tuple of them, and the module gave a {type(value).__name__}")
        lengths, dim = self.lengths_of((rule.stream,), rule.module), rule.dim % value.ndim
        if value.shape[dim] != lengths[self.mesh.rank]:
            raise UsageError(f"{rule} found {value.shape[dim]} tokens, where this rank's are {lengths[self.mesh.rank]}")
        # Each rank's gradients then hold `size` times its share, and their mean over the ranks is the whole.
        whole = shards.gather(value, dim, lengths, self.mesh.groups.sequence, grad_scale=self.mesh.size)
        self.record_gather(f"the join after {rule.module or 'it'}", whole)
        return whole


def _like(original: Any, items: list[Any]) -> Any:
    return type(original)(*items) if hasattr(original, "_fields") else type(original)(items)
