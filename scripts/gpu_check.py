"""Check and time seqpar on one GPU, and write the results as JSON. It needs only torch, triton and pytest.

With no GPU it does the same at small sizes, in Triton's interpreter and over gloo; those times mean nothing.
"""

import argparse
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "kernels")]
GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"

import seqpar  # noqa: E402
import seqpar_kernels  # noqa: E402
from seqpar.comm import distributed  # noqa: E402
from seqpar.mesh import run_in_threads  # noqa: E402
from seqpar_kernels import contract, merging, selection  # noqa: E402
from seqpar_kernels.triton_ops import merge, norms, pack  # noqa: E402
from tests.support import oracle  # noqa: E402

DEVICE, DTYPE = ("cuda", torch.bfloat16) if GPU else ("cpu", torch.float16)
TOKENS, HEADS, DIM = (75600, 40, 128) if GPU else (128, 8, 16)
SHARD = TOKENS // 8
SHAPES = {  # (queries, keys, heads)
    "Ulysses of 8": (TOKENS, TOKENS, HEADS // 8),
    "a step of a ring of 8": (SHARD, SHARD, HEADS),
    "cross-attention": (SHARD, 512 if GPU else 8, HEADS),
}


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=DTYPE)


def milliseconds(run: Callable[[], object]) -> float:
    run()  # compiles and tunes
    if GPU:
        from triton.testing import do_bench

        return do_bench(run, rep=200, return_mode="median")
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start) * 1e3


def usable(x: torch.Tensor) -> list[str]:
    names = (name for name in selection.backends() if name not in ("reference", "fa3_hub"))
    return [name for name in names if seqpar_kernels.explain(x, x, x, backend=name).backend]


def contract_suite() -> dict[str, Any]:
    """Four processes, since compiling Triton's variants is most of the time and uses one core each."""
    groups = [
        "triton and bfloat16",
        "triton and float16 and not bfloat16",
        "triton and float32",
        "not triton or triton_ops",
    ]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "-p", "no:cacheprovider"]
    files = ["tests/backends/test_contract.py", "tests/backends/test_triton_ops.py"]
    jobs = [
        subprocess.Popen([*command, *files, "-k", group], cwd=ROOT, stdout=subprocess.PIPE, text=True)
        for group in (groups if GPU else ["float16 and prefill"])
    ]
    outputs = [job.communicate()[0] for job in jobs]
    failures = [line for output in outputs for line in re.findall(r"^(?:FAILED|ERROR) .*", output, re.MULTILINE)]
    summaries = [output.strip().rpartition("\n")[2] for output in outputs]
    return {"ok": not any(job.returncode for job in jobs), "summaries": summaries, "failures": failures}


