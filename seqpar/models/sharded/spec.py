"""Describe which rank holds each token of a tensor. This is arithmetic on shapes, and never touches a tensor's data."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ...comm import Comm
from ...shards import shard_lengths

Runs = tuple[tuple[int, int], ...]
"""The sequence as runs of consecutive tokens, each (rank, count). No run is empty, and neighbours differ in rank."""

_MAX_RUNS = 4096  # with more runs than this, gathering is cheaper than keeping track of them


class TokenSplit(NamedTuple):
    """How a tensor's tokens are divided among the ranks, like a DTensor placement that may be uneven or interleaved.

    Flattening the dimensions from `start` up to `stop` gives the axis of tokens. The local tensor holds this rank's
    tokens in sequence order, all in the first of those dimensions; the others have size 1.
    """

    comm: int  # the `key` of the process group's `Comm`
    start: int  # the first dimension of the tokens
    stop: int  # the dimension after their last
    runs: Runs
    by_heads: bool = False  # whether attention's heads take the place of the tokens, as in a split KV cache

    def with_start_dim(self, start: int) -> "TokenSplit":
        """Return the same split for a tensor whose token dimensions begin at `start`."""
        return TokenSplit(self.comm, start, start + self.stop - self.start, self.runs, self.by_heads)

    def lengths(self) -> list[int]:
        """Return the number of tokens on each rank."""
        lengths = [0] * Comm.find(self.comm).size
        for rank, count in self.runs:
            lengths[rank] += count
        return lengths

    def in_rank_order(self) -> bool:
        """Return whether concatenating the shards by rank gives the sequence."""
        return all(a[0] < b[0] for a, b in itertools.pairwise(self.runs))

    def local_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        own = self.lengths()[Comm.find(self.comm).rank]
        return (*shape[: self.start], own, *[1] * (self.stop - self.start - 1), *shape[self.stop :])


def merge_runs(runs: Iterable[tuple[int, int]]) -> Runs:
    """Drop empty runs, and merge neighbouring runs of the same rank."""
    groups = itertools.groupby((run for run in runs if run[1]), key=lambda run: run[0])
    return tuple((rank, sum(count for _, count in group)) for rank, group in groups)


def even_runs(total: int, ranks: int) -> Runs:
    return merge_runs(enumerate(shard_lengths(total, ranks)))


def slice_runs(runs: Runs, first: int, end: int) -> Runs:
    """Return the runs of the tokens from `first` up to `end`."""
    starts = itertools.accumulate((count for _, count in runs), initial=0)
    return merge_runs((rank, max(0, min(at + count, end) - max(at, first))) for (rank, count), at in zip(runs, starts))


def overlay_runs(old: Runs, new: Runs) -> list[tuple[int, int, int]]:
    """Describe the same tokens under two splits at once, as runs of (rank in `old`, rank in `new`, count)."""
    ends = [list(itertools.accumulate(count for _, count in runs)) for runs in (old, new)]
    cuts = itertools.pairwise(sorted({0, *ends[0], *ends[1]}))
    return [(old[bisect.bisect(ends[0], a)][0], new[bisect.bisect(ends[1], a)][0], b - a) for a, b in cuts]


def tokens_on_rank(runs: Runs, rank: int) -> int:
    return sum(count for owner, count in runs if owner == rank)


def reshape_split(split: TokenSplit, old: Sequence[int], new: Sequence[int]) -> TokenSplit | None:
    """Return the split after a reshape from `old` to `new`, or None if none fits. It spans as few dims as it can."""
    before, after = math.prod(old[: split.start]), math.prod(old[split.stop :])
    if math.prod(old[split.start : split.stop]) < 2 or not before * after:
        return None
    start = max(dim for dim in range(len(new) + 1) if before % math.prod(new[:dim]) == 0)
    stop = min(dim for dim in range(len(new) + 1) if after % math.prod(new[dim:]) == 0)
    # Dimensions merged in from before the tokens repeat the runs, and those from after the tokens lengthen them.
    repeats, run_multiplier = before // math.prod(new[:start]), after // math.prod(new[stop:])
    if repeats * len(split.runs) > _MAX_RUNS:
        return None
    runs = merge_runs([(rank, count * run_multiplier) for rank, count in split.runs] * repeats)
    while stop - start > 1:
        # Drop the first dimension if each of its rows has the same runs, or the last if no run ends inside a row.
        first_row_runs = slice_runs(runs, 0, math.prod(new[start + 1 : stop]))
        if len(first_row_runs) * new[start] <= 2 * len(runs) and merge_runs(first_row_runs * new[start]) == runs:
            start, runs = start + 1, first_row_runs
        elif all(count % new[stop - 1] == 0 for _, count in runs):
            stop, runs = stop - 1, tuple((rank, count // new[stop - 1]) for rank, count in runs)
        else:
            break
    return TokenSplit(split.comm, start, stop, runs, split.by_heads)


def over_same_dims(a: TokenSplit, b: TokenSplit, shape: Sequence[int]) -> tuple[TokenSplit, TokenSplit] | None:
    """If one split's tokens also span earlier dimensions, such as the batch, return both splits over all of them."""
    start = min(a.start, b.start)
    repeats = [math.prod(shape[start : x.start]) for x in (a, b)]
    if (a.comm, a.stop) != (b.comm, b.stop) or max(repeats) * max(len(a.runs), len(b.runs)) > _MAX_RUNS:
        return None
    first, second = (x._replace(start=start, runs=merge_runs(x.runs * n)) for x, n in zip((a, b), repeats))
    return first, second


