"""One suite for every exact backend that this machine has, against float64."""

import pytest
import torch

import seqpar_kernels
from scripts.support import oracle
from scripts.support.threads import run_in_threads
from seqpar_kernels.backends import BUILT_IN
from tests.support import contract

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EXACT = [name for name, backend in BUILT_IN.items() if not backend.lossy]


def pytest_generate_tests(metafunc):
    named = metafunc.config.getoption("--backend")
    pairs = []
    for backend in [named] if named else ["auto", *(name for name in EXACT if name != "fa3_hub")]:
        for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
            x = torch.empty(1, 1, 1, 16, dtype=dtype, device=DEVICE)
            explanation = seqpar_kernels.explain(x, x, x, backend=backend)
            if explanation.backend:
                marks = [pytest.mark.slow] if backend == "triton" else []  # in the interpreter, or being compiled
                if backend == "triton" and DEVICE == "cpu" and dtype != torch.float16 and not named:
                    marks.append(pytest.mark.exhaustive)
                pairs.append(pytest.param(backend, dtype, id=f"{backend}-{str(dtype)[6:]}", marks=marks))
    assert pairs, explanation
    metafunc.parametrize(("backend", "dtype"), pairs)


@pytest.mark.parametrize("case", contract.CASES)
def test_serves_exactly_or_refuses_by_name(backend, dtype, case):
    served = contract.check(backend, case, dtype, DEVICE)
    if backend in ("auto", "sdpa", "reference") or (backend == "triton" and "MLA" not in case):
        assert served == "both"


def test_split_keys_merge_to_the_whole_and_sinks_count_once(backend, dtype):
    qkv, options = oracle.inputs(sinks=True, dtype=dtype, device=DEVICE)

    def in_parts(q, k, v, sinks):
        spans = [(slice(0, 20), sinks), (slice(20, 20), None), (slice(20, None), None)]
        parts = [seqpar_kernels.attention(q, k[:, s], v[:, s], sinks=x, backend=backend) for s, x in spans]
        return seqpar_kernels.merge(*parts)

    found = in_parts(*qkv, **options) if "vllm" in backend else oracle.with_grads(in_parts, qkv, options)
    oracle.assert_matches(found, oracle.exact_with_grads(qkv, options), dtype)


def test_chunked_prefill_equals_one_shot(backend, dtype):
    (q, k, v), options = oracle.inputs(kv_heads=2, sinks=True, causal=True, dtype=dtype, device=DEVICE)
    caches = [x.new_full((2, 50, 2, 16), torch.nan) for x in (k, v)]
    parts = [
        seqpar_kernels.attention_with_kvcache(
            q[:, a:b], *caches, a, k=k[:, a:b], v=v[:, a:b], **options, backend=backend
        )
        for a, b in ((0, 16), (16, 17), (17, 37))
    ]
    found = torch.cat([out for out, _ in parts], 1), torch.cat([lse for _, lse in parts], 2)
    oracle.assert_matches(found, oracle.exact(q, k, v, **options), dtype)


def test_each_cache_row_has_its_own_length(backend, dtype):
    (q, k, v), options = oracle.inputs(5, 20, batch=4, sinks=True, causal=True, dtype=dtype, device=DEVICE)
    lengths = [20, 3, 3, 0]
    out, lse = seqpar_kernels.attention_with_kvcache(q, k, v, torch.tensor(lengths), **options, backend=backend)
    for row, n in enumerate(lengths):
        expected = oracle.exact(q[row, None], k[row, None, :n], v[row, None, :n], **options)
        oracle.assert_matches((out[row, None], lse[row, None]), expected, dtype)


def test_strided_inputs(backend, dtype):
    (q, k, v), _ = oracle.inputs(dtype=dtype, device=DEVICE)
    q, k, v = q.mT.contiguous().mT, k.transpose(1, 2).contiguous().transpose(1, 2), v[:1].expand_as(v)
    oracle.assert_matches(seqpar_kernels.attention(q, k, v, backend=backend), oracle.exact(q, k, v), dtype)


@pytest.mark.parametrize("causal", [False, True])
def test_under_ulysses_and_a_ring(backend, dtype, causal):
    qkv, options = oracle.inputs(23, batch=1, heads=2, sinks=True, causal=causal, dtype=dtype, device=DEVICE)

    def job(mesh):
        attend = oracle.over_mesh(mesh, backend=backend)
        return attend(*qkv, **options) if "vllm" in backend else oracle.with_grads(attend, qkv, options)

    oracle.assert_matches(run_in_threads(job, 2, 2, device=DEVICE)[0], oracle.exact_with_grads(qkv, options), dtype)