def mesh_of_8() -> dict[str, Any]:
    errors = {}
    for ulysses, causal in ((8, False), (2, False), (2, True), (1, True)):
        qkv, options = oracle.inputs(1001 if GPU else 37, heads=8, dim=DIM, causal=causal, dtype=DTYPE, device=DEVICE)

        def job(mesh: seqpar.Mesh, qkv: Any = qkv, options: Any = options) -> list[torch.Tensor]:
            return oracle.with_grads(oracle.over_mesh(mesh), qkv, options)

        found, expected = (
            run_in_threads(job, ulysses, 8 // ulysses, device=DEVICE)[0],
            oracle.exact_with_grads(qkv, options),
        )
        oracle.assert_matches(found, expected, DTYPE)
        errors[f"{ulysses} x {8 // ulysses}{', causal' * causal}"] = oracle.relative_l2(found[0], expected[0])
    return {"relative L2 error": errors}


def one_rank_process_group() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0")
        distributed.start(None, dist.FileStore(f"{folder}/store", 1))
        try:
            world, (qkv, options) = distributed.world(), oracle.inputs(dtype=DTYPE, device=DEVICE)
            found = oracle.with_grads(oracle.over_mesh(seqpar.init()), qkv, options)
            oracle.assert_matches(found, oracle.exact_with_grads(qkv, options), DTYPE)
            for send in (qkv[0].flatten(), qkv[0].flatten() > 0):  # a mesh of one sends nothing, so do it here
                receive = torch.empty_like(send)
                world.all_to_all(send, [len(send)], receive, [len(send)]).wait()
                assert torch.equal(send, receive)
            return {"backend": dist.get_backend()}
        finally:
            distributed.finish()


def attention_times() -> dict[str, Any]:
    results = {}
    for label, (queries, keys, heads) in SHAPES.items():
        q, k, v = randn(1, queries, heads, DIM), randn(1, keys, heads, DIM), randn(1, keys, heads, DIM)
        times = {
            name: milliseconds(functools.partial(seqpar_kernels.attention, q, k, v, backend=name)) for name in usable(q)
        }
        flops, fastest = 4 * queries * keys * heads * DIM, min(times.values())
        results[label] = {
            n: {"ms": t, "TFLOP/s": flops / t / 1e9, "of the fastest": fastest / t} for n, t in times.items()
        }
        vendor = min(t for name, t in times.items() if name != "triton")
        results[label]["Triton's speed over the best vendor's (target 0.9)"] = vendor / times["triton"]
    return results


def ring_times() -> dict[str, Any]:
    """A rank's eight kernel calls and their merges, against one call on all the keys."""
    q, k, v = randn(1, SHARD, HEADS, DIM), randn(1, TOKENS, HEADS, DIM), randn(1, TOKENS, HEADS, DIM)

    def ring(kernel: Any) -> torch.Tensor:
        part = None
        for block in zip(k.chunk(8, 1), v.chunk(8, 1)):
            part = kernel.forward(q, *block, running=part, more=True)
        return part[0].to(DTYPE)

    kernels = [
        selection.kernel_for(contract.Inputs(q, k, v), contract.Options(DIM**-0.5, backend=name)) for name in usable(q)
    ]
    times = {
        x.name: [milliseconds(functools.partial(f, *a)) for f, a in ((ring, [x]), (x.forward, (q, k, v)))]
        for x in kernels
    }
    return {name: {"ms": steps, "over one call (target 1.03)": steps / one} for name, (steps, one) in times.items()}


def helper_times() -> dict[str, Any]:
    """Each fused kernel beside the torch operations that it replaces."""
    width, (q, k, v) = HEADS * DIM, randn(3, 1, SHARD, HEADS, DIM)
    x, weight, (gain, shift) = q.flatten(2), randn(width), randn(2, 1, 1, width).float()
    (cos, sin), buffer = randn(2, 1, SHARD, 1, DIM).float(), randn(8, SHARD, 3, HEADS // 8, DIM)
    running, part = merging.nothing(q, v), (v, randn(1, HEADS, SHARD).float())

    def rope() -> torch.Tensor:
        even, odd = F.rms_norm(x, (width,), weight).view(q.shape).unflatten(3, (-1, 2)).unbind(4)
        c, s = cos[..., ::2], sin[..., 1::2]
        return torch.stack([even * c - odd * s, even * s + odd * c], 4).to(DTYPE)

    pairs = {
        "merge": (lambda: merge.merge_into(*running, *part), lambda: seqpar_kernels.merge(running, part)),
        "pack": (
            lambda: pack.pack_qkv(q, k, v, buffer[1:], buffer[0], range(HEADS // 8), 0, 8),
            lambda: [
                buffer[:, :, i].copy_(t[0].unflatten(1, (8, -1)).transpose(0, 1)) for i, t in enumerate((q, k, v))
            ],
        ),
        "RMSNorm with RoPE": (lambda: norms.rms_norm_rope(x, weight, 1e-6, cos, sin), rope),
        "LayerNorm with modulation": (
            lambda: norms.layer_norm_modulate(x.float(), gain, shift, 1e-6, DTYPE),
            lambda: (F.layer_norm(x.float(), (width,)) * gain + shift).to(DTYPE),
        ),
    }
    return {
        name: {"fused ms": milliseconds(fused), "torch ms": milliseconds(plain)}
        for name, (fused, plain) in pairs.items()
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu_check.json"))
    output = parser.parse_args().output
    results: dict[str, Any] = {"device": torch.cuda.get_device_name() if GPU else "CPU", "torch": torch.__version__}
    steps = (contract_suite, mesh_of_8, one_rank_process_group, attention_times, ring_times, helper_times)
    for step in steps:
        start = time.perf_counter()
        try:
            result = {"ok": True} | step()
        except Exception:  # a GPU is scarce: go on, and learn all there is to learn
            result = {"ok": False, "error": traceback.format_exc()}
        results[step.__name__] = result | {"seconds": round(time.perf_counter() - start, 1)}
        print(step.__name__, json.dumps(results[step.__name__], indent=1), flush=True)
        output.write_text(json.dumps(results, indent=1))
    return 0 if all(results[step.__name__]["ok"] for step in steps) else 1


if __name__ == "__main__":
    sys.exit(main())
