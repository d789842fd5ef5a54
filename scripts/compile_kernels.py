"""Compile the Triton kernels for sm80, sm86, sm89, sm90, sm100 and sm120, with no GPU, and check what comes out.

Every kernel must compile, fit in shared memory and spill no registers. Attention must use tensor cores (except for its
backward pass in float32), and its loops must load q, k, v and dout asynchronously: by TMA on sm90 and sm100, and 16
bytes at a time elsewhere. Where the loops multiply with `mma.sync`, each one's instructions per MFLOP are printed, and
the forward's main loop at Wan's head size must stay under 1,000, or for `triton_int8` under SageAttention 1.0.6's
1,221. Exits non-zero otherwise. With a Triton older than the tiles were fitted for, spills and instruction counts
are only shown.
"""

import argparse
import itertools
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import torch

from seqpar_kernels.triton_ops import tiles

if __package__:
    from . import cubin, kernel_launches
else:
    import cubin
    import kernel_launches

Attention, OtherKernel = kernel_launches.Attention, kernel_launches.OtherKernel

SHARED_KILOBYTES = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
MAX_INSTRUCTIONS_PER_MFLOP = {"forward": 1000, "int8_forward": 1221}


def _table(kernel: str, mask_kind: str) -> tiles.Table:
    if kernel == "forward":
        return tiles.LISTED if "tiles" in mask_kind else tiles.FORWARD
    if kernel == "int8_forward":
        return tiles.INT8_LISTED if "tiles" in mask_kind else tiles.INT8
    return tiles.DQ if kernel == "dq" else tiles.DKV


def jobs(everything: bool) -> Iterator[Attention | OtherKernel]:
    kernels = ("forward", "int8_forward", "dq", "dk", "dv")
    for arch, kernel, mask_kind in itertools.product(SHARED_KILOBYTES, kernels, kernel_launches.MASK_KINDS):
        for (family, itemsize, dim), candidates in _table(kernel, mask_kind).items():
            if family != tiles.family_of_arch(arch):
                continue
            dtype = torch.float32 if itemsize == 4 else torch.bfloat16
            for tile in candidates[-1:] if mask_kind == "small tiles" else candidates:
                for resume in (False, True) if "forward" in kernel else (False,):
                    job = Attention(kernel, arch, dtype, dim, tile, mask_kind, resume)
                    if everything or _runs_by_default(job, tile == candidates[0]):
                        yield job
    for arch in SHARED_KILOBYTES if everything else (89, 90, 120):
        for kernel in kernel_launches.OTHER_KERNELS:
            if arch >= 89 or kernel not in kernel_launches.NEED_FP8:
                yield OtherKernel(kernel, arch)


def _runs_by_default(job: Attention, first_candidate: bool) -> bool:
    """The tests use the default run, so it compiles only bfloat16 at Wan's head size, with the main kinds of mask."""
    if (job.dtype, job.dim, job.resume) != (torch.bfloat16, kernel_launches.DIM, False):
        return False
    if job.kernel == "int8_forward":
        return first_candidate and (job.mask_kind == "dense" or (job.arch, job.mask_kind) == (89, "tiles"))
    if job.kernel == "forward" and job.mask_kind == "dense":
        return True
    return first_candidate and job.mask_kind == ("tiles" if job.kernel == "forward" else "tiles, band, mask")


def is_held_to_the_bound(job: Attention) -> bool:
    """The instruction bound exempts small tiles, which do less work for each load, and a key mask with a tile map."""
    is_wans = (job.dtype, job.dim, job.tile.rows) == (torch.bfloat16, kernel_launches.DIM, 128)
    return job.kernel in MAX_INSTRUCTIONS_PER_MFLOP and is_wans and "mask" not in job.mask_kind


def attention_faults(job: Attention, ptx: str, loops: list[cubin.Loop]) -> Iterator[str]:
    if not loops:
        yield "has no main loop"
        return
    if (job.kernel == "forward" or job.dtype != torch.float32) and not re.search(r"tcgen05\.mma|wgmma|mma\.sync", ptx):
        yield "uses no tensor cores"
    if job.kernel == "int8_forward" and not re.search(r"mma\S*\.s8\.s8|kind::i8", ptx):
        yield "does not compute its scores in int8"
    if any(loop.blocking_tile_loads for loop in loops):
        yield "has a blocking load of q, k, v or dout in a main loop"
    if tiles.family_of_arch(job.arch) in tiles.TMA_FAMILIES:
        if "cp.async.bulk.tensor" not in ptx:  # with warp specialisation, the loads have a loop of their own
            yield "does not load by TMA"
        return
    if not all(loop.count(r"LDGSTS.*\.128") for loop in loops):
        yield "has a main loop with no asynchronous 16-byte loads"
    # The first loop takes the steps that need no mask. The second takes the few at the edges.
    cost = loops[0].instructions_per_mflop or 0
    if tiles.TUNED_COMPILER and is_held_to_the_bound(job) and cost >= (bound := MAX_INSTRUCTIONS_PER_MFLOP[job.kernel]):
        yield f"its main loop is not under {bound} instructions per MFLOP"


def check(job: Attention | OtherKernel) -> tuple[str, list[str]]:
    """Compile one kernel, and return a line that describes it with a list of its faults."""
    try:
        compiled = job.compile()
    except Exception as error:
        return job.title, [f"does not compile: {str(error)[-300:]}"]
    registers, stack, loops = cubin.read(compiled.asm["cubin"])
    line, faults = f"{job.title}: {registers} registers, {stack} B stack, {compiled.metadata.shared} B shared", []
    if compiled.metadata.shared > SHARED_KILOBYTES[job.arch] * 1024:
        faults.append("needs too much shared memory")
    if stack and tiles.TUNED_COMPILER:
        faults.append("spills in a main loop" if any(loop.spills for loop in loops) else "spills")
    if isinstance(job, Attention):
        faults += attention_faults(job, compiled.asm["ptx"], loops)
        if costs := [str(loop.instructions_per_mflop) for loop in loops if loop.instructions_per_mflop]:
            line += f", {' and '.join(costs)} instructions per MFLOP"
    return line, faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="every tile, head size, dtype and kind of mask")
    parser.add_argument("--only", default="", help="a regular expression for the lines to make, as 'sm90 forward'")
    parser.add_argument("--processes", type=int, help="how many kernels compile at once (default: one for each core)")
    flags = parser.parse_args()
    failed, work = 0, [job for job in jobs(flags.all) if re.search(flags.only, job.title)]
    if not work:
        parser.error(f"--only {flags.only!r} matches no kernel; without --all, only some of them are listed")
    with ProcessPoolExecutor(flags.processes) as pool:
        for line, faults in pool.map(check, work):
            print(f"FAIL {line}: {'; '.join(faults)}" if faults else f"ok   {line}", flush=True)
            failed += bool(faults)
    print(f"{len(work)} compiled, {failed} with faults")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
