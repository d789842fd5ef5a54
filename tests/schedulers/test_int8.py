"""The int8 wire and `triton_int8` over a mesh: their results, their bytes, their rounding passes and their report."""

import itertools
import random
import threading

import pytest
import torch

import seqpar
from scripts.support import oracle
from scripts.support.metering import Meter
from scripts.support.threads import ThreadComm, run_in_threads
from seqpar.schedulers import error_meter, rounds
from seqpar_kernels import patterns, quantized
from seqpar_kernels.fused import int8


@pytest.fixture(autouse=True)
def _small_calls_have_several_rounds(monkeypatch):
    monkeypatch.setattr(rounds, "CPU_FLOPS", 1)


def uneven(rng, tokens, ranks):
    cuts = [0, *sorted(rng.randint(0, tokens) for _ in range(ranks - 1)), tokens]
    return [stop - start for start, stop in itertools.pairwise(cuts)]


@pytest.mark.parametrize("seed", range(30))
def test_the_wire_on_any_mesh_pattern_and_mask(seed):
    rng = random.Random(seed)
    degrees, tokens = rng.choice([(2, 1), (3, 1), (1, 3), (2, 2), (3, 2)]), rng.randint(30, 60)
    keys, (heads, kv_heads) = rng.choice([tokens, 45]), rng.choice([(4, 4), (4, 2), (2, 1), (5, 5)])
    case = {"mask": rng.choice([None, "random", "row"]), "sinks": rng.random() < 0.4, "causal": rng.random() < 0.3}
    case |= {"pattern": rng.choice([None, oracle.random_pattern(rng, 2, heads, tokens, keys)]), "dim": 24}
    (q, k, v), options = oracle.inputs(tokens, keys, heads=heads, kv_heads=kv_heads, value_dim=20, seed=seed, **case)
    k = k + 10
    expected = oracle.exact(q, k, v, **options)
    if "key_mask" in options:
        k, v = (x.masked_fill(~options["key_mask"][:, :, None, None], torch.nan) for x in (k, v))
    lengths = [uneven(rng, n, degrees[0] * degrees[1]) for n in (tokens, keys)]
    out, lse = run_in_threads(lambda mesh: oracle.over_mesh(mesh, *lengths, wire="int8")(q, k, v, **options), *degrees)[
        0
    ]
    assert oracle.relative_l2(out.nan_to_num(9), expected[0]) < 0.015 or not (out.any() or expected[0].any())
    assert oracle.max_error(lse, expected[1]) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"pattern": patterns.window(5, 5)}], ids=str)
def test_the_kernel_rounds_alike_on_every_mesh(options):
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    qkv, options = oracle.inputs(41, batch=1, heads=2, mask="random", sinks=True, device=device, **options)

    def run(*degrees, wire=None):
        def job(mesh):
            return oracle.over_mesh(mesh, backend="triton_int8", wire=wire)(*qkv, **options)[0]

        return run_in_threads(job, *degrees, device=device)[0]

    alone = run(1, 1)
    assert 0.003 < oracle.relative_l2(alone, oracle.exact(*qkv, **options)[0]) < 0.015
    assert oracle.relative_l2(run(1, 3), alone) < 5e-4  # the weights are float16
    assert oracle.relative_l2(run(2, 2), alone) < 5e-4
    assert 0.002 < oracle.relative_l2(run(2, 1, wire="int8"), alone) < 0.007  # the wire rounds the output too


@pytest.mark.parametrize("dim", [64, 72])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("degrees", [(4, 1), (1, 4), (2, 2)], ids=str)
def test_it_sends_at_most_54_percent_of_the_bytes(monkeypatch, degrees, causal, dim):
    sent, post = [], ThreadComm._post

    def counting_post(comm, sends, receives):
        sent.append(sum(x.nbytes for peer, x in sends.items() if peer != comm.rank))
        return post(comm, sends, receives)

    def total(wire):
        sent.clear()
        options = {"lengths": [128] * 4, "causal": causal, "wire": wire}
        run_in_threads(lambda mesh: seqpar.attention(*qkv, mesh=mesh, **options), *degrees)
        return sum(sent)

    monkeypatch.setattr(ThreadComm, "_post", counting_post)
    qkv, _ = oracle.inputs(128, batch=1, dim=dim, dtype=torch.bfloat16)
    assert 0.5 < total("int8") / total(None) <= 0.54


