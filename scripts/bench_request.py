"""Where a whole request's seconds go: Wan2.2 I2V-A14B at 720p, 81 frames, 4 steps, with the model loaded.

First come counts on tensors without data, at the real size. Then the planner's modelled seconds by stage, which rest on
those counts and on each card's rates. `scripts/gpu_check.py stages` measures the same stages on a GPU. Given a video of
1280 x 720, it also times the encoder on this machine. It exits non-zero if a count or a total misses its target.
"""

import argparse
import itertools
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import av
import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

sys.path.insert(0, str(Path(__file__).parents[1]))
import seqpar
from scripts import bench_block, trace_real_size
from scripts.support import vae_traces
from scripts.support.traffic import Traffic
from seqpar.families.wan import family
from seqpar.families.wan.sizing import OFFICIAL_SIZES
from seqpar.generate.gpus import fast
from seqpar.media import encoding
from seqpar.media.values import Clip
from seqpar.planning import fitting
from seqpar.planning.attention_cost import AttentionCost
from seqpar.planning.deployment import Cluster, Deployment, Workload
from seqpar.planning.gpus import GPUS, Gpu
from seqpar.schedulers.sparse import api as sparse
from seqpar.schedulers.sparse.order import TokenGrid
from seqpar.wan.vae import cost as vae_cost
from seqpar.weights import quantization

MODEL = OFFICIAL_SIZES["I2V-A14B"]
REQUEST = Workload(81, 720, 1280, steps=4, guided=False, from_image=True)
GRID, RANKS, KEEP = TokenGrid(21, 45, 80), 8, 0.125
MODES = ("exact", "fast", "sparse")
MACHINES = {
    "8 H100": ("h100", 8),
    "8 RTX 5090": ("rtx5090", 8),
    "2 RTX 4090": ("rtx4090", 2),
    "1 RTX 3090": ("rtx3090", 1),
}
TARGET_SECONDS = {("8 H100", "sparse"): 3.5, ("8 RTX 5090", "sparse"): 6.5, ("8 H100", "fast"): 5.0}


def deployment(gpu: Gpu, gpus: int, mode: str, has_sage: bool = True) -> Deployment:
    """With the 4-step recipe's LoRA, which `--fast` merges. Its libraries are taken to be installed."""
    cluster = Cluster(gpu, gpus, gpus, host_memory=trace_real_size.HOST_BYTES)
    if mode == "exact":
        lora_bytes = 2 * bench_block.LORA_RANK * MODEL.layers * (18 * MODEL.dim + 2 * MODEL.ffn_dim)
        return Deployment(MODEL, cluster, gpus, lora_bytes=lora_bytes)
    candidates = fast.candidates(fast.OPTIONS, family.MAIN, fast.Job(cluster, gpus, MODEL.head_dim))
    chosen = {name: next((x for x in values if has_sage or x != "sage"), None) for name, values in candidates.items()}
    return Deployment(
        *(MODEL, cluster, gpus),
        quantization=quantization.by_name(chosen["quantization"]),
        decoder_itemsize=2 if chosen["vae_precision"] else 4,
        backend=chosen["attention_backend"] or "auto",
        wire=chosen["wire"],
        sparse=seqpar.Sparse(KEEP) if mode == "sparse" else None,
    )


def plan(deployment: Deployment) -> fitting.MemoryPlan:
    placement = fitting.choose_placement(deployment, [REQUEST], fitting.MemoryFlags())
    return fitting.plan_request(deployment, placement, REQUEST, fitting.MemoryFlags(), stays_loaded=True)


class AttentionCounts(NamedTuple):
    rounds: int
    kernel_calls: int
    gathers: int
    exposed_share: float  # of the bytes on the wire, that no kernel could hide however slow it was


