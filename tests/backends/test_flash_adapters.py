"""Each flash-attn adapter against a stand-in for each release."""

import types
from dataclasses import replace
from unittest import mock

import pytest
import torch

import seqpar_kernels
from scripts.support import oracle
from scripts.support.threads import run_in_threads
from seqpar_kernels import selection
from seqpar_kernels.backends import self_test
from seqpar_kernels.contract import Case
from seqpar_kernels.fused import operators
from tests.backends import standins
from tests.support import contract

REFUSED = {"mask and causal", "MLA 576/512"}


@pytest.fixture(params=standins.RELEASES)
def backend(request, hopper):
    name, modules = standins.RELEASES[request.param]
    hopper(modules())
    return name


@pytest.mark.slow
def test_the_contract(backend):
    served = {case: contract.check(backend, case, torch.float16) for case in contract.CASES}
    best = "forward" if "vllm" in backend else "both"
    assert served == {case: "refused" if case in REFUSED else best for case in contract.CASES}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"mask": "prefix"}, {"causal": True}])
@pytest.mark.parametrize("degrees", [(1, 3), (3, 1), (2, 2)])
def test_under_each_scheduler(backend, degrees, options):
    qkv, options = oracle.inputs(sinks=True, kv_heads=2, dtype=torch.float16, **options)

    def job(mesh):
        attend = oracle.over_mesh(mesh, backend=backend)
        return attend(*qkv, **options) if "vllm" in backend else oracle.with_grads(attend, qkv, options)

    oracle.assert_matches(run_in_threads(job, *degrees)[0], oracle.exact_with_grads(qkv, options), torch.float16)


def test_a_release_that_we_do_not_know_is_refused(hopper):
    x = torch.ones(1, 2, 1, 8).half()
    hopper(standins.fa4("bundled"))
    with pytest.raises(ValueError, match=r"'fa4'.*return_lse"):
        seqpar_kernels.attention(x, x, x, backend="fa4")
    hopper(
        {"flash_attn_interface": standins.module(_flash_attn_forward=("q, k, v, softmax_scale, causal, novel", None))}
    )
    with pytest.raises(ValueError, match=r"'fa3'.*novel"):
        seqpar_kernels.attention(x, x, x, backend="fa3")
    hopper(standins.fa2("2.5.9"))
    with pytest.raises(ValueError, match=r"older than 2\.6"):
        seqpar_kernels.attention(x, x, x, backend="fa2")


@pytest.mark.parametrize(("ulysses", "ring", "margin"), [(1, 2, 8), (2, 1, None)])
def test_fa3_leaves_sms_free_while_a_transfer_is_in_flight(ulysses, ring, margin, hopper, monkeypatch):
    margins, check = set(), standins._check
    monkeypatch.setattr(standins, "_check", lambda a: (margins.add(a["sm_margin"]), check(a))[1])
    hopper({"flash_attn_interface": standins.fa3("2.8.3")})
    qkv, options = oracle.inputs(dtype=torch.float16)
    run_in_threads(lambda mesh: oracle.with_grads(oracle.over_mesh(mesh), qkv, options), ulysses, ring)
    assert margins == {margin}


@pytest.mark.parametrize("case", ["window", "packed", "packed and causal", "tiles"])
def test_a_pattern_that_the_release_has_is_one_call(backend, case, monkeypatch):
    calls, check = [], standins._check
    monkeypatch.setattr(standins, "_check", lambda a: (calls.append(a), check(a))[1])
    qkv, options = oracle.inputs(**contract.CASES[case], dtype=torch.float16)
    if case == "packed and causal":  # a sequence of one token is not cut by a diagonal, and would start a new call
        options["pattern"] = seqpar_kernels.patterns.packed([0, 5, 11, 37])
    seqpar_kernels.attention(*qkv, **options, backend=backend)
    assert len(calls) == (3 if case == "tiles" and backend != "fa4" else 1)


@pytest.fixture
def checked(monkeypatch):
    """The checks at first use run, on CPU tensors."""
    monkeypatch.setattr(operators, "_passed", set())
    monkeypatch.setattr(operators, "_failed", set())
    cpu = torch.device("cpu")
    monkeypatch.setattr(self_test, "attention_is_correct", lambda *call: self_test._passes_on(*call, cpu))


@pytest.mark.parametrize("release", ["fa2 2.8", "fa3 2.8.3", "fa4 late"])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"key_mask": torch.ones(1, 5, dtype=torch.bool)}], ids=list)
def test_auto_passes_over_a_library_that_imports_but_cannot_run(release, options, hopper, checked, monkeypatch, caplog):
    name, modules = standins.RELEASES[release]
    hopper(modules())
    monkeypatch.setattr(selection, "BUILT_IN", {key: selection.BUILT_IN[key] for key in (name, "sdpa", "reference")})
    qkv = [torch.randn(1, 5, 2, 16).half().requires_grad_()] * 3
    assert seqpar_kernels.explain(*qkv, **options).backend == name

    operators._passed.clear()
    monkeypatch.setattr(standins, "attend", mock.Mock(side_effect=RuntimeError("no kernel image")))
    assert seqpar_kernels.explain(*qkv, **options).skipped[name] == "it failed its check on this GPU"
    assert "no kernel image" in caplog.text


@pytest.mark.parametrize("name", ["triton", "triton_int8"])
def test_the_check_fills_the_gpu_so_that_it_sees_a_fault_in_late_programs(name, checked, monkeypatch):
    pytest.importorskip("triton")
    with mock.patch("torch.cuda.get_device_properties", lambda _: types.SimpleNamespace(multi_processor_count=148)):
        assert 4 * self_test._batch_size(torch.device("cuda")) >= 3 * 148
    monkeypatch.setattr(self_test, "_batch_size", lambda _: 2)
    kernels, case = selection.BUILT_IN[name].load(), Case("cpu", None, torch.float16, 16, 16)

    def wrong_in_the_last_row(*args, **keywords):
        out, lse = kernels.forward(*args, **keywords)
        out[1:] = 0
        return out, lse

    assert self_test.attention_is_correct("right", kernels, case._replace(masked=True, pattern="tiles"))
    assert not self_test.attention_is_correct("wrong", replace(kernels, forward=wrong_in_the_last_row), case)
