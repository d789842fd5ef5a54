"""Say which mesh to run a Wan job on, with no GPU and no weights."""

import argparse
import dataclasses
import json
import math
from pathlib import Path
from typing import Any

from seqpar_kernels.errors import UsageError

from .. import topology
from ..families.wan.recipes import RECIPES, Recipe, recipe_for
from ..families.wan.sizing import model_sizes
from ..options import sizes
from ..planning.catalogue import GPUS, MODELS, Model
from ..planning.deployment import Cluster, Deployment, Workload
from ..planning.fitting import PLACEMENT_FLAGS, MemoryFlags
from ..planning.meshes import MeshEstimate, best_first
from ..weights.checkpoint import Checkpoint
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
    options.add_json(parser)
    options.add_memory(parser)


def main(flags: argparse.Namespace) -> None:
    for name, value in (("--network-gbps", flags.network_gbps), ("--max-gpu-memory", flags.max_gpu_memory)):
        if value is not None and not 0 < value < math.inf:
            raise UsageError(f"{name} must be positive, got {value}")
    model, recipe = _model(flags.model_path)
    frames = recipe.frames if flags.num_frames is None else flags.num_frames
    preset = sizes.PRESETS[flags.preset or "720p"]
    height, width = sizes.video_size(flags.height, flags.width, preset, None, model.pixels_a_token)
    tokens = math.prod(sizes.token_grid(frames, height, width, model.frames_a_token, model.pixels_a_token))
    steps, guided = flags.num_inference_steps or recipe.steps, flags.guidance_scale is None or flags.guidance_scale > 1
    takes_image = model.in_channels > model.out_channels or model.per_token_timesteps
    per_node = min(flags.gpus_per_node, flags.num_gpus)
    cluster = Cluster(GPUS[flags.gpu], flags.num_gpus, per_node, flags.network_gbps * 1e9 / 8)
    memory = MemoryFlags(**{field.name: getattr(flags, field.name) for field in dataclasses.fields(MemoryFlags)})
    fp8, budget = flags.quantization == "fp8", memory.budget(cluster.gpu.memory)
    workload = Workload(frames, height, width, steps, guided, takes_image)
    rows = best_first(Deployment(model, cluster, fp8=fp8), workload, memory)
    default = (*topology.choose_degrees(cluster.gpus, per_node=per_node, heads=model.heads), 1)

    first = rows[0].memory
    best = _flags(rows[0], memory) if first.fits else None
    if flags.json:
        job = {"model": flags.model_path, "width": width, "height": height, "frames": frames, "tokens": tokens}
        job |= {"gpu": flags.gpu, "gpus": cluster.gpus, "steps": steps, "guided": guided, "fp8": fp8}
        job |= {"modelled": True, "budget": int(budget), "vae_seconds": first.vae_seconds}
        print(json.dumps(job | {"meshes": list(map(_as_json, rows)), "best": best}, indent=2))
        return
    print(f"{flags.model_path}, {width}x{height}, {frames} frames: {tokens:,} tokens on {cluster.gpus} x {flags.gpu}")
    kind = f"{'guided' if guided else 'unguided'} step in {'fp8' if fp8 else 'bf16'}"
    print(f"All figures are modelled. Traffic is what one GPU sends in one {kind}.")
    print(f"A video is {steps} steps and {first.vae_seconds:.1f} s in the VAE, once the model is loaded.")
    print(f"Memory is the peak of a whole request, and the budget is {budget / 1e9:.3g} GB on each GPU.\n")
    print("ulysses  ring  cfg  weights   GPU GB  host GB all-to-all GB  ring GB  weights GB   s/step  s/video")
    for mesh, plan, step in rows:
        notes = {"default mesh": (mesh.ulysses, mesh.ring, mesh.cfg) == default, "does not fit": not plan.fits}
        print(
            f"{mesh.ulysses:>7}{mesh.ring:>6}{mesh.cfg:>5}  {plan.placement:<9}"
            f"{plan.gpu_bytes / 1e9:>7.1f}{plan.host_bytes / 1e9:>9.1f}"
            f"{step.all_to_all_bytes / 1e9:>14.1f}{step.ring_bytes / 1e9:>9.1f}{step.weight_bytes / 1e9:>12.1f}"
            f"{step.seconds:>9.2f}{plan.seconds:>9.1f}",
            *(f" {note}" for note, applies in notes.items() if applies),
        )
    print(f"\nThe first row: {first.describe()}.\nIt takes {first.describe_memory()}.")
    print(f"\nbest: {best}" if best else "\nNothing fits: use more GPUs, or a smaller video.")


def _model(name: str) -> tuple[Model, Recipe]:
    known = [key for key in MODELS if name.lower() in (key.lower(), f"wan-ai/wan2.2-{key}-diffusers".lower())]
    if known and not Path(name).is_dir():
        return MODELS[known[0]], RECIPES[known[0]]
    checkpoint = Checkpoint.locate(name)
    if not checkpoint.is_wan:
        raise UsageError(f"--model-path holds a {checkpoint.index.get('_class_name')}; plan knows only Wan")
    return model_sizes(checkpoint), recipe_for(checkpoint.index, checkpoint.transformer)


def _as_json(row: MeshEstimate) -> dict[str, Any]:
    mesh, plan, step = row
    choices = ("offload_text_encoder", "offload_vae", "encode_bands", "decode_bands")
    return {
        **{"ulysses": mesh.ulysses, "ring": mesh.ring, "cfg": mesh.cfg, "weights": plan.placement},
        **{name: getattr(plan, name) for name in choices},
        **{"memory": plan.gpu_bytes, "stages": plan.stages, "host_memory": plan.host_bytes, "fits": plan.fits},
        **step._asdict(),
        "video_seconds": plan.seconds,
    }


def _flags(row: MeshEstimate, memory: MemoryFlags) -> str:
    mesh = row.deployment
    words = [f"--num-gpus {mesh.cluster.gpus} --ulysses-degree {mesh.ulysses} --ring-degree {mesh.ring}"]
    words += ["--enable-cfg-parallel"] if mesh.cfg > 1 else []
    words += [PLACEMENT_FLAGS[row.memory.placement]]
    words += ["--quantization fp8"] if mesh.fp8 else []
    words += [] if memory.max_gpu_memory is None else [f"--max-gpu-memory {memory.max_gpu_memory:g}"]
    return " ".join(filter(None, words))
