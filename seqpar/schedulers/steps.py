"""The order of one call's transfers and kernel calls, as a list. Nothing here touches a tensor.

    link    | inputs 0  | inputs 1  | inputs 2, outputs 0 | outputs 1 | outputs 2
    compute | own x own | rest of 0 | rest of 1           | others' 2 | own 2

A round is a share of the heads. A hop is one place of the ring's keys within a round; hop 0 is our own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

EARLY_ROUNDS = 2

Leg = Literal["inputs", "keys", "grads", "outputs"]
"""inputs and outputs are Ulysses' two exchanges; keys and their grads go round the ring."""

Queries = Literal["all", "own", "others"]
"""Of the Ulysses group's queries. A rank's own never travel, so work on them can hide a transfer."""


@dataclass(frozen=True)
class Post:
    leg: Leg
    round: int
    hop: int = 0

    def __str__(self) -> str:
        return f"post    {self.leg} of round {self.round}" + f", hop {self.hop}" * (self.leg in ("keys", "grads"))


@dataclass(frozen=True)
class Wait:
    posted: Post

    def __str__(self) -> str:
        return str(self.posted).replace("post", "wait")


@dataclass(frozen=True)
class Attend:
    round: int
    hop: int
    queries: Queries = "all"
    keys: Queries = "all"  # of the hop's keys; only hop 0 has any of our own

    def __str__(self) -> str:
        return f"attend  round {self.round}, hop {self.hop}: {self.queries} queries, {self.keys} keys"


@dataclass(frozen=True)
class Return:
    """These queries are done. The result for the others' is posted, as the round's outputs."""

    round: int
    queries: Queries = "all"

    def __str__(self) -> str:
        return f"return  round {self.round}: {self.queries} queries"


Step = Post | Wait | Attend | Return


def forward(rounds: int, hops: int, ulysses: int, edges: bool) -> Iterator[Step]:
    """With `edges`, work on our own tokens hides the first transfer and the last."""
    early = min(rounds, EARLY_ROUNDS) if edges else 0
    yield Post("inputs", 0)
    yield from (Attend(index, 0, "own", "own") for index in range(early))
    for index in range(rounds):
        if index == 0 or ulysses > 1:
            yield from _open(index, rounds, hops)
        apart = index < early or (edges and index == rounds - 1)
        queries: Queries = "others" if apart else "all"
        for hop in range(hops):
            last = hop == hops - 1
            yield from _turn(index, hop, hops)
            if last and ulysses == 1 and index + 1 < rounds:  # the link is idle, and the next keys are at hand
                yield from _open(index + 1, rounds, hops)
            yield Attend(index, hop, queries)
            if last:
                yield from _close(index, queries)
            if apart:
                yield Attend(index, hop, "own", "others" if index < early and hop == 0 else "all")
        if apart:
            yield Return(index, "own")
    yield Wait(Post("outputs", rounds - 1))


def backward(rounds: int, hops: int) -> Iterator[Step]:
    """The gradients of a hop's keys leave as soon as they are made, and are home after the last hop."""
    yield Post("inputs", 0)
    for index in range(rounds):
        yield from _open(index, rounds, hops)
        for hop in range(hops):
            yield from _turn(index, hop, hops)
            yield Attend(index, hop)
            if hop > 0:
                yield Wait(Post("grads", index, hop - 1))
            yield Post("grads", index, hop)
        yield Wait(Post("grads", index, hops - 1))
        yield from _close(index, "all")
    yield Wait(Post("outputs", rounds - 1))


def _open(index: int, rounds: int, hops: int) -> Iterator[Step]:
    yield Wait(Post("inputs", index))
    if index + 1 < rounds:
        yield Post("inputs", index + 1)
    if hops > 1:
        yield Post("keys", index, 1)


def _turn(index: int, hop: int, hops: int) -> Iterator[Step]:
    if hop > 0:
        yield Wait(Post("keys", index, hop))
    if 0 < hop < hops - 1:
        yield Post("keys", index, hop + 1)


def _close(index: int, queries: Queries) -> Iterator[Step]:
    if index > 0:
        yield Wait(Post("outputs", index - 1))
    yield Return(index, queries)
