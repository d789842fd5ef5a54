"""The order of one call's transfers and kernel calls, as a list of steps. Nothing here touches a tensor.

    link    | inputs 0  | inputs 1  | inputs 2, outputs 0 | outputs 1 | outputs 2
    compute | own x own | rest of 0 | rest of 1           | others' 2 | own 2

A round handles a chunk of the heads, and the table shows a forward pass of three rounds. Within a round, each hop
attends to the keys of one ring position, starting with the rank's own position at hop 0. "Own" tokens are those
of this rank's shard, and "others" are those of the rest of its Ulysses group.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

EARLY_ROUNDS = 2  # how many rounds attend to the rank's own tokens while the first transfer is in flight

TransferKind = Literal["inputs", "keys", "grads", "outputs"]
""""inputs" and "outputs" are Ulysses' two all-to-alls. "keys" and their "grads" go round the ring."""

TokenSubset = Literal["all", "own", "others"]
"""A subset of the Ulysses group's tokens. A rank's own tokens are not sent, so work on them can hide a transfer."""


@dataclass(frozen=True)
class Post:
    """Start a transfer."""

    kind: TransferKind
    round: int
    hop: int = 0

    def __str__(self) -> str:
        hop = f", hop {self.hop}" if self.kind in ("keys", "grads") else ""
        return f"post    {self.kind} of round {self.round}{hop}"


@dataclass(frozen=True)
class Wait:
    """Wait for a transfer that was started earlier."""

    posted: Post

    def __str__(self) -> str:
        return str(self.posted).replace("post", "wait")


@dataclass(frozen=True)
class Attend:
    """Attend from some of a round's queries to some of a hop's keys."""

    round: int
    hop: int
    queries: TokenSubset = "all"
    keys: TokenSubset = "all"  # only hop 0 contains this rank's own keys

    def __str__(self) -> str:
        return f"attend  round {self.round}, hop {self.hop}: {self.queries} queries, {self.keys} keys"


@dataclass(frozen=True)
class Return:
    """Finish these queries. The results for other ranks' queries are posted as the round's "outputs" transfer."""

    round: int
    queries: TokenSubset = "all"

    def __str__(self) -> str:
        return f"return  round {self.round}: {self.queries} queries"


ScheduleStep = Post | Wait | Attend | Return


def forward(rounds: int, hops: int, ulysses: int, split_own: bool) -> Iterator[ScheduleStep]:
    """Yield the forward steps. With `split_own`, work on the rank's own tokens hides the first and last transfers."""
    early = min(rounds, EARLY_ROUNDS) if split_own else 0
    yield Post("inputs", 0)
    yield from (Attend(index, 0, "own", "own") for index in range(early))
    for index in range(rounds):
        if index == 0 or ulysses > 1:
            yield from _start_round(index, rounds, hops)
        separate = index < early or (split_own and index == rounds - 1)
        queries: TokenSubset = "others" if separate else "all"
        for hop in range(hops):
            last = hop == hops - 1
            yield from _start_hop(index, hop, hops)
            # The link is idle, and the next round's keys are already local.
            if last and ulysses == 1 and index + 1 < rounds:
                yield from _start_round(index + 1, rounds, hops)
            yield Attend(index, hop, queries)
            if last:
                yield from _end_round(index, queries)
            if separate:
                yield Attend(index, hop, "own", "others" if index < early and hop == 0 else "all")
        if separate:
            yield Return(index, "own")
    yield Wait(Post("outputs", rounds - 1))


def backward(rounds: int, hops: int) -> Iterator[ScheduleStep]:
    """Yield the backward steps. Each hop's dk and dv are sent at once, and reach their owners after the last hop."""
    yield Post("inputs", 0)
    for index in range(rounds):
        yield from _start_round(index, rounds, hops)
        for hop in range(hops):
            yield from _start_hop(index, hop, hops)
            yield Attend(index, hop)
            if hop > 0:
                yield Wait(Post("grads", index, hop - 1))
            yield Post("grads", index, hop)
        yield Wait(Post("grads", index, hops - 1))
        yield from _end_round(index, "all")
    yield Wait(Post("outputs", rounds - 1))


def _start_round(index: int, rounds: int, hops: int) -> Iterator[ScheduleStep]:
    yield Wait(Post("inputs", index))
    if index + 1 < rounds:
        yield Post("inputs", index + 1)
    if hops > 1:
        yield Post("keys", index, 1)


def _start_hop(index: int, hop: int, hops: int) -> Iterator[ScheduleStep]:
    if hop > 0:
        yield Wait(Post("keys", index, hop))
    if 0 < hop < hops - 1:
        yield Post("keys", index, hop + 1)


def _end_round(index: int, queries: TokenSubset) -> Iterator[ScheduleStep]:
    if index > 0:
        yield Wait(Post("outputs", index - 1))
    yield Return(index, queries)
