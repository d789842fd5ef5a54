import types

import pytest
import torch

import seqpar_kernels
from scripts.support import oracle
from seqpar.cli.main import main
from seqpar_kernels import Capabilities, selection
from tests.backends import standins
from tests.support import contract

X = torch.ones(2, 5, 4, 8)


@pytest.fixture(autouse=True)
def _no_registered_backends(monkeypatch):
    monkeypatch.setattr(selection, "_registered", {})


def test_the_environment_is_read_on_each_call(monkeypatch):
    assert seqpar_kernels.explain(X, X, X).backend == "sdpa"
    monkeypatch.setenv("SEQPAR_BACKEND", "reference")
    assert seqpar_kernels.explain(X, X, X).backend == "reference"
    assert seqpar_kernels.explain(X, X, X, backend="sdpa").backend == "sdpa"
    monkeypatch.setenv("SEQPAR_BACKEND", "fa9")
    with pytest.raises(ValueError, match=r"SEQPAR_BACKEND.*fa9"):
        seqpar_kernels.attention(X, X, X)


def test_auto_prefers_vendor_kernels_and_says_why_not(hopper):
    hopper({"flash_attn_interface": standins.fa3("2.8.3")})
    assert seqpar_kernels.explain(*[X.half()] * 3).backend == "fa3"
    explanation = seqpar_kernels.explain(*[X.half()] * 3, causal=True, key_mask=torch.ones(2, 5) > 0)
    assert explanation.backend == "triton"
    assert "not fa3: it cannot combine causal with key_mask" in str(explanation)


@pytest.mark.slow
def test_a_broken_flash_attn_is_skipped_quietly_and_named_by_doctor(hopper, tmp_path, monkeypatch, capsys, recwarn):
    (tmp_path / "flash_attn_interface.py").write_text("raise OSError('undefined symbol: _ZN3c10')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    assert seqpar_kernels.explain(*[X.half()] * 3).backend != "fa3"
    assert not recwarn and capsys.readouterr() == ("", "")
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert "installed but does not import: undefined symbol" in report and "NCCL_P2P_DISABLE=1" in report


def test_a_registered_backend_runs_when_named_and_by_auto_only_if_exact():
    def forward(q, k, v, *, scale, causal, key_mask):
        assert k.shape == q.shape  # it has not claimed GQA
        return oracle.exact(q, k, v, scale=scale, causal=causal, dtype=q.dtype)

    seqpar_kernels.register_backend("mine", forward, capabilities=Capabilities(causal="top-left"))
    assert seqpar_kernels.explain(X, X, X).backend == "sdpa"
    served = [contract.check("mine", case, torch.float32) for case in ("GQA", "causal", "mask")]
    assert served == ["forward", "forward", "refused"]
    seqpar_kernels.register_backend("mine", forward, lossy=False)
    assert seqpar_kernels.explain(X, X, X).backend == "mine"
    with pytest.raises(ValueError, match="name"):
        seqpar_kernels.register_backend("fa3", forward)


def test_a_backend_that_returns_out_alone_is_caught_at_batch_2():
    seqpar_kernels.register_backend("bare", lambda q, k, v, **_: v)
    with pytest.raises(ValueError, match=r"must return a tuple \(out, lse\)"):
        seqpar_kernels.attention(X, X, X, backend="bare")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("q", X[0]), ("q", X.long()), ("q", None), ("k", X[:1]), ("k", X[..., :4]), ("k", X.half()),
        ("k", X.to("meta")),
        ("v", X[:, :3]), ("v", X[:, :, :2]), ("scale", float("nan")), ("scale", "1"), ("causal", "yes"),
        ("key_mask", torch.ones(2, 4) > 0), ("key_mask", torch.ones(2, 5)), ("sinks", torch.ones(3)),
        ("backend", "fa9"), ("backend", "fa2"), ("dropout_p", 0.1), ("window_size", (3, 3)),
    ],
)  # fmt: skip
def test_bad_input_is_named(name, value):
    with pytest.raises(ValueError, match=rf"^(unknown )?{name}\b"):
        seqpar_kernels.attention(**{"q": X, "k": X, "v": X, name: value})


@pytest.mark.parametrize("lengths", [6, -1, [1], [1.0, 2.0], None])
def test_bad_cache_lengths_are_named(lengths):
    with pytest.raises(ValueError, match="cache_seqlens"):
        seqpar_kernels.attention_with_kvcache(X, X, X, lengths)


@pytest.mark.parametrize("parts", [(), (X,), ((X, X),), ((X, torch.ones(2, 4, 5)), (X[:1], torch.ones(1, 4, 5)))])
def test_bad_parts_are_named(parts):
    with pytest.raises(ValueError, match="parts"):
        seqpar_kernels.merge(*parts)


def test_merging_nothing_with_nothing_gives_no_nan():
    out, lse = torch.zeros_like(X, requires_grad=True), torch.full((2, 4, 5), -torch.inf, requires_grad=True)
    merged, total = seqpar_kernels.merge((out, lse), (out, lse))
    torch.autograd.backward((merged, total), (torch.ones_like(merged), torch.ones_like(total)))
    assert not merged.any() and (total == -torch.inf).all() and not out.grad.any() and not lse.grad.any()


@pytest.mark.slow
def test_attention_compiles_whole_with_gradients_through_lse():
    qkv, options = oracle.inputs(sinks=True, mask="row", causal=True)
    compiled = torch.compile(seqpar_kernels.attention, fullgraph=True, backend="aot_eager")
    oracle.assert_matches(oracle.with_grads(compiled, qkv, options), oracle.exact_with_grads(qkv, options))


def test_a_private_operator_that_torch_has_moved_fails_only_its_backend(monkeypatch):
    monkeypatch.setattr(torch.ops, "aten", types.SimpleNamespace())
    assert seqpar_kernels.explain(X, X, X).backend == "reference"
    assert torch.allclose(seqpar_kernels.attention(X, X, X, pattern=seqpar_kernels.patterns.window(1, 1))[0], X)
    with pytest.raises(ValueError, match=r"'sdpa'.*aten\._scaled_dot_product_flash_attention_for_cpu"):
        seqpar_kernels.attention(X, X, X, backend="sdpa")


@pytest.mark.parametrize(("backend", "lines"), [("auto", 1), ("mine", 1), ("reference", 0)])
def test_falling_back_to_reference_on_a_gpu_is_logged_once(backend, lines, hopper, caplog):
    """No fused kernel takes float64 on a GPU. A backend that does still needs `reference` for a window's edges."""
    selection._log_reference_fallback.cache_clear()
    selection._edge_kernel.cache_clear()
    seqpar_kernels.register_backend("mine", lambda q, k, v, scale, **_: oracle.exact(q, k, v, scale=scale))
    for _ in range(2):
        seqpar_kernels.attention(*[X.double()] * 3, pattern=seqpar_kernels.patterns.window(1, 1), backend=backend)
    assert sum("no fused attention kernel" in record.getMessage() for record in caplog.records) == lines
