"""A schedule's overlap, read from its list of steps with nothing run."""

import itertools

import pytest

from seqpar.planning.attention_cost import AttentionCost
from seqpar.schedulers import steps
from seqpar.schedulers.steps import Attend, Post, Return, Wait

SIZES = list(itertools.product((1, 2, 3, 5), (1, 2, 4)))


def exposed(listed):
    """The transfers that are waited for with no kernel call since their posting."""
    hidden, found = {}, []
    for step in listed:
        if isinstance(step, Post):
            hidden[step] = False
        elif isinstance(step, Return) and step.queries != "own":
            hidden[Post("outputs", step.round)] = False
        elif isinstance(step, Attend):
            hidden = dict.fromkeys(hidden, True)
        elif isinstance(step, Wait) and not hidden.pop(step.posted):
            found.append(step.posted)
    assert not hidden, "never waited for"
    return found


@pytest.mark.parametrize(("rounds", "hops"), SIZES)
def test_what_is_not_hidden(rounds, hops):
    ends = [Post("inputs", 0), Post("outputs", rounds - 1)]
    assert exposed(steps.forward(rounds, hops, 2, split_own=True)) == []
    assert exposed(steps.forward(rounds, hops, 2, split_own=False)) == ends
    assert not [post for post in exposed(steps.forward(rounds, hops, 1, split_own=False)) if post.kind == "keys"]
    last_grads = [Post("grads", index, hops - 1) for index in range(rounds)]
    assert exposed(steps.backward(rounds, hops)) == [ends[0], *last_grads, ends[1]]


@pytest.mark.parametrize(("rounds", "hops"), SIZES)
@pytest.mark.parametrize("split_own", [False, True])
def test_every_query_meets_every_key_once(rounds, hops, split_own):
    sides = {"all": ("own", "others"), "own": ("own",), "others": ("others",)}
    met = [
        (step.round, step.hop, *pair)
        for step in steps.forward(rounds, hops, 2, split_own)
        if isinstance(step, Attend)
        for pair in itertools.product(sides[step.queries], sides[step.keys])
    ]
    assert sorted(met) == sorted(itertools.product(range(rounds), range(hops), sides["all"], sides["all"]))


def test_a_schedule_is_cached_and_prints_its_steps():
    first, second = (AttentionCost(2, 2, 4096, 2, 128, overlap=False).schedule for _ in range(2))
    assert first is second
    assert str(first).splitlines() == [
        "post    inputs of round 0",
        "wait    inputs of round 0",
        "post    keys of round 0, hop 1",
        "attend  round 0, hop 0: all queries, all keys",
        "wait    keys of round 0, hop 1",
        "attend  round 0, hop 1: all queries, all keys",
        "return  round 0: all queries",
        "wait    outputs of round 0",
    ]


@pytest.mark.parametrize("degrees", [(8, 1), (1, 8), (2, 4)], ids=str)
def test_the_planner_prices_the_steps(degrees):
    """Free links leave the compute, free compute leaves the bytes, and a blocking Ulysses adds the two."""
    cost, work = AttentionCost(*degrees, 75600, 40, 128), 4 * 75600**2 * 40 * 128 / 8
    assert cost.seconds(work, 1e30, 1e30, True) == pytest.approx(1)
    size = sum(cost.sent_bytes())
    assert cost.seconds(1e30, size, size, True) == pytest.approx(1)
    blocking = AttentionCost(8, 1, 75600, 40, 128, overlap=False)
    assert blocking.seconds(work, blocking.sent_bytes()[0], 1, True) == pytest.approx(2)
