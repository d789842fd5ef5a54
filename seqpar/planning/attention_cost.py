"""The bytes and seconds of one attention call, for rank 0, which has the most tokens and heads."""

import functools
from dataclasses import dataclass

from seqpar_kernels.contract import NATIVE_TILE
from seqpar_kernels.fused import int8
from seqpar_kernels.merging import Merger
from seqpar_kernels.regions import MaskRule

from ..schedulers.schedule import Schedule, ScheduleSpec, make_schedule
from ..schedulers.steps import Attend, Post, Return, TokenSubset, Wait
from ..shards import shard_lengths


@dataclass(frozen=True)
class AttentionCost:
    ulysses: int
    ring: int
    tokens: int
    heads: int
    head_dim: int
    overlap: bool = True
    itemsize: int = 2
    device: str = "cuda"
    backend: str = "auto"
    wire: str | None = None
    keep: float | None = None  # the share of the tiles that sparse attention keeps

    @property
    def _rounds_inputs(self) -> bool:
        """Whether each rank rounds its q, k and v to int8 before it sends them."""
        return self.backend == "triton_int8" or (self.wire == "int8" and self.ulysses * self.ring > 1)

    def _head_bytes(self, kind: str) -> float:
        """The bytes of one token's head in this kind of transfer."""
        if self.wire == "int8" or (self._rounds_inputs and kind != "outputs"):
            return self.head_dim + int8.SCALE_DTYPE.itemsize
        return self.head_dim * self.itemsize

    @functools.cached_property
    def lengths(self) -> list[int]:
        return shard_lengths(self.tokens, self.ulysses * self.ring)

    @functools.cached_property
    def schedule(self) -> Schedule:
        grid = tuple(tuple(range(at * self.ulysses, (at + 1) * self.ulysses)) for at in range(self.ring))
        lengths = tuple(self.lengths)
        sizes = (1, self.heads, self.heads, 2 * self.head_dim)
        spec = ScheduleSpec(grid, lengths, lengths, *sizes, self.device, self.overlap)
        if self.keep is not None:
            spec = spec._replace(rule=MaskRule(kind="tiles", numbers=(NATIVE_TILE,)), chooses_tiles=True)
        return make_schedule(spec)

    @property
    def _reordered_bytes(self) -> int:
        """What sparse attention on a ring sends to put q, k and v in cube order, and the output back."""
        if self.keep is None or self.ring == 1:
            return 0
        ranks = self.ulysses * self.ring
        return 4 * self._shard_bytes * (ranks - 1) // ranks

    def _tokens(self, which: TokenSubset, hop: int = 0) -> int:
        block = sum(self.schedule.keys.lengths(-hop % self.ring))
        own = self.lengths[0]
        return {"all": block, "own": own, "others": block - own}[which]

    def _bytes(self, post: Post) -> int:
        mine, *others = (len(heads.q) for heads in self.schedule.rounds[post.round])
        rows = {
            "inputs": 3 * self._tokens("own") * sum(others),
            "keys": 2 * self._tokens("all", post.hop - 1) * mine,
            "outputs": self._tokens("others") * mine,
        }
        return round(rows[post.kind] * self._head_bytes(post.kind))

    def sent_bytes(self) -> tuple[int, int]:
        """The bytes that Ulysses sends, and those that the ring sends."""
        posts = [step.posted for step in self.schedule.forward if isinstance(step, Wait)]
        ring = sum(self._bytes(post) for post in posts if post.kind == "keys")
        return sum(map(self._bytes, posts)) - ring + self._reordered_bytes, ring

    def copied_bytes(self) -> int:
        """The bytes that packing, unpacking and the ring's merge read and write. No transfer overlaps these."""
        ring_packing, merging = (4, self.ring + 1) if self.ring > 1 else (0, 0)
        packing = 8 if self.ulysses > 1 else ring_packing
        passes: float = packing + merging
        if self._rounds_inputs:  # the keys' mean, rounding three tensors, packing half the bytes, and widening
            widened = self.ring if self.backend == "triton_int8" else 1 + 2 * self.ring
            passes += 1 + 1.5 * 3 - packing / 2 + 1.5 * widened
        if self.keep is not None:  # ordering and averaging q, k and v, and then attending to the means
            passes += (6.5 if self.backend == "triton_int8" else 9) + 13 * (self.ring > 1)
        return int(self._shard_bytes * passes)

    @property
    def _shard_bytes(self) -> int:
        return self.lengths[0] * self.heads * self.head_dim * self.itemsize

    def buffer_bytes(self) -> int:
        """The most memory that the scheduler holds beside its inputs and its output."""
        rounds, ulysses = self.schedule.rounds, self.ulysses
        chunk = sum(self.lengths[:ulysses]) * len(rounds[0][0].q) * self.head_dim * self.itemsize
        gathered = 2 * (self.ring > 1) if ulysses == 1 else 3 if len(rounds) == 1 else 9
        sending = 3 * (ulysses - 1) / ulysses
        chunks = gathered + max(sending, min(self.ring, Merger.HELD) + 2 * (self.ring > 1))
        codes = 0.0
        if self._rounds_inputs:  # the gathered tensors are half the size, and the kernel gets v or all three widened
            chunks += (1 if self.backend == "triton_int8" else 3) - gathered / 2
            codes = 3 * self.lengths[0] * self.heads * self._head_bytes("inputs")
        if self.backend == "sage":  # our centred keys, and its own 8-bit copies and transposed v
            chunks += 3.5
        if self.keep is not None:  # q, k, v and the output in cube order: a round's, or on a ring the whole shard's
            return int(chunk * chunks + codes + (4 * chunk if self.ring == 1 else chunk + 2 * self._shard_bytes))
        return int(chunk * chunks + codes)

    def seconds(self, flops: float, ulysses_link: float, ring_link: float, one_link: bool) -> float:
        """Simulate the schedule, given FLOP/s and each link's bytes/s. With `one_link`, the transfers share a link."""
        now, free = self._reordered_bytes / ulysses_link, [0.0, 0.0]  # when each link is free
        # Attending to the means takes one key for each tile, in a kernel that is taken to be half as fast.
        share = 1.0 if self.keep is None else self.keep + 2 / NATIVE_TILE
        ends: dict[Post, float] = {}
        for step in self.schedule.forward:
            match step:
                case Attend(index, hop, queries, keys):
                    scores = self._tokens(queries) * self._tokens(keys, hop) * len(self.schedule.rounds[index][0].q)
                    now += 4 * share * scores * self.head_dim / flops
                case Wait(posted):
                    now = max(now, ends[posted])
                case Post() | Return(_, "all" | "others"):
                    post = step if isinstance(step, Post) else Post("outputs", step.round)
                    link = int(post.kind == "keys" and not one_link)
                    size = self._bytes(post)
                    free[link] = max(free[link], now) + size / (ring_link if post.kind == "keys" else ulysses_link)
                    ends[post] = free[link] if size else now
        return now
