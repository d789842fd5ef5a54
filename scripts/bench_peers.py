"""Compare seqpar with diffusers, yunchang (xDiT's engine), cache-dit and ParaAttention, on one kernel and input.

See scripts/peers.py for what to install, and scripts/links.py for the slow link. Every output is checked.
"""

import argparse
import copy
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import links
import torch
from torch import Tensor

import seqpar
from scripts.support.metering import Meter
from seqpar import bench
from seqpar.comm import Comm

HEADS, HEAD_DIM = 8, 128
Contenders = dict[str, Callable[[], Tensor]]


def attention_contenders(world: Comm, meshes: dict, tokens: int, dtype: torch.dtype) -> tuple[Contenders, Tensor, dict]:
    import peers

    q, k, v = torch.randn(3, 1, tokens, HEADS, HEAD_DIM).to(world.device, dtype)
    local = [x.chunk(world.size, 1)[world.rank].clone() for x in (q, k, v)]
    lengths = [tokens // world.size] * world.size
    # The lengths are given, as inside a model; the peers assume them.
    ours = {n: functools.partial(seqpar.attention, mesh=m, lengths=lengths, backend="sdpa") for n, m in meshes.items()}
    contenders = {name: functools.partial(attend, *local) for name, attend in (ours | peers.attentions(world)).items()}
    floors = bench.without_communication(q, k, v, world, "sdpa")
    return contenders, next(iter(floors.values()))()[0], floors


def wan_contenders(world: Comm, meshes: dict, tokens: int, dtype: torch.dtype) -> tuple[Contenders, Tensor, dict]:
    import diffusers
    import peers

    model = diffusers.WanTransformer3DModel(num_attention_heads=HEADS, ffn_dim=2816, num_layers=2, text_dim=1024)
    diffusers.utils.logging.set_verbosity_error()
    model.to(world.device, dtype).eval()
    shapes = {"hidden_states": (1, 16, tokens // 256, 32, 32), "encoder_hidden_states": (1, 64, 1024)}
    inputs = {name: torch.randn(shape).to(world.device, dtype) for name, shape in shapes.items()}
    inputs["timestep"] = torch.tensor([500.0], device=world.device)
    expected, contenders = model(**inputs).sample, {}
    for name, mesh in meshes.items():
        seqpar.parallelize(ours := copy.deepcopy(model), mesh, backend="sdpa")
        contenders[name] = lambda ours=ours: ours(**inputs).sample
    run = peers.sharded_wan(model, world)
    contenders |= {name: functools.partial(run, attend, **inputs) for name, attend in peers.attentions(world).items()}
    return contenders, expected, {}


def measure(world: Comm, kind: str, tokens: int, runs: int, only_floor: bool = False) -> dict[str, Any]:
    torch.manual_seed(0)
    cuda = world.device.type == "cuda"
    dtype = torch.bfloat16 if cuda else torch.float32
    ulysses_bytes = 4 * tokens * HEADS * HEAD_DIM * dtype.itemsize * (world.size - 1) // world.size**2
    if only_floor:
        qkv = torch.randn(3, 1, tokens, HEADS, HEAD_DIM).to(world.device, dtype)
        floor = bench.pop_baseline(
            bench.time_interleaved(bench.without_communication(*qkv, world, "sdpa"), world, runs)
        )
        return {"floor": floor, "bytes": ulysses_bytes}

    meshes = {"seqpar Ulysses": seqpar.init(ulysses=world.size), "seqpar ring": seqpar.init(ring=world.size)}
    contenders, expected, floors = (wan_contenders if kind == "wan" else attention_contenders)(
        world, meshes, tokens, dtype
    )
    rows = {}
    for name, run in list(contenders.items()):
        try:
            with Meter() as meter:
                out = run()
                out = out.wait() if hasattr(out, "wait") else out
            error = world.gather((out - expected).abs().max()[None], 0, [1] * world.size).max().item()
            if not error < (0.1 if cuda else 1e-4):
                raise ValueError(f"its output is wrong by {error}")
        except (RuntimeError, ValueError) as failure:
            if name in meshes:
                raise
            print(f"{name} is left out: {failure}")
            del contenders[name]
            continue
        rows[name] = {"sent": sum(meter.sent.values()), "live": meter.peak - out.nbytes, "error": error}
    # Reading one value waits for the peers' lazy collectives.
    timed = {name: lambda run=run: run()[0, 0, 0, 0].sum().item() for name, run in contenders.items()}
    seconds = bench.time_interleaved(
        timed | floors | {"transfers": links.transfers_alone(world, ulysses_bytes)}, world, runs
    )
    totals = {"transfers": seconds.pop("transfers"), "floor": bench.pop_baseline(seconds) if floors else None}
    return totals | {"rows": {name: row | {"seconds": seconds[name]} for name, row in rows.items()}}


def report(result: dict[str, Any]) -> None:
    """Print a table of (minimum, median) times. A Wan step has no compute-only baseline, so the fastest is used."""
    rows = result["rows"]
    floor = result["floor"] or [min(row["seconds"][which] for row in rows.values()) for which in (0, 1)]
    print(f"\n{result['kind']}, {result['tokens']} tokens, {result['link']}, {result['runs']} runs:", end=" ")
    print(f"floor {floor[0]:.3f} s (median {floor[1]:.3f}), Ulysses' transfers alone {result['transfers'][0]:.3f} s")
    print("| | minimum over floor | median over floor | exposed ms | sent MB | live MB |\n" + "|---" * 6 + "|")
    for name, row in rows.items():
        low, middle = row["seconds"]
        times = f"{low / floor[0]:.3f} | {middle / floor[1]:.3f} | {(middle - floor[1]) * 1e3:.0f}"
        print(f"| {name} | {times} | {row['sent'] / 1e6:.1f} | {row['live'] / 1e6:.1f} |", flush=True)


def plot(results: list[dict[str, Any]], path: str) -> None:
    from matplotlib.figure import Figure

    columns = min(len(results), 4)
    figure = Figure((3 * columns + 1.5, 2.6 * -(-len(results) // columns) + 0.3), layout="constrained")
    axes = figure.subplots(-(-len(results) // columns), columns, sharey=True, sharex=True, squeeze=False).flatten()
    for axis, result in zip(axes, results):
        seconds = {name: row["seconds"][1] for name, row in reversed(result["rows"].items())}
        ratios = [
            value / (result["floor"][1] if result["floor"] else min(seconds.values())) for value in seconds.values()
        ]
        colours = ["#1769aa" if name.startswith("seqpar") else "#b0b7bf" for name in seconds]
        axis.bar_label(axis.barh(list(seconds), ratios, color=colours), fmt="%.2f", padding=2, fontsize=8)
        axis.set_title(f"{result['kind']}, {result['tokens']:,} tokens\n{result['link']}", fontsize=9)
        axis.spines[["top", "right"]].set_visible(False)
        axis.margins(x=0.15)
    for axis in axes[len(results) :]:
        axis.remove()
    figure.supxlabel("median time over compute alone (a Wan step: over the fastest); lower is better", fontsize=9)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, choices=(2, 4, 8))
    parser.add_argument("--tokens", type=int, nargs="*", default=[2048, 4096, 8192, 16384], help="for attention alone")
    parser.add_argument("--wan-tokens", type=int, nargs="*", default=[4096], help="for a step of a two-block Wan")
    parser.add_argument("--links", nargs="+", choices=("loopback", "slow"), default=["loopback", "slow"])
    parser.add_argument(
        "--ratio", type=float, default=0.5, help="the slow link's transfer time over attention's compute"
    )
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--json", type=Path, help="results are added to this file, and plotted with those in it")
    parser.add_argument("--plot", help="a PNG file to draw")
    flags = parser.parse_args()
    if any(tokens < 256 or tokens % 256 for tokens in flags.tokens + flags.wan_tokens):
        parser.error("token counts must be multiples of 256, since the peers need even shards")

    results = json.loads(flags.json.read_text()) if flags.json and flags.json.exists() else []
    for link in flags.links:
        for kind, tokens in [*(("attention", n) for n in flags.tokens), *(("wan", n) for n in flags.wan_tokens)]:
            job, rate = {"kind": kind, "tokens": tokens, "runs": flags.runs}, None
            if link == "slow":
                alone = links.run_ranks(flags.ranks, None, job | {"only_floor": True})
                rate = 8 * alone["bytes"] / (flags.ratio * alone["floor"][0]) / 0.956  # TCP's headers take the rest
            results.append(
                job | {"link": f"{rate / 1e6:.0f} Mb/s" if rate else link} | links.run_ranks(flags.ranks, rate, job)
            )
            report(results[-1])
            if flags.json:
                flags.json.write_text(json.dumps(results, indent=1))
    if flags.plot:
        plot(results, flags.plot)


if __name__ == "__main__" and not links.serve(measure):
    main()
