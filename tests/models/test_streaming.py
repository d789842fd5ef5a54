"""Models that make a video a chunk at a time: their KV caches, and block-causal FlexAttention."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.attention import flex_attention

import seqpar
from scripts.support.metering import Meter
from tests.models.test_data_parallel import summed_values
from tests.models.test_other_attention import flash_attn
from tests.support import models, other_attention
from tests.support.one_attention import ACTIVATION, TOKENS, WIDTH, OneAttention, sdpa, spread, tokens
from tests.support.ranks import mesh_of

N = TOKENS


def rolling(attend, kv_heads):
    """Write a chunk to a cache of three. Once that is full, keep the first chunk and evict the second."""

    def run(q, k, v, cache, chunk):
        start = min(chunk, 2) * N
        for kept, new in zip(cache, (k, v)):
            if chunk > 2:
                kept[:, N : 2 * N] = kept[:, 2 * N :].clone()
            kept[:, start : start + N] = new[:, :, :kv_heads]
        return attend(q, *(kept[:, : start + N].clone() for kept in cache))

    return run


ATTENTIONS = {
    "sdpa": lambda *qkv: sdpa(*qkv, enable_gqa=True),
    "masked": lambda q, k, v: sdpa(
        q, k, v, torch.arange(k.shape[1]) % torch.arange(2, 10).view(8, 1, 1) > 0, enable_gqa=True
    ),
    "varlen": other_attention.packed_attention,
}


def _rollout(name, degrees, kv_heads, train):
    mesh, results, heads = mesh_of(*degrees), [], 4 if name == "varlen" else 8
    with flash_attn():
        for wrapped in (False, True):
            model = OneAttention(rolling(ATTENTIONS[name], kv_heads), heads)
            cache = [torch.zeros(2, 3 * N, kv_heads, WIDTH // heads) for _ in range(2)]
            if wrapped:
                models.wrap(model, mesh)
                cache = [seqpar.shard_cache(x, mesh, dim=2) for x in cache]
            with Meter() as forward, torch.inference_mode(not train):
                outs = [model(tokens(2, chunk), cache, chunk) for chunk in range(4)]
            with Meter() as backward:
                if train:
                    outs[-1].square().mean().backward()  # which reaches the earlier chunks through the cache
            results.append({"out": torch.cat(outs).detach(), "keys": cache[0].detach(), **models.grads(model)})
    assert cache[0].shape == (2, 3 * N, kv_heads, WIDTH // heads) and cache[0].local.shape[2] <= -(
        -kv_heads // mesh.size
    )
    for key, expected in results[0].items():
        assert (results[1][key] - expected).norm() <= (3e-3 if name == "varlen" else 1e-4) * expected.norm(), key
    ulysses = 4 * 2 * (2 + 2 * kv_heads / heads) * ACTIVATION * (mesh.size - 1) / mesh.size**2
    for meter in (forward, backward):
        assert meter.sent["all-gather"] < 0.3 * ACTIVATION
        assert kv_heads % mesh.size or meter.sent["all-to-all"] < 1.05 * ulysses


@pytest.mark.parametrize(
    ("name", "degrees", "kv_heads", "train"),
    [
        ("sdpa", (2, 1), 8, True),
        ("sdpa", (1, 2), 8, False),
        ("masked", (2, 1), 2, True),
        ("varlen", (2, 1), 4, True),
        ("sdpa", (3, 1), 4, True),
    ],
    ids=str,
)
def test_a_rollout_over_a_split_cache_sends_only_each_new_chunk(on_ranks, name, degrees, kv_heads, train):
    on_ranks(degrees[0] * degrees[1], _rollout, name, degrees, kv_heads, train)


def _between_calls():
    mesh, whole = mesh_of(2, 1), torch.randn(2, 10, 3, 4, generator=torch.Generator().manual_seed(0))
    cache, index = seqpar.shard_cache(whole, mesh, dim=-2), torch.tensor([1, 7])
    with Meter() as meter:
        for x in (cache, whole):
            x[:, :4] = x[:, 6:].clone()
            x.copy_(x.roll(1, 1))
            x[0, 2:4], x[:, 3:3], x[:, index] = 0, x[:, 5:5].clone(), x[:, index + 1]
            x.index_copy_(1, index + 2, torch.ones(2, 2, 3, 4))
            x[1, 5:].zero_()
    assert not meter.sent and torch.equal(cache, whole)

    for arguments, words in [
        ((whole[:, :, :1], mesh), "fewer than the mesh's 2 ranks"),
        ((whole + dist.get_rank(), mesh), "disagree"),
        ((whole, mesh, 4), "dim must be"),
        ((cache, mesh), "not yet split"),
    ]:
        with pytest.raises(ValueError, match=words):
            seqpar.shard_cache(*arguments)
    model = OneAttention(rolling(sdpa, 4))
    models.wrap(model, mesh, follow=False)
    with pytest.raises(ValueError, match="needs a followed model"), torch.no_grad():
        model(tokens(), [seqpar.shard_cache(torch.zeros(1, N, 4, 8), mesh) for _ in range(2)], 0)


def test_resets_and_eviction_send_nothing_and_bad_caches_are_refused(on_ranks):
    on_ranks(2, _between_calls)


def _whole_cache():
    def attend(q, k, v, cache):
        cache[0, :, -N:], cache[1, :, -N:] = k, v
        return sdpa(q, *cache) + cache.mean()

    results = []
    for wrapped in (False, True):
        model = OneAttention(attend)
        if wrapped:
            models.wrap(model, mesh_of(2, 1))
        loss = model(tokens(), torch.ones(2, 1, 8 * N, 4, 8)).square().mean()
        with summed_values(mesh_of(2, 1)) as summed:
            loss.backward()
        results.append(models.grads(model))
    models.assert_same_grads(*results)
    assert summed() < 3 * N * WIDTH + 100


def test_a_whole_cache_sums_only_the_gradient_of_the_new_tokens(on_ranks):
    on_ranks(2, _whole_cache)


def _flex_on_a_ring(window, sink, fits):
    def rule(b, h, i, j):
        age = i // 20 - j // 20
        return ((age >= 0) & ((age < window) | (j < 20 * sink)) & (i < N) & (fits | (i != 50) | (j != 41))) | (i == j)

    def attend(*qkv):
        q, k, v = (torch.cat([x, x[:, :8] * 2], 1).transpose(1, 2) for x in qkv)
        out = flex_attention.flex_attention(q, k, v, block_mask=mask).transpose(1, 2)
        return out[:, :N] + out[:, N:].mean()

    mask = flex_attention.create_block_mask(rule, None, None, 128, 128, "cpu", BLOCK_SIZE=32)
    with mock.patch.object(flex_attention, "_validate_device"):
        handle, sent = spread(OneAttention(attend, heads=1), degrees=(1, 2))
    assert (sent["point-to-point"] > 0) == fits and "attention work: 0%" not in handle.explain()


@pytest.mark.slow
@pytest.mark.parametrize(("window", "sink", "fits"), [(9, 0, True), (2, 1, True), (9, 0, False)])
def test_block_causal_flex_attention_runs_on_a_ring(on_ranks, window, sink, fits):
    on_ranks(2, _flex_on_a_ring, window, sink, fits)
