"""Say which mesh to run a job on, with no GPU and no weights."""

import argparse
import json
import math
from typing import Any

from seqpar_kernels.errors import UsageError

from .. import topology
from ..extras import require_extra
from ..families import registry
from ..families.wan import checkpoints
from ..families.wan.family import WanFamily
from ..families.wan.recipes import RECIPES, Recipe, recipe_for
from ..families.wan.sizing import OFFICIAL_SIZES, model_sizes
from ..generate.gpus import fast
from ..options import backends, sizes
from ..options.declarations import GROUPS, INPUT_OPTIONS, LoadOptions, Request
from ..options.spelling import OptionError, flag
from ..planning.deployment import Cluster, Deployment, ModelCost, Workload
from ..planning.fitting import PLACEMENT_OPTIONS, MemoryFlags
from ..planning.gpus import GPUS
from ..planning.meshes import MeshEstimate, best_first
from ..planning.model_sizes import ModelSizes
from ..weights import quantization
from . import flags

_OF_THE_REQUEST = (
    *("preset", "height", "width", "num_frames", "guidance_scale", "true_cfg_scale", "negative_prompt"),
    *("pipeline_args", *INPUT_OPTIONS),
)
_OF_THE_MODEL = ("fast", "quantization", "attention_backend", "wire", "vae_precision", "vae_tiling")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    declared = Request.options() | LoadOptions.options()
    parser.add_argument("--model-path", default="I2V-A14B", help=f"{', '.join(OFFICIAL_SIZES)}, a hub id or a folder")
    for name in _OF_THE_REQUEST:
        flags.add(parser, declared[name])
    for name in _OF_THE_MODEL:
        flags.add(parser, declared[name])
    parser.add_argument("--num-inference-steps", type=flags.positive, help="default: the same as in generate")
    parser.add_argument("--num-gpus", type=flags.positive, default=4)
    parser.add_argument("--gpu", type=str.lower, choices=GPUS, default="h100")
    parser.add_argument("--gpus-per-node", type=flags.positive, default=8)
    parser.add_argument("--network-gbps", type=float, default=200, help="each GPU's share of the network between nodes")
    flags.add_json(parser)
    group = parser.add_argument_group("memory", GROUPS["memory"])
    for name in vars(MemoryFlags()):
        flags.add(group, declared[name])


def main(arguments: argparse.Namespace) -> None:
    for name, value in (("--network-gbps", arguments.network_gbps), ("--max-gpu-memory", arguments.max_gpu_memory)):
        if value is not None and not 0 < value < math.inf:
            raise UsageError(f"{name} must be positive, got {value}")
    model, workload = _model_and_workload(arguments)
    (frames, height, width, steps, guided, *_), (tokens, heads, _) = workload, model.attention_shape(workload)
    per_node = min(arguments.gpus_per_node, arguments.num_gpus)
    cluster = Cluster(GPUS[arguments.gpu], arguments.num_gpus, per_node, arguments.network_gbps * 1e9 / 8)
    memory = MemoryFlags.of(arguments)
    options, fast_notes = _with_fast_choices(arguments, model, workload, cluster)
    layer = quantization.by_name(options.quantization)
    backend, wire = backends.our_name(options.attention_backend), options.wire
    if backend == "sage" and cluster.gpu.sage_speedup is None:
        raise UsageError(f"--attention-backend sage: SageAttention 2 is not built for --gpu {arguments.gpu}")
    decoder_itemsize = 2 if options.vae_precision == "bf16" else 4
    deployment = Deployment(
        model, cluster, quantization=layer, decoder_itemsize=decoder_itemsize, backend=backend, wire=wire
    )
    rows = best_first(deployment, workload, memory)
    default = (*topology.choose_degrees(cluster.gpus, per_node=per_node, heads=heads), 1)

    first, cards = rows[0].memory, f"{cluster.gpus} x {arguments.gpu}"
    budget = memory.budget(rows[0].deployment)
    best = _generate_flags(rows[0], memory) if first.fits else None
    if arguments.json:
        job = {"model": arguments.model_path, "width": width, "height": height, "frames": frames, "tokens": tokens}
        job |= {"gpu": arguments.gpu, "gpus": cluster.gpus, "steps": steps, "guided": guided}
        job |= {"quantization": options.quantization, "backend": backend, "wire": wire}
        job |= {"modelled": True, "budget": int(budget), "vae_seconds": first.vae_seconds}
        print(json.dumps(job | {"meshes": list(map(_as_json, rows)), "best": best}, indent=2))
        return
    print(f"{arguments.model_path}, {width}x{height}, {frames} frames: {tokens:,} tokens on {cards}")
    for note in fast_notes:
        print(f"{note}.")
    kind = f"{'guided' if guided else 'unguided'} step in {options.quantization or 'bf16'}"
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


