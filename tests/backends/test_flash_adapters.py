"""Each flash-attn adapter against a stand-in for each release."""

import pytest
import torch

import seqpar_kernels
from tests.backends import standins
from tests.support import contract, oracle
from tests.support.threads import run_in_threads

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