def dense_strides(shape: Sequence[int], like: Sequence[int]) -> tuple[int, ...]:
    """Return strides without gaps that order the dimensions in memory as the strides `like` do."""
    strides, step = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (like[dim], -dim)):
        strides[dim], step = step, step * max(shape[dim], 1)
    return tuple(strides)


def tokens_are_flattenable(shape: Sequence[int], stride: Sequence[int], split: TokenSplit) -> bool:
    """Return whether the token dimensions can be flattened into one without a copy."""
    dims = [dim for dim in range(split.start, split.stop) if shape[dim] > 1]
    return all(stride[a] == stride[b] * shape[b] for a, b in itertools.pairwise(dims))


class ViewOp(NamedTuple):
    """A call of an aten view operator that can be replayed on any tensor. `item` picks one of several results."""

    name: str
    overload: str
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    item: int | None

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        result = getattr(getattr(torch.ops.aten, self.name), self.overload)(x, *self.args, **dict(self.kwargs))
        return result if self.item is None else result[self.item]


class TensorMeta(NamedTuple):
    """The shape, strides, storage offset and dtype that the tensor would have if it were not sharded."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(x: torch.Tensor) -> "TensorMeta":
        return TensorMeta(tuple(map(int, x.shape)), tuple(map(int, x.stride())), int(x.storage_offset()), x.dtype)

    def extent(self) -> int:
        """Return how many elements its storage needs."""
        return self.offset + 1 + sum(max(n - 1, 0) * step for n, step in zip(self.shape, self.stride))

    def to_meta_tensor(self) -> torch.Tensor:
        storage = torch.empty(self.extent(), dtype=self.dtype, device="meta")
        return storage.as_strided(self.shape, self.stride, self.offset)


class DeferredView(NamedTuple):
    """A view that no `TokenSplit` can describe.

    The tensor stores its shard of `base`, and `steps` are replayed on the full tensor after a gather.
    """

    base: TensorMeta
    steps: tuple[ViewOp, ...]


@dataclass(frozen=True, eq=False)
class ShardSpec:
    """Everything that decides how an operator runs on a sharded tensor, like DTensor's spec.

    Create one with `make_spec`, which returns the same object for equal specs, so that they hash by identity.
    """

    tensor_meta: TensorMeta
    split: TokenSplit  # for a deferred view, this is the split of `deferred.base`
    deferred: DeferredView | None
    local_shape: tuple[int, ...]
    local_stride: tuple[int, ...]


@functools.lru_cache(maxsize=2**14)
def make_spec(tensor_meta: TensorMeta, split: TokenSplit, deferred: DeferredView | None = None) -> ShardSpec:
    shape, stride, _, _ = deferred.base if deferred else tensor_meta
    local_shape = split.local_shape(shape)
    token_stride = min([stride[d] for d in range(split.start, split.stop) if shape[d] > 1] or [stride[split.start]])
    like = [token_stride if split.start <= dim < split.stop else step for dim, step in enumerate(stride)]
    return ShardSpec(tensor_meta, split, deferred, local_shape, dense_strides(local_shape, like))


@functools.lru_cache(maxsize=2**12)
def dense_spec(
    shape: tuple[int, ...], like_strides: tuple[int, ...] | None, dtype: torch.dtype, split: TokenSplit
) -> ShardSpec:
    """Return the spec of a tensor without gaps. It is contiguous unless `like_strides` give another layout."""
    return make_spec(TensorMeta(shape, dense_strides(shape, like_strides or range(len(shape), 0, -1)), 0, dtype), split)
