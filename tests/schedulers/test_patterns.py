"""What patterns save, and how they share out the work, beside what the property tests say of their results."""

import random
import threading

import pytest
import torch
import torch.distributed as dist

import seqpar
import seqpar_kernels
from scripts.support import oracle
from scripts.support.metering import Meter
from scripts.support.threads import ThreadComm, run_in_threads
from seqpar import patterns
from seqpar_kernels import regions, selection
from seqpar_kernels.local import LocalKernel
from tests.support.ranks import mesh_of


def test_each_pattern_means_what_it_says():
    def seen(pattern, queries, keys):
        """With equal scores and one-hot values, the output shows which keys each query saw."""
        q, v = torch.zeros(1, queries, 1, keys), torch.eye(keys)[None, :, None]
        out, _ = seqpar_kernels.attention(q, v, v, pattern=pattern)
        return ["".join(".x"[int(x > 0)] for x in row) for row in out[0, :, 0]]

    assert seen(patterns.window(1, 0), 3, 3) == ["x..", "xx.", ".xx"]
    assert seen(patterns.window(0, None), 2, 4) == ["..xx", "...x"]
    assert seen(patterns.packed(torch.tensor([0, 1, 1, 3])), 3, 3) == ["x..", ".xx", ".xx"]
    assert seen(patterns.block_causal(2), 3, 5) == ["xxxx.", "xxxx.", "xxxxx"]
    assert seen(patterns.block_causal(1, window=2, sink=1), 5, 5) == ["x....", "xx...", "xxx..", "x.xx.", "x..xx"]
    assert seen(patterns.tiles(torch.tensor([[[[False, True], [True, False]]]]), 2), 3, 3) == ["..x", "..x", "xx."]


@pytest.mark.parametrize("seed", range(100))
def test_bands_cover_the_mask_once_for_any_stripe(seed):
    rng = random.Random(seed)
    queries, step, causal = rng.randint(1, 40), rng.randint(1, 4), rng.random() < 0.4
    keys = rng.choice([queries, rng.randint(1, 40)])
    while (pattern := oracle.random_pattern(rng, 1, 1, queries, keys)).kind == "tiles":
        pass
    rows, columns = range(rng.randint(0, 9), queries, step), range(rng.randint(0, 9), keys, step)
    found = regions.bands(regions.MaskRule(causal, pattern.kind, pattern.numbers), (queries, keys), rows, columns)
    counts = torch.zeros(len(rows), len(columns), dtype=torch.int64)
    for rect in (rect for band in found for rect in band):
        for i in rect.rows:
            counts[i, [j for j in rect.keys if rect.low <= j - i <= rect.high]] += 1
    mask = oracle.allowed(pattern, queries, keys).tril(keys - queries if causal else keys)
    assert torch.equal(counts, mask[rows.start :: step, columns.start :: step].long())
    assert regions.area(found) == counts.sum()


@pytest.fixture
def costs(monkeypatch):
    """Each rank's (scores given to a kernel, bytes sent round the ring), at 1,024 tokens a rank."""
    local, post = threading.local(), ThreadComm._post

    def counting_post(comm, sends, receives):
        if comm._name[0] == "ring":
            local.sent += sum(x.nbytes for x in sends.values())
        return post(comm, sends, receives)

    def counting_attend(kernel, block, kernel_call, running):
        q, k = block.q, block.k
        local.scores += q.shape[1] * q.shape[2] * (k.shape[1] - kernel_call.causal * (q.shape[1] - 1) / 2)
        return torch.zeros_like(q), q.new_zeros(1, q.shape[2], q.shape[1])

    monkeypatch.setattr(ThreadComm, "_post", counting_post)
    monkeypatch.setattr(LocalKernel, "_call", counting_attend)

    def run(pattern, ulysses, ring):
        def job(mesh):
            local.scores, local.sent, x = 0, 0, torch.zeros(1, 1024, ulysses, 8)
            seqpar.attention(x, x, x, mesh=mesh, pattern=pattern, lengths=[1024] * mesh.size)
            return local.scores, local.sent

        return zip(*run_in_threads(job, ulysses, ring))

    return run


