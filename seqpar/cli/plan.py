"""Say which mesh to run a job on, with no GPU and no weights."""

import argparse
import dataclasses
import json
import math
from collections.abc import Sequence
from typing import Any

from seqpar_kernels.errors import UsageError

from .. import topology
from ..extras import require_extra
from ..families import registry
from ..families.base import Family, ModelRules
from ..families.checker import RequestChecker
from ..families.generic import preparing
from ..families.wan import checkpoints
from ..families.wan import family as wan_family
from ..families.wan.rules import WanRules
from ..families.wan.sizing import OFFICIAL_SIZES
from ..generate.gpus import fast
from ..options import backends
from ..options.declarations import GROUPS, INPUT_OPTIONS, LoadOptions, Request
from ..options.spelling import OptionError, flag
from ..planning.deployment import Cluster, Deployment, ModelCost, Workload
from ..planning.fitting import PLACEMENT_OPTIONS, MemoryFlags
from ..planning.gpus import GPUS
from ..planning.meshes import MeshEstimate, best_first, splits
from ..wan.sparse import Sparse
from ..weights import quantization
from ..weights.files import WeightFiles
from ..weights.quantization.packed import PackedCost
from ..weights.quantization.reading import cost_of_largest
from . import flags

_OF_THE_REQUEST = (
    *("preset", "height", "width", "num_frames", "guidance_scale", "true_cfg_scale", "negative_prompt"),
    *("pipeline_args", *INPUT_OPTIONS),
)
_SIZES = ("height", "width", "num_frames")
_OF_THE_MODEL = ("fast", "quantization", "attention_backend", "wire", "sparse_attention", "vae_precision", "vae_tiling")
_WEIGHTS_FILES = ("transformer_weights_path", "transformer_weights_path_2")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    declared = Request.options() | LoadOptions.options()
    parser.add_argument("--model-path", default="I2V-A14B", help=f"{', '.join(OFFICIAL_SIZES)}, a hub id or a folder")
    for name in _OF_THE_REQUEST:
        flags.add(parser, declared[name])
    for name in (*_OF_THE_MODEL, *_WEIGHTS_FILES):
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
    if not (arguments.sparse_attention is None or 0 < arguments.sparse_attention <= 1):
        raise UsageError(f"--sparse-attention must be above 0 and at most 1, got {arguments.sparse_attention}")
    for name, value in (("--network-gbps", arguments.network_gbps), ("--max-gpu-memory", arguments.max_gpu_memory)):
        if value is not None and not 0 < value < math.inf:
            raise UsageError(f"{name} must be positive, got {value}")
    options = _read(arguments, LoadOptions, ("model_path", *_OF_THE_MODEL, *_WEIGHTS_FILES))
    request = _read(arguments, Request, (*_OF_THE_REQUEST, "num_inference_steps"))
    family, model, workload = _check(options, request)
    frames, height, width, steps, guided, *_ = workload
    tokens, heads, _ = model.attention_shape(workload)
    per_node = min(arguments.gpus_per_node, arguments.num_gpus)
    cluster = Cluster(GPUS[arguments.gpu], arguments.num_gpus, per_node, arguments.network_gbps * 1e9 / 8)
    memory = MemoryFlags.of(arguments)
    packed = _packed_cost(options, model.experts)
    if packed is not None and options.quantization is None:  # `--fast` leaves such a file as it is
        options = dataclasses.replace(options, quantization="none")
    options, fast_notes = _with_fast_choices(options, family, model, workload, cluster)
    layer = quantization.by_name(options.quantization) or packed
    backend = backends.our_name(options.attention_backend)
    wire = options.wire
    if backend == "sage" and cluster.gpu.sage_speedup is None:
        raise UsageError(f"--attention-backend sage: SageAttention 2 is not built for --gpu {arguments.gpu}")
    decoder_itemsize = 2 if options.vae_precision == "bf16" else 4
    sparse = None if options.sparse_attention is None else Sparse(options.sparse_attention)
    deployment = Deployment(
        model, cluster, quantization=layer, decoder_itemsize=decoder_itemsize, backend=backend, wire=wire, sparse=sparse
    )
    rows = best_first(deployment, workload, memory)
    default = (*topology.choose_degrees(cluster.gpus, per_node=per_node, heads=heads), 1)

    first = rows[0].memory
    cards = f"{cluster.gpus} x {arguments.gpu}"
    budget = memory.budget(rows[0].deployment)
    best = _generate_flags(rows[0], request, memory) if first.fits else None
    divided = splits(deployment, workload, memory)
    busiest = max(divided, key=lambda split: split.clips_an_hour, default=None)
    most_clips = busiest and _generate_flags(busiest.best, request, memory, busiest.replicas)
    if arguments.json:
        job = {"model": arguments.model_path, "width": width, "height": height, "frames": frames, "tokens": tokens}
        job |= {"gpu": arguments.gpu, "gpus": cluster.gpus, "steps": steps, "guided": guided}
        job |= {"quantization": options.quantization, "backend": backend, "wire": wire}
        job |= {"modelled": True, "budget": int(budget), "vae_seconds": first.vae_seconds}
        job["splits"] = [
            {"dp": x.replicas, "video_seconds": x.best.memory.seconds, "clips_an_hour": x.clips_an_hour}
            for x in divided
        ]
        job["most_clips"] = most_clips
        print(json.dumps(job | {"meshes": list(map(_as_json, rows)), "best": best}, indent=2))
        return
    print(f"{arguments.model_path}, {width}x{height}, {frames} frames: {tokens:,} tokens on {cards}")
    for note in fast_notes:
        print(f"{note}.")
    kind = f"{'guided' if guided else 'unguided'} step in {'bf16' if layer is None else layer.name}"
    print(f"All figures are modelled. Traffic is what one GPU sends in one {kind}.")
    print(f"A video is a whole request of {steps} steps, from its prompt to its file, once the model is loaded.")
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
    print(f"Its seconds: {', '.join(f'{name} {seconds:.2f}' for name, seconds in first.stage_seconds.items())}.")
    if len(divided) > 1:
        print("\nreplicas  GPUs each  s/video  clips an hour  host GB each")
        for split in divided:
            plan = split.best.memory
            print(
                f"{split.replicas:>8}{cluster.gpus // split.replicas:>11}{plan.seconds:>9.1f}"
                f"{split.clips_an_hour:>15.1f}{plan.host_bytes / 1e9:>14.1f}"
            )
        print(f"The most clips an hour: {most_clips}")
    print(f"\nbest: {best}" if best else "\nNothing fits: use more GPUs, or a smaller video.")


