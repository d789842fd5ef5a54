"""Random meshes and calls on the in-process Comm, which detects a missing wait."""

import itertools
import random

import pytest
import torch

import seqpar_kernels
from scripts.support import oracle
from scripts.support.threads import run_in_threads
from seqpar.schedulers import rounds


def random_lengths(rng, total, ranks):
    cuts = [0, *sorted(rng.randint(0, total) for _ in range(ranks - 1)), total]
    return [b - a for a, b in itertools.pairwise(cuts)]


def one_device_sdpa(q, k, v, **options):
    """The yardstick for rounding error: torch's fused kernel on the whole sequence, with its lse."""
    return seqpar_kernels.attention(q, k, v, backend="sdpa", **options)


@pytest.mark.parametrize("seed", range(240))
def test_any_mesh_equals_float64(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(rounds, "CPU_FLOPS", rng.choice([1, 1, 2**14, 2**40]))
    ulysses, ring = rng.choice([(u, r) for u in range(1, 17) for r in range(1, 17) if u * r <= (6, 16)[seed % 4 == 0]])
    kv_heads, tokens = rng.choice([1, 2, 3, 5, 8]), rng.choice([0, 1, 2, rng.randint(3, 70), rng.randint(3, 70)])
    keys = rng.choice([tokens, tokens, rng.randint(0, 70)])
    dtype = rng.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16])
    gain = rng.choice([1, 1, 1, 30, 3000]) if dtype == torch.float32 else 1  # logits up to 1e4
    qkv, options = oracle.inputs(
        tokens, keys, rng.randint(1, 3), kv_heads * rng.choice([1, 1, 2, 3]), kv_heads, rng.choice([8, 13]),
        rng.choice([None, None, 5]), rng.choice([None, None, "random", "prefix", "row"]), rng.random() < 0.3,
        dtype, seed=seed, gain=gain, causal=rng.random() < 0.4,
    )  # fmt: skip
    if gain > 1:
        # On this grid dot products are exact in any order. Off it, some CPUs round them by the tile's shape, and the
        # yardstick is a draw of luck: SDPA given one query at a time then fails the bound set by SDPA given two.
        qkv = (qkv[0].round(), *((x * 16).round() / 16 for x in qkv[1:]))
    q_lengths = random_lengths(rng, tokens, ulysses * ring) if rng.random() < 0.5 else None
    k_lengths = q_lengths if keys == tokens else random_lengths(rng, keys, ulysses * ring)
    use_lse = rng.random() < 0.5
    if seed >= 120:
        options["pattern"] = oracle.random_pattern(rng, qkv[0].shape[0], qkv[0].shape[2], tokens, keys)

    def job(mesh):
        attend = oracle.over_mesh(mesh, q_lengths, k_lengths)  # inference has a schedule of its own
        return oracle.with_grads(attend, qkv, options, use_lse), attend(*qkv, **options)

    results = run_in_threads(job, ulysses, ring, seed=seed)
    expected = oracle.exact_with_grads(qkv, options, use_lse)
    single = oracle.with_grads(one_device_sdpa, qkv, options, use_lse)
    for first, *others in zip(*results):
        for name, found, right, theirs in zip(oracle.NAMES, first, expected, single):
            bound = max(1e-5, 4 * oracle.max_error(theirs, right))
            assert oracle.max_error(found, right) <= bound, (name, dtype, gain)
        assert all(torch.equal(a, b) for other in others for a, b in zip(first, other))


@pytest.mark.parametrize(("tokens", "keys", "dim", "degrees"), [(2, 55, 13, (4, 1)), (2, 2, 8, (3, 2))], ids=str)
def test_the_backward_pass_finds_the_forwards_scores_again(tokens, keys, dim, degrees, monkeypatch):
    """With one-hot rows dv is a sum of rows of dout, unless a score of 1e4 comes out a bit different.

    The scale is a power of two, because on some CPUs torch's own two passes round any other differently.
    """
    monkeypatch.setattr(rounds, "CPU_FLOPS", 1)
    qkv, options = oracle.inputs(tokens, keys, heads=5, dim=dim, gain=3000, scale=0.25)
    found = run_in_threads(lambda mesh: oracle.with_grads(oracle.over_mesh(mesh), qkv, options), *degrees)[0]
    assert oracle.max_error(found[4], oracle.exact_with_grads(qkv, options)[4]) <= 1e-5


@pytest.mark.parametrize("seed", range(50))
def test_heads_are_assigned_once_and_evenly(seed):
    rng = random.Random(seed)
    kv_heads, group, ranks = rng.randint(1, 12), rng.randint(1, 6), rng.randint(1, 16)
    assigned = list(zip(*rounds.assign_heads(kv_heads * group, kv_heads, ranks, rng.randint(1, 8))))
    assert [head for rank_heads in assigned for heads in rank_heads for head in heads.q] == list(
        range(kv_heads * group)
    )
    counts = [sum(len(heads.q) for heads in rank_heads) for rank_heads in assigned]
    assert max(counts) - min(counts) <= 1
    for rank_heads in assigned:
        sent = [head for heads in rank_heads for head in heads.kv]
        assert len(sent) == len(set(sent))
        for q, kv in rank_heads:
            assert [head // group for head in q] == [head for head in kv for _ in range(len(q) // len(kv))]