def scattered(tokens, heads=1):
    return torch.rand(1, heads, tokens // 128, tokens // 128, generator=torch.Generator().manual_seed(0)) < 0.5


def examples(tokens):
    return {
        "a narrow window": patterns.window(300, 300),
        "a wide window": patterns.window(tokens // 3, tokens // 3),
        "all the past": patterns.window(None, 0),
        "equal clips": patterns.packed(range(0, tokens + 1, 512)),
        "one long clip": patterns.packed([0, tokens // 2 + 77, *range(tokens // 2 + 256, tokens + 1, 256)]),
        "block-causal": patterns.block_causal(780),
        "block-causal, recent": patterns.block_causal(256, window=3, sink=1),
    }


@pytest.mark.parametrize("degrees", [(1, 2), (1, 8), (2, 3)], ids=str)
@pytest.mark.parametrize("name", examples(1024))
def test_work_follows_the_area_and_is_balanced(name, degrees, costs):
    tokens = 1024 * degrees[0] * degrees[1]
    pattern = examples(tokens)[name]
    area = regions.area(
        regions.bands(regions.MaskRule(False, pattern.kind, pattern.numbers), (tokens,) * 2, *[range(tokens)] * 2)
    )
    scores, _ = costs(pattern, *degrees)
    assert max(scores) <= 1.2 * sum(scores) / len(scores)
    assert area <= sum(scores) / degrees[0] <= 1.3 * area


def test_keys_travel_only_to_those_who_need_them(costs):
    key = 2 * 8 * 4  # bytes of one, with its value
    assert list(costs(None, 1, 4))[1] == (3 * 1024 * key,) * 4
    assert list(costs(patterns.window(100, 30), 1, 4))[1] == (100 * key, 130 * key, 130 * key, 30 * key)
    assert list(costs(patterns.packed(range(0, 4097, 512)), 1, 4))[1] == (0,) * 4
    keep = torch.eye(32, dtype=torch.bool)[None, None].clone()
    keep[..., 0] = True
    assert list(costs(patterns.tiles(keep), 1, 4)) == [(15 * 128**2, *[16 * 128**2] * 3), (3 * 128 * key, 0, 0, 0)]


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ["a wide window", "one long clip", "block-causal", "tiles"])
def test_memory_is_linear_in_the_tokens(name, training):
    def peak(tokens):
        x = torch.ones(1, tokens, 1, 8, requires_grad=training)
        pattern = (examples(tokens) | {"tiles": patterns.tiles(scattered(tokens))})[name]
        with Meter() as meter:
            out, _ = seqpar_kernels.attention(x, x, x, pattern=pattern)
            if training:
                out.sum().backward()
        return meter.peak

    assert peak(16384) <= 2.2 * peak(8192)


@pytest.mark.parametrize("causal", [False, True])
def test_many_scattered_keys_equal_float64(causal):
    keep = torch.stack([torch.arange(26) % step != 1 for step in (3, 4)])[None, None]
    qkv, options = oracle.inputs(200, 2550, batch=1, heads=1, dim=8, causal=causal, pattern=patterns.tiles(keep, 100))
    oracle.assert_matches(
        oracle.with_grads(seqpar_kernels.attention, qkv, options), oracle.exact_with_grads(qkv, options)
    )


def test_a_strip_of_scattered_tiles_is_one_call_whose_keys_are_found_on_the_host():
    x, keep = torch.ones(1, 4096, 2, 8), scattered(4096, heads=2)
    with torch.profiler.profile() as profile:
        seqpar_kernels.attention(x, x, x, pattern=patterns.tiles(keep), backend="sdpa")
    calls = {event.key: event.count for event in profile.key_averages()}
    assert calls["aten::_scaled_dot_product_flash_attention_for_cpu"] == 2 * 32
    assert "aten::nonzero" not in calls  # it would wait for a GPU


def test_a_backend_that_knows_no_patterns_serves_them_in_plain_calls(monkeypatch):
    def forward(q, k, v, *, scale, causal, key_mask):
        calls.append((q.shape[1], k.shape[1]))
        return oracle.exact(q, k, v, scale=scale, dtype=q.dtype)

    calls, (qkv, _) = [], oracle.inputs(30)
    monkeypatch.setattr(selection, "_registered", {})
    seqpar_kernels.register_backend("mine", forward, lossy=False)
    for pattern in (patterns.block_causal(10), patterns.window(3, 3)):
        oracle.assert_matches(seqpar_kernels.attention(*qkv, pattern=pattern), oracle.exact(*qkv, pattern=pattern))
    assert calls == [(10, 10), (10, 20), (10, 30)]


def _on_two_by_two():
    mesh, keep = mesh_of(2, 2), torch.rand(2, 6, 4, 4, generator=torch.Generator().manual_seed(0)) < 0.5
    cases = [
        patterns.window(9, 4),
        patterns.window(300, 0),
        patterns.packed([0, 60, 60, 71, 401]),
        patterns.tiles(keep),
    ]
    for index, pattern in enumerate([*cases, patterns.block_causal(50), patterns.block_causal(20, 2, 1)]):
        extras = {"mask": "random", "sinks": True, "causal": True} if index % 2 else {}
        qkv, options = oracle.inputs(401, heads=6, kv_heads=3, dim=8, pattern=pattern, **extras)
        found = oracle.with_grads(oracle.over_mesh(mesh), qkv, options)
        if dist.get_rank() == index % 4:
            oracle.assert_matches(found, oracle.exact_with_grads(qkv, options))

    qkv, options = oracle.inputs(pattern=patterns.tiles(keep[:, :4], 10))
    compiled = torch.compile(seqpar.attention, fullgraph=True, backend="aot_eager")

    def attend(*qkv, pattern):
        out, lse = compiled(*map(mesh.shard, qkv), mesh=mesh, pattern=pattern, return_lse=True)
        return mesh.gather(out), mesh.gather(lse, 2)

    oracle.assert_matches(oracle.with_grads(attend, qkv, options), oracle.exact_with_grads(qkv, options))


def test_each_pattern_on_real_processes(on_ranks):
    on_ranks(4, _on_two_by_two)


def _bad_patterns():
    mesh, x, messages = mesh_of(2, 2), torch.ones(1, 5, 4, 8), []
    odd, keep = mesh.rank == 2, torch.ones(1, 1, 2, 2, dtype=torch.bool)
    cases = {
        "cu_seqlens ends at 5, but there are 20": patterns.packed([0, 5]),
        r"keep must be .*4, 4\) for 20": patterns.tiles(keep, 5),
        r"keep must be .*heads 4 or 1": patterns.tiles(keep.expand(1, 2, 2, 2), 10),
        r"pattern is window\(1, None\).*window\(2, None\) on rank 2": patterns.window(1 + odd, None),
        "pattern is .*absent on rank 2": None if odd else patterns.block_causal(4),
        "pattern is packed.*on rank 2": patterns.packed([*[0] * 50, 7 + odd, 20]),
        "the pattern's keep is.*on rank 2": patterns.tiles(keep.triu() if odd else keep.tril(), 10),
        "pattern must come from.*on rank 2": (3, 3) if odd else None,
    }
    for message, pattern in cases.items():
        with pytest.raises(ValueError, match=message) as caught:
            seqpar.attention(x, x, x, mesh=mesh, pattern=pattern)
        messages.append(str(caught.value))
    assert torch.allclose(seqpar.attention(x, x, x, mesh=mesh, pattern=patterns.window(1, 1), dropout_p=0.0), x)
    return messages


def test_a_bad_pattern_raises_on_every_rank(on_ranks):
    first, *others = on_ranks(4, _bad_patterns)
    assert others == [first] * 3


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (patterns.window, (-1, 3), "left.*None for no limit"),
        (patterns.window, (3, 1.5), "right"),
        (patterns.packed, ([1, 5],), "cu_seqlens must start at 0"),
        (patterns.packed, ([0, 5, 4],), "cu_seqlens must start at 0 and never"),
        (patterns.packed, (torch.tensor([0.0, 5.0]),), "cu_seqlens.*integers"),
        (patterns.packed, ([],), "cu_seqlens"),
        (patterns.block_causal, (0,), "size"),
        (patterns.block_causal, (4, 0), "window"),
        (patterns.tiles, (torch.ones(1, 1, 2, 2),), "keep must be a bool"),
    ],
)
def test_bad_arguments_are_named(make, arguments, message):
    with pytest.raises(ValueError, match=message):
        make(*arguments)


@pytest.mark.parametrize(
    ("keyword", "ours"), [("softmax_scale", "scale="), ("window_size", "patterns.window"), ("dropout_p", "must be 0")]
)
def test_another_librarys_keyword_is_answered_with_ours(keyword, ours):
    x = torch.ones(1, 2, 1, 8)
    with pytest.raises(ValueError, match=f"{keyword}.*{ours}"):
        seqpar.attention(x, x, x, mesh=seqpar.init(), **{keyword: 0.5})