def _with_fast_choices(
    arguments: argparse.Namespace, model: ModelCost, workload: Workload, cluster: Cluster
) -> tuple[LoadOptions, list[str]]:
    """The options, and notes on what `--fast` chose. A library counts as working if it is installed here."""
    options = LoadOptions().updated({name: getattr(arguments, name) for name in _OF_THE_MODEL})
    if not options.fast:
        return options.without_none(), []
    family = WanFamily() if isinstance(model, ModelSizes) else registry.locate(arguments.model_path)[1]
    names = fast.open_options(options)
    job = fast.Job(cluster, cluster.gpus, model.attention_shape(workload)[2], is_sparse=False)
    choice = fast.choose(fast.candidates(names, family, job), problems={})
    return options.without_none().updated(choice.values), choice.notes


def _model_and_workload(arguments: argparse.Namespace) -> tuple[ModelCost, Workload]:
    """The official models are known by name, so that planning for them needs no network."""
    if (name := checkpoints.official_name(arguments.model_path)) is not None:
        return OFFICIAL_SIZES[name], _wan_workload(arguments, OFFICIAL_SIZES[name], RECIPES[name])
    checkpoint, _ = registry.locate(arguments.model_path)
    if not checkpoints.is_wan(checkpoint):
        return _traced(arguments)
    model, recipe = model_sizes(checkpoint), recipe_for(checkpoint.index, checkpoint.denoiser_config)
    return model, _wan_workload(arguments, model, recipe)


def _wan_workload(arguments: argparse.Namespace, model: ModelSizes, recipe: Recipe) -> Workload:
    for name in ("true_cfg_scale", "mask_path", "video_path", "audio_path", "vae_tiling"):
        if getattr(arguments, name):
            raise OptionError(name, "is not a setting of this model")
    frames = recipe.frames if arguments.num_frames is None else arguments.num_frames
    preset = sizes.PRESETS[arguments.preset or "720p"]
    height, width = sizes.video_size(arguments.height, arguments.width, preset, None, model.pixels_per_token)
    sizes.token_grid(frames, height, width, model.frames_per_token, model.pixels_per_token)
    guided = arguments.guidance_scale is None or arguments.guidance_scale > 1
    takes_image = model.in_channels > model.out_channels or model.per_token_timesteps
    return Workload(frames, height, width, arguments.num_inference_steps or recipe.steps, guided, takes_image)


def _traced(arguments: argparse.Namespace) -> tuple[ModelCost, Workload]:
    """Any other pipeline runs once without its weights, on the request that the flags describe."""
    require_extra("video")
    from ..generate import prepare

    names = ("model_path", "vae_precision", "vae_tiling")
    options = LoadOptions().updated({name: getattr(arguments, name) for name in names})
    return prepare.trace_for_planning(options, flags.read_request(arguments))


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


def _generate_flags(row: MeshEstimate, memory: MemoryFlags) -> str:
    mesh = row.deployment
    words = [f"--num-gpus {mesh.cluster.gpus} --ulysses-degree {mesh.ulysses} --ring-degree {mesh.ring}"]
    words += ["--enable-cfg-parallel"] if mesh.cfg > 1 else []
    words += [flag(switch)] if (switch := PLACEMENT_OPTIONS.get(row.memory.placement)) else []
    words += [] if mesh.quantization is None else [f"--quantization {mesh.quantization.name}"]
    words += [] if mesh.backend == "auto" else [f"--attention-backend {mesh.backend}"]
    words += [] if mesh.wire is None else [f"--wire {mesh.wire}"]
    words += ["--vae-precision bf16"] if mesh.decoder_itemsize == 2 else []
    words += [] if memory.max_gpu_memory is None else [f"--max-gpu-memory {memory.max_gpu_memory:g}"]
    return " ".join(words)
