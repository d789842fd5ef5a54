"""Each flash-attn adapter against a stand-in for each release."""

import contextlib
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

REFUSED = {"mask and causal", "MLA 576/512", "small tiles and mask", "tiles and causal"}


@pytest.fixture(params=standins.RELEASES)
def backend(request, hopper):
    name, modules = standins.RELEASES[request.param]
    hopper(modules())
    return name


@pytest.mark.slow
def test_the_contract(backend):
    served = {case: contract.check(backend, case, torch.float16) for case in contract.CASES}
    best = "forward" if "vllm" in backend else "both"
    refused = REFUSED if backend == "fa4" else REFUSED | {"tiles"}
    assert served == {case: "refused" if case in refused else best for case in contract.CASES}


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
    if case == "tiles" and backend != "fa4":  # it would be called for each head and row of tiles
        with pytest.raises(ValueError, match="it takes no tile map"):
            seqpar_kernels.attention(*qkv, **options, backend=backend)
    else:
        seqpar_kernels.attention(*qkv, **options, backend=backend)
        assert len(calls) == 1


@pytest.mark.parametrize(
    ("arch", "dense", "has_fa4", "sparse"),
    [
        (90, "auto", True, "fa4"),
        (90, "auto", False, "triton"),
        (90, "sage", True, "fa4"),
        (90, "sdpa", False, "triton"),
        (89, "sage", True, "triton_int8"),
        (120, "fa4", True, "triton"),
        (90, "triton_int8", True, "triton_int8"),
    ],
)
def test_sparse_calls_take_the_fastest_kernel_that_has_tiles(arch, dense, has_fa4, sparse, hopper, monkeypatch):
    pytest.importorskip("triton")
    hopper(standins.RELEASES["fa4 late"][1]() if has_fa4 else {})
    monkeypatch.setattr(self_test, "attention_is_correct", lambda *_: True)
    monkeypatch.setattr(self_test, "_passes_on", lambda *_: True)
    case = Case("cuda", arch, torch.float16, 128, 128, pattern="tiles", whole_tiles=True)
    assert selection.choose(selection.backend_for_tiles(dense, case), case, 1.0).name == sparse
    assert selection.choose("auto", case._replace(whole_tiles=False), 1.0).name == "triton"


@pytest.mark.parametrize(("tokens", "is_served"), [(256, True), (300, False)])
def test_fa4_is_refused_the_tiles_that_a_ring_cuts_through(tokens, is_served, hopper):
    hopper(standins.RELEASES["fa4 late"][1]())
    qkv, _ = oracle.inputs(tokens, batch=1, heads=1, dtype=torch.float16)
    pattern = seqpar_kernels.patterns.tiles(torch.ones(1, 1, *[-(-tokens // 128)] * 2, dtype=torch.bool))
    with contextlib.nullcontext() if is_served else pytest.raises(ValueError, match="that no ring cuts through"):
        found = run_in_threads(lambda mesh: oracle.over_mesh(mesh, backend="fa4")(*qkv, pattern=pattern), 1, 2)[0]
        oracle.assert_matches(found, oracle.exact(*qkv), torch.float16)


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