def _read(arguments: argparse.Namespace, option_set: type[flags.S], names: Sequence[str]) -> flags.S:
    """As `flags.read`, with only argparse's checks, so that planning needs none of the `video` extra's packages."""
    values = {name: getattr(arguments, name) for name in names}
    return option_set(**{name: tuple(x) if isinstance(x, list) else x for name, x in values.items() if x is not None})


def _packed_cost(options: LoadOptions, experts: int) -> PackedCost | None:
    """The size of the blocks in the files that replace the denoisers, if they stay quantised. Only headers are read."""
    given = {name: path for name in _WEIGHTS_FILES if (path := getattr(options, name)) is not None}
    if not given:
        return None
    require_extra("video")
    if experts == 1 and _WEIGHTS_FILES[1] in given:
        raise OptionError(_WEIGHTS_FILES[1], "is for a second expert, and this model has only one")
    files = [WeightFiles.locate(name, path) for name, path in given.items()]
    cost = cost_of_largest(files, may_use_matmul=options.quantization != "none")
    return cost if cost is None or len(files) >= experts else cost._replace(bytes_per_value=2)


def _with_fast_choices(
    options: LoadOptions, family: Family, model: ModelCost, workload: Workload, cluster: Cluster
) -> tuple[LoadOptions, list[str]]:
    """The options, and notes on what `--fast` chose. A library counts as working if it is installed here."""
    if not options.fast:
        return options.without_none(), []
    job = fast.Job(cluster, cluster.gpus, model.attention_shape(workload)[2])
    choice = fast.choose(fast.candidates(fast.open_options(options), family, job), problems={})
    chosen: dict[str, Any] = choice.values
    return dataclasses.replace(options.without_none(), **chosen), choice.notes