def _over_gloo(degrees):
    mesh = seqpar.init(*degrees, device="cpu")
    qkv, _ = oracle.inputs(301, batch=1, dim=64, dtype=torch.bfloat16)
    shards, sent = [mesh.shard(x) for x in qkv], []
    for wire in (None, "int8"):
        with Meter() as meter:
            out = seqpar.attention(*shards, mesh=mesh, wire=wire)
        sent.append(meter.sent.total())
    return sent[1] / sent[0], oracle.relative_l2(mesh.gather(out), oracle.exact(*qkv)[0])


@pytest.mark.parametrize("degrees", [(2, 1), (1, 2)], ids=str)
def test_over_real_processes(on_ranks, degrees):
    for share, error in on_ranks(2, _over_gloo, degrees):
        assert 0.5 < share <= 0.54 and error < 0.015


@pytest.mark.parametrize("ring", [2, 4, 8])
def test_a_ring_of_any_degree_rounds_each_value_once(monkeypatch, ring):
    rounded, quantize = [], int8.quantize
    monkeypatch.setattr(int8, "quantize", lambda x, *rest: rounded.append(x.numel()) or quantize(x, *rest))
    qkv, _ = oracle.inputs(67, batch=1, dim=64)
    out, _ = run_in_threads(lambda mesh: oracle.over_mesh(mesh, wire="int8")(*qkv), 1, ring)[0]
    assert len(rounded) == 3 * ring and sum(rounded) == sum(x.numel() for x in qkv)
    once = quantize(qkv[0]), quantize(qkv[1], qkv[1].mean(1)), quantize(qkv[2])
    assert oracle.relative_l2(out, oracle.exact(*(x.codes * x.scales.double() for x in once))[0]) < 5e-4


def test_the_kernel_widens_each_buffer_of_values_once(monkeypatch):
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    qkv, _ = oracle.inputs(8, batch=1, heads=2, device=device)
    seqpar.attention(*qkv, mesh=seqpar.init(), backend="triton_int8")  # its check at first use widens too
    local, widen = threading.local(), quantized.widen_values
    monkeypatch.setattr(quantized, "widen_values", lambda v: local.tokens.append(v.codes.shape[1]) or widen(v))

    def job(mesh):
        local.tokens = []
        seqpar.attention(*qkv, mesh=mesh, backend="triton_int8", wire="int8")
        return [tokens for tokens in local.tokens if tokens > 8]  # a rank may also attend to its own 8 tokens early

    assert run_in_threads(job, 2, 2, device=device) == [[16, 16]] * 4


@pytest.mark.parametrize(
    "case", [{}, {"causal": True, "mask": "random", "sinks": True}, {"pattern": patterns.window(20, 20)}], ids=str
)
def test_the_meter_reports_the_true_error_from_a_few_calls(case):
    qkv, options = oracle.inputs(201, dim=64, kv_heads=2, **case)

    def job(mesh):
        meter, attend = error_meter.ErrorMeter(), oracle.over_mesh(mesh, [0, 101, 40, 60], [50, 0, 151, 0])
        with meter.measuring(mesh):
            attend(*qkv, **options)
            assert meter.result() is None  # an exact call is not measured
            outs = [attend(*qkv, **options, wire="int8")[0] for _ in range(error_meter.PERIOD + 1)]
        return outs[0], meter.result()

    (out, report), *others = run_in_threads(job, 2, 2)
    assert report.samples == 2 and all(other == report for _, other in others)
    assert report.mean == pytest.approx(oracle.relative_l2(out, oracle.exact(*qkv, **options)[0]), rel=0.25)
