"""Every mesh of 8 ranks over slow links, SIMULATED: the transfers are real, and the kernel sleeps for a modelled time.

"blocking" is seqpar with overlap=False: a blocking Ulysses around an overlapped ring. "peers'" is that schedule over
gloo's plain all-to-all, which is what they run; its two directions take turns, which the planner does not model.
"""

import argparse
import functools
import os
import time
from unittest import mock

import links
import torch
from torch import Tensor

import seqpar
import seqpar_kernels
from seqpar import bench
from seqpar.comm import Comm
from seqpar.planning.attention_cost import AttentionCost

RANKS, TOKENS, HEADS, HEAD_DIM = 8, 8192, 40, 16
DEGREES, SCHEDULES = (8, 4, 2, 1), ("seqpar", "blocking", "peers'")
FLOPS = 4 * TOKENS**2 * HEADS * HEAD_DIM / RANKS
ULYSSES_BYTES = AttentionCost(RANKS, 1, TOKENS, HEADS, HEAD_DIM, itemsize=4).sent_bytes()[0]


def measure(world: Comm, compute: float, runs: int) -> dict[str, float]:
    def sleeper(q: Tensor, k: Tensor, v: Tensor, **_: object) -> tuple[Tensor, Tensor]:
        end = time.perf_counter() + 4 * q.numel() * k.shape[1] / FLOPS * compute
        part = q.new_zeros(q.shape), q.new_zeros(q.shape[0], q.shape[2], q.shape[1])
        time.sleep(max(0.0, end - time.perf_counter()))
        return part

    seqpar_kernels.register_backend("sleeper", sleeper)
    x, contenders = torch.randn(1, TOKENS // RANKS, HEADS, HEAD_DIM, device=world.device), {}
    for ulysses in DEGREES:
        for schedule in SCHEDULES if ulysses > 1 else SCHEDULES[:1]:
            # Told that the ranks share a node, seqpar keeps the plain all-to-all.
            with mock.patch.dict(os.environ, {"LOCAL_WORLD_SIZE": str(RANKS)} if schedule == "peers'" else {}):
                mesh = seqpar.init(ulysses, overlap=schedule == "seqpar")
            options = {"mesh": mesh, "lengths": [x.shape[1]] * RANKS, "backend": "sleeper"}
            contenders[f"{ulysses} {schedule}"] = functools.partial(seqpar.attention, x, x, x, **options)
    timings = bench.time_interleaved(
        contenders | {"transfers": links.transfers_alone(world, ULYSSES_BYTES)}, world, runs
    )
    return {name: timing.minimum for name, timing in timings.items()}


def modelled(ulysses: int, overlap: bool, compute: float, transfers: float) -> float:
    cost = AttentionCost(ulysses, RANKS // ulysses, TOKENS, HEADS, HEAD_DIM, overlap, 4, "cpu")
    return cost.seconds(FLOPS / compute, ULYSSES_BYTES / transfers, ULYSSES_BYTES / transfers, one_link=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compute", type=float, default=1.5, help="a rank's modelled seconds of attention")
    parser.add_argument("--ratio", type=float, default=0.5, help="Ulysses' transfer time over the compute")
    parser.add_argument("--runs", type=int, default=5)
    flags = parser.parse_args()
    rate = 8 * ULYSSES_BYTES / (flags.ratio * flags.compute) / 0.956
    seconds = links.run_ranks(RANKS, rate, {"compute": flags.compute, "runs": flags.runs})
    print(f"simulated; {rate / 1e6:.0f} Mb/s, compute {flags.compute} s, transfers alone {seconds['transfers']:.2f} s")
    print("| Ulysses x ring | seqpar | planned | blocking | planned | peers' |\n" + "|---" * 6 + "|")
    # A ring alone has one schedule.
    rows = {n: [seconds[f"{n} {name if n > 1 else 'seqpar'}"] for name in SCHEDULES] for n in DEGREES}
    for ulysses, (ours, blocking, peers) in rows.items():
        planned = [modelled(ulysses, overlap, flags.compute, seconds["transfers"]) for overlap in (True, False)]
        cells = " | ".join(f"{x:.2f}" for x in (ours, planned[0], blocking, planned[1], peers))
        print(f"| {ulysses} x {RANKS // ulysses} | {cells} |")
    ours, blocking, peers = map(min, zip(*rows.values()))
    print(f"over our best mesh: the best blocking {blocking / ours:.2f}, the peers' best {peers / ours:.2f}")


if __name__ == "__main__" and not links.serve(measure):
    main()
