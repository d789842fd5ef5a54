"""`triton_int8` and its operators, in the interpreter or on a GPU, and the `sage` backend on a stand-in."""

import random
import types

import pytest
import torch

import seqpar_kernels
from scripts.support import oracle
from seqpar.options import backends
from seqpar_kernels import quantized, selection
from seqpar_kernels.contract import AttentionInputs, Case
from seqpar_kernels.fused import int8, operators

pytest.importorskip("triton")
from seqpar_kernels.triton_ops import int8 as int8_kernels
from seqpar_kernels.triton_ops import int8_forward

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def attend(*qkv, **options):
    return seqpar_kernels.attention(*qkv, **options, backend="triton_int8")


def on_rounded_inputs(q, k, v, **options):
    """Exact attention on the values that the kernel is given, which leaves only the kernel's own error."""
    mask = options.get("key_mask")
    mean = quantized.key_mean(k, mask)
    rounded = quantized.quantize_inputs(AttentionInputs(q, k, v, mask), mean)
    out, lse = oracle.exact(*(x.codes * x.scales.double() for x in rounded), **options)
    shift = (q.double() * mean.repeat_interleave(q.shape[2] // k.shape[2], 1)[:, None]).sum(3)
    return out, lse + shift.transpose(1, 2) * q.shape[3] ** -0.5


@pytest.fixture(params=[False, True], ids=["float32 sums", "float16 sums"])
def either_sum(request, monkeypatch):
    monkeypatch.setattr(int8_forward, "sums_in_half", lambda device: request.param)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_every_pattern_with_masks_and_grouped_heads(seed, either_sum):
    rng = random.Random(seed)
    tokens = rng.choice([1, 37, 140])
    keys = rng.choice([tokens, 150])
    case = {"dim": rng.choice([16, 40]), "value_dim": 24, "kv_heads": rng.choice([1, 2]), "causal": seed % 3 == 1}
    case |= {"mask": rng.choice([None, "random", "row"]), "pattern": oracle.random_pattern(rng, 2, 2, tokens, keys)}
    (q, k, v), options = oracle.inputs(tokens, keys, heads=2, device=DEVICE, seed=seed, **case)
    found = attend(q, k + 3, v, **options)
    assert found[1].dtype == torch.float32
    oracle.assert_matches(found, on_rounded_inputs(q, k + 3, v, **options), torch.float16)


def test_a_large_mean_key_costs_nothing_and_returns_in_lse_and_the_sinks():
    (q, k, v), options = oracle.inputs(70, batch=1, heads=2, dim=64, sinks=True, device=DEVICE)
    (out, lse), expected = attend(q, k + 30, v, **options), oracle.exact(q, k + 30, v, **options)
    assert oracle.relative_l2(out, expected[0]) < 0.015 and oracle.max_error(lse, expected[1]) < 0.02


def test_hard_values_give_the_right_result(either_sum):
    (q, k, v), _ = oracle.inputs(130, batch=1, heads=1, dim=64, device=DEVICE)
    outlier = v.clone()
    outlier[:, 7] *= 1e6
    cases = {
        "beyond float16": (q * 1e-8, k * 1e8, v * 1e20),
        "huge logits": (k * 1e6, k * 1e6, v),
        "an outlier": (q, k, outlier),
        "zeros, and the largest sum": (q * 0, k * 0, torch.full_like(v, 1.99)),
        "float16's largest": (q.half(), k.half(), torch.full_like(v, 65504).half()),
    }
    for name, qkv in cases.items():
        out, lse = attend(*qkv)
        assert oracle.relative_l2(out, oracle.exact(*qkv)[0]) < 0.02 and lse.isfinite().all(), name
    assert not attend(q, k, v * 0)[0].any()


def test_nan_is_ignored_under_a_masked_key_and_shows_anywhere_else():
    (q, k, v), options = oracle.inputs(20, batch=1, heads=1, mask="prefix", device=DEVICE)
    hidden = ~options["key_mask"][:, :, None, None]
    dirty = attend(q, k.masked_fill(hidden, torch.nan), v.masked_fill(hidden, torch.inf), **options)
    assert all(map(torch.equal, dirty, attend(q, k, v, **options)))
    for index in range(3):
        qkv = [x.clone() for x in (q, k, v)]
        qkv[index][0, 3, 0, 5] = torch.nan
        assert attend(*qkv)[0][0, 3].isnan().any(), "qkv"[index]


@pytest.mark.filterwarnings("ignore:invalid value")  # the interpreter's, about the infinity
@pytest.mark.parametrize("dim", [8, 72, 128])
def test_the_conversion_kernels_equal_plain_torch(dim):
    generator = torch.Generator().manual_seed(dim)
    x = (torch.randn(2, 3, 70, dim, generator=generator) * torch.logspace(-35, 30, 70)[:, None]).transpose(1, 2)
    x[0, 0], x[1, 5, 0, 0] = 0, torch.inf
    x, mask = x.to(DEVICE), (torch.rand(2, 70, generator=generator) < 0.8).to(DEVICE)
    ours, plain = (int8.Quantized.empty(x, *x.shape) for _ in range(2))
    for mean in (x[:, 38], None):
        int8_kernels.to_int8(x, mean, mask, *ours)
        int8.to_int8(x, mean, mask, *plain)
        assert all(map(torch.equal, ours, plain))
    widened = torch.empty(x.shape, device=DEVICE)
    int8_kernels.from_int8(*ours, widened)
    within_half_a_step = (widened - x).abs() <= ours.scales.float() * 0.5001
    assert within_half_a_step[mask & x.isfinite().all(3).all(2)].all()


def test_it_runs_only_when_named_for_inference_and_after_its_own_check(monkeypatch, caplog):
    qkv, _ = oracle.inputs(8, batch=1, heads=1, device=DEVICE)
    assert "by name" in selection.backends()["triton_int8"].auto_skip_reason(Case("cuda", 89, torch.float16, 128, 128))
    with pytest.raises(ValueError, match=r"triton_int8.*no backward"):
        attend(qkv[0].clone().requires_grad_(), *qkv[1:])
    monkeypatch.setattr(operators, "_passed", set())
    monkeypatch.setattr(operators, "_failed", set())
    monkeypatch.setattr(int8_forward._tuned, "run", lambda *_, out, lse, **__: (out.zero_(), lse.zero_()))
    assert backends.resolve("triton_int8", DEVICE, torch.float32, 16) == "triton_int8"  # a launcher runs no kernel
    with pytest.raises(ValueError, match=r"triton_int8.*failed its check"):
        attend(*qkv)
    assert "triton_int8 attention kernel failed" in caplog.text


def sageattn_2(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, return_lse=False, **kwargs):
    """Exact, except that it centres the keys and adds the mean's score back in the inputs' dtype, as version 2 does."""
    assert tensor_layout == "NHD" and return_lse and (not is_causal or q.shape[1] == k.shape[1])
    mean = k.mean(1, keepdim=True)
    out, lse = oracle.exact(q, k - mean, v, scale=sm_scale, causal=is_causal)
    shift = (q.double() * mean.repeat_interleave(q.shape[2] // k.shape[2], 2)).sum(3).to(q.dtype)
    return out.to(q.dtype), lse.float() + shift.transpose(1, 2).float() * sm_scale


@pytest.fixture
def sage(hopper, monkeypatch):
    monkeypatch.setattr(int8, "triton_supports", lambda x: False)
    return lambda sageattn: hopper({"sageattention": types.SimpleNamespace(sageattn=sageattn)})


def test_sages_parts_merge_although_its_own_lse_is_too_coarse(sage):
    sage(sageattn_2)
    (q, k, v), _ = oracle.inputs(64, kv_heads=2, dim=64, dtype=torch.bfloat16)
    k, halves = k + 30, (slice(30), slice(30, None))
    expected, _ = oracle.exact(q, k, v)
    ours = [seqpar_kernels.attention(q, k[:, keys], v[:, keys], backend="sage") for keys in halves]
    raw = [sageattn_2(q, k[:, keys], v[:, keys], "NHD", sm_scale=0.125, return_lse=True) for keys in halves]
    errors = [oracle.relative_l2(seqpar_kernels.merge(*parts)[0], expected) for parts in (ours, raw)]
    assert errors[0] < 0.005 and errors[1] > 0.02
    assert backends.resolve("sage_attn", "cuda", torch.bfloat16, 128) == "sage"
    with pytest.raises(ValueError, match="no key_mask"):
        seqpar_kernels.attention(q, k, v, key_mask=torch.ones(2, 64, dtype=torch.bool), backend="sage")


def test_sageattention_1_is_refused_by_name(sage):
    sage(lambda q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, smooth_k=True, **kwargs: q)
    qkv, _ = oracle.inputs(dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="SageAttention 1"):
        seqpar_kernels.attention(*qkv, backend="sage")
    with pytest.raises(ValueError, match="other than 'auto' and the built-in backends, got 'sage'"):
        seqpar_kernels.register_backend("sage", sageattn_2)
