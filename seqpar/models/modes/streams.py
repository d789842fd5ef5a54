"""The token streams of a call that runs by a plan, and the cuts and joins that the plan makes on them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from seqpar_kernels.errors import UsageError

from ... import shards
from ..call import ModelCall
from ..plan import Cut, Join, Keys, stream_names


class PlanDoesNotApply(Exception):
    """The plan turned out not to describe this call. Every rank raises this at the same point."""


@dataclass
class AttentionVisit:
    """What has happened so far in one call of a module that the plan lists under `keys`."""

    keys: Keys
    attended: bool = False
    projected: bool = False  # whether it has run a linear layer


@dataclass
class PlannedCall(ModelCall):
    """A call in which the plan's cuts have made the model's tensors hold only this rank's tokens."""

    lengths: dict[str, list[int]] = field(default_factory=dict)  # for each stream, every rank's token count
    visit: AttentionVisit | None = None  # set while a module that the plan lists under `keys` runs

    def is_shard(self, rows: Sequence[int]) -> bool:
        """Return whether a tensor with these leading dimensions holds this rank's shard of one stream, or of all
        streams.
        """
        own = [lengths[self.mesh.rank] for lengths in self.lengths.values()]
        found = (*rows[1:], math.prod(rows[1:])) if len(rows) > 1 else rows
        return self.mesh.size == 1 or self.visit is not None or any(n in found for n in (*own, sum(own)))

    def lengths_of(self, streams: tuple[str, ...], where: str) -> list[int]:
        """Return every rank's token count over these streams together. `where` names the module for an error."""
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
        dims, streams = (rule.dim,) if isinstance(rule.dim, int) else rule.dim, stream_names(rule.stream)
        dim = dims[0] % x.ndim
        x = x.flatten(dim, dims[-1])
        total = x.shape[dim]
        if rule.prefix:
            x = x.narrow(dim, *self._own_prefix(total, rule))
        elif not (rule.broadcast and total == 1):
            if len(streams) == 1 and streams[0] not in self.lengths:
                if total < self.mesh.size:  # many models cannot reshape an empty shard
                    raise PlanDoesNotApply(f"its {streams[0]!r} stream has fewer tokens than the mesh has ranks")
                self.lengths[streams[0]] = shards.shard_lengths(total, self.mesh.size)
            expected = sum(self.lengths_of(streams, rule.module))
            if total != expected:
                raise UsageError(
                    f"{rule} found {total} tokens in shape {tuple(x.shape)}, where {expected} were expected"
                )
            segments = x.split([sum(self.lengths[stream]) for stream in streams], dim)
            # This copies even a single segment, because a view would keep the full tensor alive.
            x = torch.cat(
                [shards.own_slice(s, dim, self.lengths[n], self.mesh.rank) for s, n in zip(segments, streams)], dim
            )
        return x.reshape(*x.shape[: dim + 1], *[1] * (len(dims) - 1), *x.shape[dim + 1 :])

    def _own_prefix(self, count: int, rule: Cut) -> tuple[int, int]:
        """Return the start and length of this rank's share of the stream's first `count` tokens."""
        lengths = self.lengths_of(stream_names(rule.stream), rule.module)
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
        # With this scale, each rank's gradients are `size` times its share, so their mean over the ranks is the full
        # gradient.
        whole = shards.gather_for_loss(value, dim, lengths, self.mesh.groups.sequence, grad_scale=self.mesh.size)
        self.record_gather(f"the join after {rule.module or 'it'}", whole)
        return whole


def _like(original: Any, items: list[Any]) -> Any:
    """Return `items` in a list, tuple or named tuple of the same type as `original`."""
    return type(original)(*items) if hasattr(original, "_fields") else type(original)(items)
