"""Assign heads to the Ulysses ranks, and split them into rounds so that one is sent while another is computed."""

import functools
import itertools
from typing import NamedTuple

from ..shards import shard_lengths

MAX_ROUNDS = 8
# The least work in a round on a CPU, about 2 ms on one core. A smaller call would not hide its transfer's latency.
CPU_FLOPS = 2**27
# Without Ulysses, rounds hide no transfer, so they pay off only in calls that are this many times larger.
RING_FACTOR = 16
# The least work in a round on a GPU, in tiles of 128 queries. It is about four waves on an H100.
GPU_TILES = 512


class HeadRanges(NamedTuple):
    """One rank's heads in one round. Every kv head has the same number of q heads, as kernels require."""

    q: range
    kv: range


Round = tuple[HeadRanges, ...]


@functools.lru_cache(maxsize=256)
def assign_heads(heads: int, kv_heads: int, ranks: int, chunks: int) -> tuple[Round, ...]:
    """Return each round's heads for every rank, aiming for `chunks` rounds.

    The ranks' numbers of q heads differ by at most one, and no kv head is sent to a rank twice.
    """
    group = heads // kv_heads
    ends = list(itertools.accumulate(shard_lengths(heads, ranks), initial=0))
    assigned = []
    for start, stop in itertools.pairwise(ends):
        # Whole GQA groups can share a chunk. A partial group, at either end of the range, is a chunk of its own.
        first = min(start + -start % group, stop)
        whole = (stop - first) // group
        sizes = [first - start, *(n * group for n in shard_lengths(whole, chunks)[::-1]), (stop - first) % group]
        cuts = itertools.pairwise(itertools.accumulate(filter(None, sizes), initial=start))
        assigned.append([HeadRanges(range(a, b), range(a // group, -(-b // group))) for a, b in cuts])
    return tuple(itertools.zip_longest(*assigned, fillvalue=HeadRanges(range(0), range(0))))


def chunk_count(device: str, ulysses: int, batch: int, heads: int, queries: int, keys: int, dims: int) -> int:
    """Return how many kernel calls a rank's `heads` can be split into while each still fills the device.

    The result is 0 if even a single call does not fill it. A ring without Ulysses already hides its transfers, so on a
    GPU rounds would only lower occupancy. On a CPU they keep the buffers in the cache.
    """
    if device == "cuda":
        chunks = batch * heads * -(-queries // 128) // GPU_TILES if ulysses > 1 else 0
    else:
        chunks = 2 * batch * heads * queries * keys * dims // (CPU_FLOPS * (1 if ulysses > 1 else RING_FACTOR))
    return min(chunks, MAX_ROUNDS)
