"""The bytes and seconds of one attention call, for rank 0, which has the most tokens and heads."""

from dataclasses import dataclass

from ..schedulers.rounds import Round
from ..schedulers.schedule import EARLY_ROUNDS, plan_rounds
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

    @property
    def lengths(self) -> list[int]:
        return shard_lengths(self.tokens, self.ulysses * self.ring)

    @property
    def schedule(self) -> tuple[tuple[Round, ...], bool]:
        tokens, heads = (self.tokens // self.ring,) * 2, (self.heads,) * 2
        return plan_rounds(self.device, self.overlap, self.ulysses, 1, heads, tokens, 2 * self.head_dim)

    def round_bytes(self, heads: Round) -> tuple[int, int, int]:
        """Sent in one round: Ulysses' q, k and v, Ulysses' output, and the ring's k and v."""
        lengths, mine, row = self.lengths, len(heads[0].q), self.head_dim * self.itemsize
        groups = [sum(lengths[start : start + self.ulysses]) for start in range(0, len(lengths), self.ulysses)]
        scatter = 3 * lengths[0] * sum(len(other.q) for other in heads[1:]) * row
        passed_on = self.tokens - groups[1 % self.ring]  # every block but the next position's, which ends here
        return scatter, (groups[0] - lengths[0]) * mine * row, 2 * passed_on * mine * row

    def sent_bytes(self) -> tuple[int, int]:
        """By Ulysses, and by the ring."""
        scatter, back, ring = map(sum, zip(*map(self.round_bytes, self.schedule[0])))
        return scatter + back, ring

    def copied_bytes(self) -> int:
        """Read and written by the passes that no transfer hides: packing, unpacking, and a merge each ring step."""
        values = self.lengths[0] * self.heads * self.head_dim
        ring = (self.ring > 1) * 4 * self.itemsize + (self.ring - 1) * (self.itemsize + 8)
        return values * ((self.ulysses > 1) * 8 * self.itemsize + ring)

    def buffer_bytes(self) -> int:
        """The most that the scheduler holds beside its inputs and output."""
        rounds, ulysses = self.schedule[0], self.ulysses
        chunk = sum(self.lengths[:ulysses]) * len(rounds[0][0].q) * self.head_dim * self.itemsize
        gathered = 0 if ulysses == 1 else 3 if len(rounds) == 1 else 9 + 2
        return chunk * (gathered + 1 + (5 + 8 // self.itemsize) * (self.ring > 1))  # two buffers, and a float32 merge

    def seconds(self, flops: float, ulysses_link: float, ring_link: float, one_link: bool) -> float:
        """At `flops` a second and these bytes a second. With `one_link`, both kinds of transfer share it."""
        (rounds, edges), group = self.schedule, sum(self.lengths[: self.ulysses])
        compute = [4 * group * self.tokens * len(heads[0].q) * self.head_dim / flops for heads in rounds]
        rates = (ulysses_link, ulysses_link, ring_link)
        scatter, back, ring = zip(*([n / rate for n, rate in zip(self.round_bytes(heads), rates)] for heads in rounds))
        early = [seconds / (self.ulysses**2 * self.ring) for seconds in compute[: EARLY_ROUNDS * edges]]
        total = max(scatter[0], sum(early))
        for index, seconds in enumerate(compute):
            others = sum(scatter[index + 1 : index + 2]) + (back[index - 1] if index else 0)
            # During a round's last step the ring has nothing to send, unless the next round's keys are at hand.
            last_step = seconds / self.ring * (self.ulysses > 1 or index + 1 == len(rounds))
            passing = ring[index] + others * (one_link and self.ring > 1)
            total += max(seconds - sum(early[index : index + 1]), passing + last_step, others)
        return total + max(0, back[-1] - edges * compute[-1] / (self.ulysses * self.ring))