def _check(options: LoadOptions, request: Request) -> tuple[Family, ModelCost, Workload]:
    """Check the request as `seqpar generate` would. The official models are known by name, and need no network."""
    name = checkpoints.official_name(str(options.model_path))
    if name is not None:
        rules = WanRules(checkpoints.official_configs(name))
        return wan_family.MAIN, OFFICIAL_SIZES[name], _workload(wan_family.MAIN, rules, options, request)
    checkpoint, family = registry.locate(options.model_path)
    if family.rules is not None and family.cost is not None:
        return family, family.cost(checkpoint), _workload(family, family.rules(checkpoint), options, request)
    require_extra("video")  # the pipeline runs once without its weights
    from ..generate import prepare

    return family, *prepare.trace_for_planning(options, Request().updated(request.given()))


def _workload(family: Family, rules: ModelRules, options: LoadOptions, request: Request) -> Workload:
    preparing.refuse_options(family, options, rules.name)
    if request.given().keys() & INPUT_OPTIONS:
        require_extra("video")
        from ..generate import resolver

        request = resolver.with_inputs(request, seed=0)
    return RequestChecker(rules, cfg_parallel=False).check_defaults(request).workload


def _as_json(row: MeshEstimate) -> dict[str, Any]:
    mesh, plan, step = row
    choices = ("offload_text_encoder", "offload_vae", "encode_bands", "decode_bands")
    return {
        **{"ulysses": mesh.ulysses, "ring": mesh.ring, "cfg": mesh.cfg, "weights": plan.placement},
        **{name: getattr(plan, name) for name in choices},
        **{"memory": plan.gpu_bytes, "stages": plan.stages, "host_memory": plan.host_bytes, "fits": plan.fits},
        **{name: getattr(step, name) for name in ("all_to_all_bytes", "ring_bytes", "weight_bytes", "seconds")},
        "resident_blocks": plan.residency.blocks,
        "stage_seconds": plan.stage_seconds,
        "video_seconds": plan.seconds,
    }


def _generate_flags(row: MeshEstimate, request: Request, memory: MemoryFlags, replicas: int = 1) -> str:
    mesh = row.deployment
    words = [f"--num-gpus {mesh.cluster.gpus * replicas}"]
    words += [f"--dp-size {replicas}"] if replicas > 1 else []
    words += [f"--ulysses-degree {mesh.ulysses} --ring-degree {mesh.ring}"]
    words += ["--enable-cfg-parallel"] if mesh.cfg > 1 else []
    words += [] if request.preset is None else [f"--{request.preset}"]
    words += [f"{flag(name)} {size}" for name, size in request.given().items() if name in _SIZES]
    words += [flag(switch)] if (switch := PLACEMENT_OPTIONS.get(row.memory.placement)) else []
    words += [
        f"--quantization {name}" for name, layer in quantization.QUANTIZATIONS.items() if layer is mesh.quantization
    ]
    words += [] if mesh.backend == "auto" else [f"--attention-backend {mesh.backend}"]
    words += [] if mesh.wire is None else [f"--wire {mesh.wire}"]
    words += [] if mesh.sparse is None else [f"--sparse-attention {mesh.sparse.keep:g}"]
    words += ["--vae-precision bf16"] if mesh.decoder_itemsize == 2 else []
    words += [] if memory.max_gpu_memory is None else [f"--max-gpu-memory {memory.max_gpu_memory:g}"]
    return " ".join(words)
