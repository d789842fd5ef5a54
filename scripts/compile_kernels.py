"""Compile the Triton kernels for sm80, sm90 and sm100, with no GPU, and check what comes out.

Every kernel must compile, fit in shared memory and spill no registers. Attention must use tensor cores, but for its
backward pass in float32. Exits non-zero otherwise. With a Triton older than the tiles were fitted for, spills are only
shown.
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

from seqpar_kernels.triton_ops import backward, forward, merge, norms, tiles, walk, wire

SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024, 100: 227 * 1024}
SMALL_SHARED_BYTES = 99 * 1024  # sm86, sm89 and sm120 use the sm80 tiles
ATTENTION = {
    "forward": forward.forward_kernel,
    "dq": backward.dq_kernel,
    "dk": backward.dkv_kernel,
    "dv": backward.dkv_kernel,
}
KERNELS = ATTENTION | {
    "lists": walk.list_kernel,
    "merge": merge.merge_kernel,
    "pack": wire.pack_kernel,
    "to_fp8": wire.to_fp8_kernel,
    "from_fp8": wire.from_fp8_kernel,
    "rms_norm_rope": norms.rms_norm_rope_kernel,
    "residual_norm": norms.residual_norm_kernel,
}
# What each kind of walk is given. A key mask is a band, except beside tiles.
WALKS = {"dense": (), "band": ("bounds",), "tiles": ("lists",), "tiles, band, mask": ("lists", "bounds", "key_mask")}


class Job(NamedTuple):
    kernel: str
    arch: int
    label: str
    types: dict[str, Any]  # all other arguments are int32
    constants: dict[str, Any]
    warps: int = 4
    stages: int = 3
    shared_limit: int = SMALL_SHARED_BYTES

    @property
    def title(self) -> str:
        return f"sm{self.arch} {self.kernel} {self.label}"


def attention_job(kernel: str, key: tuple[int, int, int], tile: tiles.Tile, last: bool, kind: str, resume: bool) -> Job:
    arch, itemsize, dim = key
    dtype = "bf16" if itemsize == 2 else "fp32"
    rows, keys = (f"tensordesc<{dtype}[1, {tokens}, 1, {dim}]>" for tokens in (tile.rows, tile.keys))
    types = {"q": rows, "dout": rows, "k": keys, "v": keys, "key_mask": "*u8", "scale": "fp32"}
    types |= {"lse": "*fp32", "delta": "*fp32", "out": "*fp32" if resume else f"*{dtype}"}
    types |= dict.fromkeys(("dq", "grad"), f"*{dtype}") | dict.fromkeys(("bounds", "lists"), "*i32")
    constants = {"DIM": dim, "VALUE_DIM": dim, "SIZE": 128 * ("tiles" in kind), "RESUME": resume, "lse_token": 1}
    constants |= tiles.config(tile).kwargs | dict.fromkeys({"lists", "bounds", "key_mask"} - set(WALKS[kind]))
    constants["OF_KEYS"] = kernel == "dk"
    label = f"{dtype} dim {dim} {tuple(tile)} {kind}{', resumed' * resume}"
    limit = SMALL_SHARED_BYTES if arch == 80 and last else SHARED_BYTES[arch]
    return Job(kernel, arch, label, types, constants, tile.warps, tile.stages, limit)


def jobs(everything: bool) -> Iterator[Job]:
    for kernel, kind in itertools.product(ATTENTION, WALKS):
        table = {"forward": tiles.LISTED if "tiles" in kind else tiles.FORWARD, "dq": tiles.DQ}.get(kernel, tiles.DKV)
        for key, candidates in table.items():
            for tile, resume in itertools.product(candidates, (False, True) if kernel == "forward" else (False,)):
                if everything or (key[1:] == (2, 128) and not resume and kind in ("dense", "tiles, band, mask")):
                    yield attention_job(kernel, key, tile, tile == candidates[-1], kind, resume)
    for arch, kernel in itertools.product(SHARED_BYTES, KERNELS.keys() - ATTENTION.keys()):
        yield Job(kernel, arch, "at Wan's sizes", *_at_wans_sizes(kernel), warps=8 if "norm" in kernel else 4)


def _at_wans_sizes(kernel: str) -> tuple[dict[str, Any], dict[str, Any]]:
    types: dict[str, Any] = dict.fromkeys(("x", "update", "weight", "out", "total", "normed", "own"), "*bf16")
    types |= dict.fromkeys(("cos", "sin", "gate", "gain", "shift"), "*fp32") | {"eps": "fp32", "lists": "*i32"}
    types |= dict.fromkeys(("send", "codes", "exponents", "keep"), "*u8")
    types |= {f"{name}_strides": ("i32",) * 2 for name in ("x", "update", "gate", "gain", "shift")}
    types |= {"tensors": ("*bf16",) * 3, "strides": (("i32",) * 4,) * 3}
    types |= {"outs": ("*bf16",) * 9, "lses": ("*fp32",) * 9}
    types |= {"out_strides": (("i32",) * 3,) * 9, "lse_strides": (("i32",) * 3,) * 9}
    constants = {"PARTS": 8, "TENSORS": 3, "ROWS": 16, "DIM": 128, "COLUMNS": 64, "FP8": True, "GROUPS": 64}
    return types, constants | {"width": 5120, "HEAD_DIM": 128, "BLOCK": 1024 if kernel == "lists" else 8192}


def _leaves(kinds: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], str]]:
    if isinstance(kinds, str):
        yield path, kinds
    else:
        for index, kind in enumerate(kinds):
            yield from _leaves(kind, (*path, index))


def check(job: Job) -> tuple[str, list[str]]:
    kernel = KERNELS[job.kernel]
    constants = {name: value for name, value in job.constants.items() if name in kernel.arg_names}
    signature = {name: "constexpr" if name in constants else job.types.get(name, "i32") for name in kernel.arg_names}
    # As at a real launch: pointers, strides and head sizes are multiples of 16.
    aligned = {
        (index, *path): [["tt.divisibility", 16]]
        for index, (name, kinds) in enumerate(signature.items())
        for path, kind in _leaves(kinds)
        if kind.startswith("*") or (kind == "i32" and re.search(r"^out_|dim$|^(?!lse).*strides", name))
    }
    try:
        compiled = triton.compile(
            ASTSource(kernel, signature, constants, aligned),
            target=GPUTarget("cuda", job.arch, 32),
            options={"num_warps": job.warps, "num_stages": job.stages},
        )
    except Exception as error:
        return job.title, [f"does not compile: {str(error)[-300:]}"]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = (int(re.findall(rf"{name}:(\d+)", usage)[0]) for name in ("REG", "STACK"))
    cores = [name for name in ("tcgen05.mma", "wgmma", "mma.sync") if name in compiled.asm["ptx"]]
    faults = []
    if compiled.metadata.shared > job.shared_limit:
        faults.append("needs too much shared memory")
    faults += ["spills"] * (stack > 0 and tiles.TUNED_COMPILER)
    if job.kernel in ATTENTION:
        faults += ["uses no tensor cores"] * (not cores and (job.kernel == "forward" or "bf16" in job.label))
        faults += ["does not load by TMA"] * (job.arch >= 90 and "cp.async.bulk.tensor" not in compiled.asm["ptx"])
    return f"{job.title}: {registers} registers, {stack} B stack, {compiled.metadata.shared} B shared, {cores}", faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="every head size, dtype and kind of walk")
    parser.add_argument("--only", default="", help="a regular expression for the lines to make, as 'sm90 forward'")
    flags = parser.parse_args()
    failed, work = 0, [job for job in jobs(flags.all) if re.search(flags.only, job.title)]
    with ProcessPoolExecutor() as pool:
        for line, faults in pool.map(check, work):
            print(f"FAIL {line}: {'; '.join(faults)}" if faults else f"ok   {line}", flush=True)
            failed += bool(faults)
    print(f"{len(work)} compiled, {failed} with faults")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
