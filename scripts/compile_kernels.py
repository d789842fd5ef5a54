"""Compile the Triton kernels for sm80, sm90 and sm100, with no GPU, and check what comes out.

Every forward tile must use tensor cores, spill no registers and fit in shared memory; every other kernel must
compile and fit. Exits non-zero otherwise. With a Triton older than the tiles were fitted for, spills are only shown.
"""

import argparse
import itertools
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from seqpar_kernels.triton_ops import backward, forward, merge, norms, pack, tiles

SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024, 100: 227 * 1024}
SMALL_SHARED_BYTES = 99 * 1024  # sm86, sm89 and sm120 use the sm80 tiles
KERNELS = {
    "forward": forward.forward_kernel,
    "dq": backward.dq_kernel,
    "dkv": backward.dkv_kernel,
    "merge": merge.merge_kernel,
    "pack": pack.pack_kernel,
    "rms_norm_rope": norms.rms_norm_rope_kernel,
    "layer_norm_modulate": norms.layer_norm_modulate_kernel,
}


class Job(NamedTuple):
    kernel: str
    arch: int
    label: str
    types: dict[str, Any]  # all other arguments are int32
    constants: dict[str, Any]
    warps: int = 4
    stages: int = 3
    shared_limit: int = SMALL_SHARED_BYTES


def attention_job(
    kernel: str, key: tuple[int, int, int], tile: tiles.Tile, last: bool, masked: bool, resume: bool
) -> Job:
    arch, itemsize, dim = key
    dtype = "bf16" if itemsize == 2 else "fp32"
    rows, keys = (f"tensordesc<{dtype}[1, {tokens}, 1, {dim}]>" for tokens in (tile.rows, tile.keys))
    types = {"q": rows, "dout": rows, "k": keys, "v": keys, "key_mask": "*u8", "scale": "fp32"}
    types |= {"lse": "*fp32", "delta": "*fp32", "out": "*fp32" if resume else f"*{dtype}"}
    types |= dict.fromkeys(("dq", "dk", "dv"), f"*{dtype}")
    constants = {"DIM": dim, "VALUE_DIM": dim, "MASKED": masked, "RESUME": resume, "lse_token": 1}
    constants |= tiles.config(tile).kwargs | ({} if masked else {"key_mask": None})
    label = f"{dtype} dim {dim} {tuple(tile)}{' masked' * masked}{' resumed' * resume}"
    limit = SMALL_SHARED_BYTES if arch == 80 and last else SHARED_BYTES[arch]
    return Job(kernel, arch, label, types, constants, tile.warps, tile.stages, limit)


def jobs(everything: bool) -> Iterator[Job]:
    flags = list(itertools.product((False, True), repeat=2)) if everything else [(False, False), (True, True)]
    for key, candidates in tiles.FORWARD.items():
        for tile, (masked, resume) in itertools.product(candidates, flags):
            yield attention_job("forward", key, tile, tile == candidates[-1], masked, resume)
    for key, candidates in tiles.BACKWARD.items():
        for kernel, tile in itertools.product(("dq", "dkv"), candidates):
            if everything or (key[1:] == (2, 128) and tile == candidates[0]):
                yield attention_job(kernel, key, tile, tile == candidates[-1], True, False)
    for arch in SHARED_BYTES:
        types: dict[str, Any] = dict.fromkeys(("new_out", "q", "k", "v", "send", "own", "x", "weight"), "*bf16")
        types |= dict.fromkeys(("out", "lse", "new_lse", "cos", "sin", "gain", "shift"), "*fp32") | {"eps": "fp32"}
        types |= dict.fromkeys(("q_strides", "k_strides", "v_strides"), ("i32",) * 4)
        for kernel in ("merge", "pack", "rms_norm_rope", "layer_norm_modulate"):
            yield Job(kernel, arch, "Wan's width", types, {"ROWS": 16, "DIM": 128, "WIDTH": 8192}, warps=8)


def check(job: Job) -> tuple[str, list[str]]:
    kernel = KERNELS[job.kernel]
    constants = {name: value for name, value in job.constants.items() if name in kernel.arg_names}
    signature = {name: "constexpr" if name in constants else job.types.get(name, "i32") for name in kernel.arg_names}
    # As at a real launch: pointers, strides and head sizes are multiples of 16.
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, (name, kind) in enumerate(signature.items())
        if str(kind).startswith("*") or (kind == "i32" and name.startswith(("out_", "value_dim", "dim", "width")))
    }
    title = f"sm{job.arch} {job.kernel} {job.label}"
    try:
        compiled = triton.compile(
            ASTSource(kernel, signature, constants, aligned),
            target=GPUTarget("cuda", job.arch, 32),
            options={"num_warps": job.warps, "num_stages": job.stages},
        )
    except Exception as error:
        return title, [f"does not compile: {str(error)[-300:]}"]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = (int(re.findall(rf"{name}:(\d+)", usage)[0]) for name in ("REG", "STACK"))
    cores = [name for name in ("tcgen05.mma", "wgmma", "mma.sync") if name in compiled.asm["ptx"]]
    faults = []
    if compiled.metadata.shared > job.shared_limit:
        faults.append("needs too much shared memory")
    if job.kernel == "forward":
        faults += ["uses no tensor cores"] * (not cores) + ["spills"] * (stack > 0 and tiles.TUNED_COMPILER)
        faults += ["does not load by TMA"] * (job.arch >= 90 and "cp.async.bulk.tensor" not in compiled.asm["ptx"])
    return f"{title}: {registers} registers, {stack} B stack, {compiled.metadata.shared} B shared, {cores}", faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="every mix of mask and resume, and every backward tile")
    failed, work = 0, list(jobs(parser.parse_args().all))
    with ProcessPoolExecutor() as pool:
        for line, faults in pool.map(check, work):
            print(f"FAIL {line}: {'; '.join(faults)}" if faults else f"ok   {line}", flush=True)
            failed += bool(faults)
    print(f"{len(work)} compiled, {failed} with faults")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
