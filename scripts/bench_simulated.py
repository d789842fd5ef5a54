"""Every mesh of 8 ranks over slow links, SIMULATED: the transfers are real, and the kernel sleeps for a modelled time.

"blocking" is seqpar with overlap=False: a blocking Ulysses around an overlapped ring, which is what the peers run.
It keeps our all-to-all, which uses both directions of a link at once, as NCCL does and gloo alone does not.
"""

import argparse
import functools
import time
from typing import Any

import links
import torch
from torch import Tensor

import seqpar
import seqpar_kernels
from seqpar import bench
from seqpar.comm import Comm
from seqpar.planning.attention_cost import AttentionCost

RANKS, TOKENS, HEADS, HEAD_DIM = 8, 8192, 40, 16
ULYSSES_BYTES = AttentionCost(RANKS, 1, TOKENS, HEADS, HEAD_DIM, itemsize=4).sent_bytes()[0]


def measure(world: Comm, compute: float, runs: int) -> dict[str, Any]:
    flops = 4 * TOKENS**2 * HEADS * HEAD_DIM / RANKS / compute

    def sleeper(q: Tensor, k: Tensor, v: Tensor, **_: object) -> tuple[Tensor, Tensor]:
        end = time.perf_counter() + 4 * q.numel() * k.shape[1] / flops
        part = q.new_zeros(q.shape), q.new_zeros(q.shape[0], q.shape[2], q.shape[1])
        time.sleep(max(0.0, end - time.perf_counter()))
        return part

    seqpar_kernels.register_backend("sleeper", sleeper)
    x, contenders = torch.randn(1, TOKENS // RANKS, HEADS, HEAD_DIM, device=world.device), {}
    meshes = [(ulysses, overlap) for ulysses in (8, 4, 2, 1) for overlap in (True, False) if overlap or ulysses > 1]
    for ulysses, overlap in meshes:
        options = {"mesh": seqpar.init(ulysses, overlap=overlap), "lengths": [x.shape[1]] * RANKS, "backend": "sleeper"}
        contenders[f"{ulysses} {overlap}"] = functools.partial(seqpar.attention, x, x, x, **options)
    timings = bench.race(contenders | {"transfers": links.transfers_alone(world, ULYSSES_BYTES)}, world, runs)
    seconds = {name: timing.minimum for name, timing in timings.items()}
    link, rows = ULYSSES_BYTES / seconds["transfers"], []
    for ulysses, overlap in meshes:
        cost = AttentionCost(ulysses, RANKS // ulysses, TOKENS, HEADS, HEAD_DIM, overlap, 4, "cpu")
        rows.append((ulysses, overlap, seconds[f"{ulysses} {overlap}"], cost.seconds(flops, link, link, one_link=True)))
    return {"transfers": seconds["transfers"], "rows": rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compute", type=float, default=1.5, help="a rank's modelled seconds of attention")
    parser.add_argument("--ratio", type=float, default=0.5, help="Ulysses' transfer time over the compute")
    parser.add_argument("--runs", type=int, default=5)
    flags = parser.parse_args()
    rate = 8 * ULYSSES_BYTES / (flags.ratio * flags.compute) / 0.956
    result = links.run_ranks(RANKS, rate, {"compute": flags.compute, "runs": flags.runs})
    print(f"simulated; {rate / 1e6:.0f} Mb/s, compute {flags.compute} s, transfers alone {result['transfers']:.2f} s")
    print("| mesh | schedule | seconds | planner's model |\n|---|---|---|---|")
    for ulysses, overlap, seconds, predicted in result["rows"]:
        schedule = "both" if ulysses == 1 else "seqpar" if overlap else "blocking"
        print(f"| {ulysses} x {RANKS // ulysses} | {schedule} | {seconds:.2f} | {predicted:.2f} |")
    ours = min(seconds for _, overlap, seconds, _ in result["rows"] if overlap)
    theirs = min(seconds for ulysses, overlap, seconds, _ in result["rows"] if not overlap or ulysses == 1)
    print(f"best blocking mesh over our best: {theirs / ours:.2f}")


if __name__ == "__main__" and not links.serve(measure):
    main()
