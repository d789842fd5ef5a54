"""Say which mesh to run a Wan job on, with no GPU and no weights."""

import argparse
import dataclasses
import json
import math
from pathlib import Path

from seqpar_kernels.errors import UsageError

from .. import topology
from ..generate import sizes
from ..generate.checkpoint import Checkpoint
from ..models.wan.recipes import RECIPES, Recipe, recipe_for
from ..planning.catalogue import GPUS, MODELS, Model
from ..planning.estimate import WEIGHT_FLAGS, Cluster, Estimate, Run, best_first, vae_seconds
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model-path", default="I2V-A14B", help=f"{', '.join(MODELS)}, a hub id or a folder")
    options.add_size(parser)
    parser.add_argument("--num-inference-steps", type=options.positive, help="default: as generate's")
    parser.add_argument("--guidance-scale", type=float, help="1 turns guidance off, which halves the passes")
    options.add_quantization(parser)
    parser.add_argument("--num-gpus", type=options.positive, default=4)
    parser.add_argument("--gpu", type=str.lower, choices=GPUS, default="h100")
    parser.add_argument("--gpus-per-node", type=options.positive, default=8)
    parser.add_argument("--network-gbps", type=float, default=200, help="between nodes, a GPU's share in Gb/s")
    options.add_switch(parser, "--use-fsdp-inference", "plan for sharded weights, even if all would fit")
    options.add_switch(parser, "--dit-layerwise-offload", "plan for streamed weights")
    options.add_json(parser)


def main(flags: argparse.Namespace) -> None:
    if not 0 < flags.network_gbps < math.inf:
        raise UsageError(f"--network-gbps must be positive, got {flags.network_gbps}")
    (model, recipe), frames = _model(flags.model_path), 81 if flags.num_frames is None else flags.num_frames
    steps = flags.num_inference_steps or recipe.steps
    guided, fp8 = flags.guidance_scale is None or flags.guidance_scale > 1, flags.quantization == "fp8"
    run = Run(guided, fp8, fp8_products=fp8 and not flags.gpu.startswith("a100"))
    preset = sizes.PRESETS[flags.preset or "720p"]
    height, width = sizes.video_size(flags.height, flags.width, preset, None, model.pixels_a_token)
    tokens = math.prod(sizes.token_grid(frames, height, width, model.frames_a_token, model.pixels_a_token))
    cluster = Cluster(
        GPUS[flags.gpu], flags.num_gpus, min(flags.gpus_per_node, flags.num_gpus), flags.network_gbps * 1e9 / 8
    )
    weights = "streamed" if flags.dit_layerwise_offload else "sharded" if flags.use_fsdp_inference else None
    rows = best_first(model, tokens, cluster, weights, run)
    vae = vae_seconds(model, frames * height * width, cluster)
    default = (*topology.choose_degrees(cluster.gpus, per_node=cluster.per_node, heads=model.heads), 1)

    best = _flags(rows[0], run) if rows[0].fits else None
    if flags.json:
        job = {"model": flags.model_path, "width": width, "height": height, "frames": frames, "tokens": tokens}
        job |= {"gpu": flags.gpu, "gpus": cluster.gpus, "steps": steps, "guided": guided, "fp8": fp8}
        meshes = [dataclasses.asdict(row) | {"video_seconds": steps * row.seconds + vae} for row in rows]
        print(json.dumps(job | {"modelled": True, "vae_seconds": vae, "meshes": meshes, "best": best}, indent=2))
        return
    print(f"{flags.model_path}, {width}x{height}, {frames} frames: {tokens:,} tokens on {cluster.gpus} x {flags.gpu}")
    kind = f"{'guided' if run.guided else 'unguided'} step in {'fp8' if run.fp8 else 'bf16'}"
    print(f"All figures are modelled, for one GPU and one {kind}.")
    print(f"A video is {steps} steps and {vae:.1f} s in the VAE, once the model is loaded.\n")
    print("ulysses  ring  cfg  weights   memory GB all-to-all GB  ring GB  weights GB   s/step  s/video")
    for row in rows:
        note = "  default mesh" * ((row.ulysses, row.ring, row.cfg) == default) + "  does not fit" * (not row.fits)
        print(
            f"{row.ulysses:>7}{row.ring:>6}{row.cfg:>5}  {row.weights:<9}{row.memory / 1e9:>10.1f}"
            f"{row.all_to_all_bytes / 1e9:>14.1f}{row.ring_bytes / 1e9:>9.1f}{row.weight_bytes / 1e9:>12.1f}"
            f"{row.seconds:>9.2f}{steps * row.seconds + vae:>9.1f}{note}"
        )
    print(f"\nbest: {best}" if best else "\nNothing fits: use more GPUs, or a smaller video.")


def _model(name: str) -> tuple[Model, Recipe]:
    known = [key for key in MODELS if name.lower() in (key.lower(), f"wan-ai/wan2.2-{key}-diffusers".lower())]
    if known and not Path(name).is_dir():
        return MODELS[known[0]], RECIPES[known[0]]
    checkpoint = Checkpoint.locate(name)
    if not checkpoint.is_wan:
        raise UsageError(f"--model-path holds a {checkpoint.index.get('_class_name')}; plan knows only Wan")
    model = Model.from_config(
        checkpoint.transformer,
        experts=len(checkpoint.experts),
        pixels_a_token=checkpoint.pixels_a_token,
        frames_a_token=checkpoint.frames_a_token,
        per_token_timesteps=bool(checkpoint.index.get("expand_timesteps")),
    )
    return model, recipe_for(checkpoint.index, checkpoint.transformer)


def _flags(row: Estimate, run: Run) -> str:
    mesh = f"--num-gpus {row.ulysses * row.ring * row.cfg} --ulysses-degree {row.ulysses} --ring-degree {row.ring}"
    switches = "--enable-cfg-parallel" * (row.cfg > 1), WEIGHT_FLAGS[row.weights], "--quantization fp8" * run.fp8
    return " ".join(filter(None, [mesh, *switches]))
