"""How the heads are dealt to the Ulysses ranks, and cut into rounds so that one travels while another is computed."""

import functools
import itertools
from typing import NamedTuple

from ..shards import shard_lengths

MAX_ROUNDS = 8
CPU_FLOPS = 2**27  # about 2 ms on a core: a smaller kernel call would not pay for its transfer's latency
RING_FACTOR = 16  # a ring's rounds hide no transfer, and are worth their cost only in calls this much larger
GPU_TILES = 512  # of 128 rows: about four waves of an H100


class Heads(NamedTuple):
    """One rank's heads in one round. Each kv head serves equally many of the q heads, as kernels require."""

    q: range
    kv: range


Round = tuple[Heads, ...]


@functools.lru_cache(maxsize=256)
def deal(heads: int, kv_heads: int, ranks: int, chunks: int) -> tuple[Round, ...]:
    """No rank gets two q heads more than another, and no kv head is sent to a rank twice."""
    group = heads // kv_heads
    ends = list(itertools.accumulate(shard_lengths(heads, ranks), initial=0))
    hands = []
    for start, stop in itertools.pairwise(ends):
        # Whole groups of q heads can share a chunk; a part of a group, at either end, is a chunk of its own.
        first = min(start + -start % group, stop)
        whole = (stop - first) // group
        sizes = [first - start, *(n * group for n in shard_lengths(whole, chunks)[::-1]), (stop - first) % group]
        cuts = itertools.pairwise(itertools.accumulate(filter(None, sizes), initial=start))
        hands.append([Heads(range(a, b), range(a // group, -(-b // group))) for a, b in cuts])
    return tuple(itertools.zip_longest(*hands, fillvalue=Heads(range(0), range(0))))


def chunk_count(device: str, ulysses: int, batch: int, heads: int, queries: int, keys: int, dims: int) -> int:
    """Into how many kernel calls a rank's `heads` can go while each still fills the device; 0 if not even one does.

    A ring alone hides its own transfers. Rounds would leave a GPU emptier, but keep a CPU's buffers in its cache.
    """
    if device == "cuda":
        chunks = batch * heads * -(-queries // 128) // GPU_TILES if ulysses > 1 else 0
    else:
        chunks = 2 * batch * heads * queries * keys * dims // (CPU_FLOPS * (1 if ulysses > 1 else RING_FACTOR))
    return min(chunks, MAX_ROUNDS)