@torch.no_grad()
def attention_counts(keep: float | None) -> AttentionCounts:
    """One attention on one of 8 ranks without NVLink."""
    lengths = [MODEL.attention_shape(REQUEST)[0] // RANKS] * RANKS
    with trace_real_size.fake_group(RANKS), trace_real_size.as_on_an_h100():
        mesh = seqpar.init(RANKS, overlap=True, device="cpu")
        with FakeTensorMode(allow_non_fake_inputs=True):
            qkv = [torch.empty(1, lengths[0], MODEL.heads, MODEL.head_dim, dtype=torch.bfloat16) for _ in range(3)]
            with Traffic() as traffic:
                if keep is None:
                    seqpar.attention(*qkv, mesh=mesh, lengths=lengths)
                else:
                    sparse.attention(qkv, mesh, lengths, GRID, keep)
    calls, gathers = (
        sum(n for name, n in traffic.launches.items() if word in name) for word in ("_attention", "allgather")
    )
    cost = AttentionCost(RANKS, 1, *MODEL.attention_shape(REQUEST), keep=keep)
    exposed_bytes = cost.seconds(1e3, 1, 1, one_link=True) - cost.seconds(1e3, float("inf"), 1, one_link=True)
    return AttentionCounts(
        traffic.launches["alltoall_base_"] // 2, calls, gathers, exposed_bytes / cost.sent_bytes()[0]
    )


def print_counts() -> bool:
    """Returns whether all are within their targets."""
    still = vae_traces.trace("A14B", "encode", 81, 720, 1280, RANKS).flop
    moving = vae_cost.work(vae_cost.CONFIGS["A14B"], "encode", 81, 720, 1280, RANKS).flop
    attention = 21 * 4 * 384 * (12 * 160) * (90 * 160)  # in the middle block, which never settles
    share = (still - attention) / (moving - attention)
    print(
        f"Encoding a first frame takes {share:.1%} of a moving video's convolutions, "
        f"and {still / moving:.1%} of all its arithmetic."
    )

    shorter, longer = (vae_traces.trace("A14B", "decode", n, 720, 1280, RANKS, dtype=torch.bfloat16) for n in (5, 9))
    moved = longer.traffic.bytes_outside({"convolution"}) - shorter.traffic.bytes_outside({"convolution"})
    convolved = longer.traffic.moved_bytes["convolution"] - shorter.traffic.moved_bytes["convolution"]
    launches = longer.traffic.launches.total() - shorter.traffic.launches.total()
    gathers = longer.chunks_delivered - shorter.chunks_delivered
    print(
        f"A chunk that one of 8 ranks decodes in bfloat16 moves {moved / 1e9:.1f} GB around {convolved / 1e9:.1f} GB",
        end=" ",
    )
    print(f"of convolutions, in {launches} launches, and reaches the writer in {gathers} gather.")

    dense, tiled = attention_counts(None), attention_counts(KEEP)
    for name, counts in (("Dense", dense), ("Sparse", tiled)):
        print(f"{name} attention takes {counts.rounds} rounds, {counts.kernel_calls} kernel calls and", end=" ")
        print(
            f"{counts.gathers} gathers, and leaves {counts.exposed_share:.0%} of its bytes with no kernel beside them."
        )
    block = bench_block.count("fp8", "recipe")
    print(f"An fp8 block moves {block.moved_bytes / 1e9:.1f} GB outside attention and its matmuls.\n")
    return share <= 0.3 and moved <= 7.5e9 and gathers == 1 and tiled[:3] == (dense.rounds, dense.rounds, 0)


def print_seconds() -> bool:
    """Returns whether the totals are within their targets."""
    plans = {
        (name, mode): plan(deployment(GPUS[gpu], gpus, mode))
        for name, (gpu, gpus) in MACHINES.items()
        for mode in MODES
    }

    def print_row(title: str, cell: object) -> None:
        print(f"| {title} |", " | ".join(" / ".join(cell(name, mode) for mode in MODES) for name in MACHINES), "|")

    def seconds(value: float) -> str:
        return f"{value:.2f}" if value < 1 else f"{value:.1f}" if value < 100 else f"{value:.0f}"

    def without_sage(name: str, mode: str) -> str:
        return seconds(plan(deployment(GPUS[MACHINES[name][0]], MACHINES[name][1], mode, has_sage=False)).seconds)

    print(f"Modelled seconds: exact / --fast / --fast --sparse-attention {KEEP}\n")
    print("| |", " | ".join(MACHINES), "|\n" + "|---" * (len(MACHINES) + 1) + "|")
    for stage in plans["8 H100", "exact"].stage_seconds:
        print_row(stage, lambda name, mode, stage=stage: seconds(plans[name, mode].stage_seconds[stage]))
    print_row("**total**", lambda name, mode: seconds(plans[name, mode].seconds))
    print_row("total without SageAttention", without_sage)
    print_row("placement", lambda name, mode: plans[name, mode].placement)
    print_row(
        "blocks kept whole, of 80",
        lambda *key: str(80 if plans[key].placement == "resident" else plans[key].residency.blocks),
    )
    return all(plans[key].seconds < target for key, target in TARGET_SECONDS.items())


def print_encoder(path: str) -> bool:
    """Grain of one level is added, since a decoder's output has not been through H.264. Each time is the least of 3."""
    rng, ours, rows = np.random.default_rng(0), encoding._FORMATS[".mp4"], {}
    with av.open(path) as source:
        pictures = [frame.to_ndarray(format="rgb24") for frame in itertools.islice(source.decode(video=0), 81)]
    frames = np.stack(
        [(x + rng.standard_normal(x.shape, np.float32)).clip(0, 255).round().astype(np.uint8) for x in pictures]
    )
    print("\n| preset | CPU s | MB | dB |\n|---|---|---|---|")
    for preset in ("medium", ours.options["preset"]):
        kind, times = ours._replace(options=ours.options | {"preset": preset}), []
        with tempfile.NamedTemporaryFile() as file, mock.patch.dict(encoding._FORMATS, {".mp4": kind}):
            for _ in range(3):
                start = time.process_time()
                encoding.write(Path(file.name), ".mp4", Clip(frames), 16)
                times.append(time.process_time() - start)
            with av.open(file.name) as written:
                decoded = (frame.to_ndarray(format="rgb24").astype(np.float32) for frame in written.decode(video=0))
                error = np.mean([np.square(a - b).mean() for a, b in zip(decoded, frames)])
            rows[preset] = min(times), Path(file.name).stat().st_size / 1e6, 10 * np.log10(255**2 / error)
        print(f"| {preset} |", " | ".join(f"{x:.2f}" for x in rows[preset]), "|")
    (slow, size, quality), (quick, new_size, new_quality) = rows.values()
    return quick <= slow / 2 and new_size <= 1.15 * size and new_quality >= quality - 0.3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", nargs="?")
    video = parser.parse_args().video
    return int(not all([print_counts(), print_seconds(), video is None or print_encoder(video)]))


if __name__ == "__main__":
    sys.exit(main())
