"""Each backend on one GPU, forward and backward, against float64."""

import pytest
import torch

import seqpar_kernels
from scripts.support import oracle
from seqpar_kernels import patterns
from tests.gpu.inside.recording import Launches

BF16, FP16 = torch.bfloat16, torch.float16


def check(backend, **case):
    qkv, options = oracle.inputs(**{"tokens": 45, "dim": 64, "dtype": BF16, "device": "cuda"} | case)
    with Launches() as launches:
        found = oracle.with_grads(seqpar_kernels.attention, qkv, options | {"backend": backend})
    oracle.assert_matches(found, oracle.exact_with_grads(qkv, options), qkv[0].dtype)
    return {name for name in launches.names() if "_attention" in name}


@pytest.mark.parametrize("kv_heads", [4, 2])
@pytest.mark.parametrize(
    ("backend", "operator", "case"),
    [
        ("cudnn", "cudnn_attention", {"causal": True}),
        ("sdpa", "flash_attention", {"dtype": FP16, "causal": True}),
        ("sdpa", "efficient_attention", {"dtype": torch.float32}),
        ("sdpa", "efficient_attention", {"mask": "random", "causal": True}),
    ],
)
def test_torchs_operators(backend, operator, case, kv_heads):
    assert check(backend, kv_heads=kv_heads, **case) == {operator, f"{operator}_backward"}


CASES = {
    "dense": {},
    "causal with more keys": {"keys": 150, "causal": True},
    "one key": {"keys": 1},
    "a hidden row, and sinks": {"mask": "row", "sinks": True},
    "odd head_dim": {"dim": 20, "dtype": FP16},
    "head_dim 128, grouped": {"dim": 128, "kv_heads": 1, "tokens": 140, "batch": 1},
    "window": {"pattern": patterns.window(7, 3)},
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_against_float64(backend, case):
    check(backend, **CASES[case])


def test_tiles():
    keep = torch.rand(1, 2, 3, 3, generator=torch.Generator().manual_seed(0)) < 0.6
    check("auto", tokens=300, batch=1, heads=2, pattern=patterns.tiles(keep.cuda(), 128))


def test_a_head_dim_with_no_flash_backward_on_some_cards():
    flash = torch.cuda.get_device_capability() in ((8, 0), (9, 0), (10, 0))
    assert ("flash_attention_backward" if flash else "efficient_attention_backward") in check("sdpa", dim=208)


def test_cudnn_is_not_asked_about_on_every_call(monkeypatch):
    asked, can_use = [], torch.backends.cuda.can_use_cudnn_attention
    monkeypatch.setattr(torch.backends.cuda, "can_use_cudnn_attention", lambda x: asked.append(x) or can_use(x))
    x = torch.ones(1, 2, 1, 40, dtype=FP16, device="cuda")  # no other test has this head_dim
    for _ in range(3):
        seqpar_kernels.attention(x, x, x, backend="cudnn")
    assert len(asked) == 1
