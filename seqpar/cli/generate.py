"""Generate Wan2.2 video on one or more ranks."""

import argparse
import dataclasses
import hashlib
import importlib.util
import os
import shlex
import sys
from datetime import timedelta
from typing import TYPE_CHECKING

from seqpar_kernels.errors import UsageError

from .. import launch, topology
from ..comm import distributed
from ..comm.agreement import Report, agree
from . import options

if TYPE_CHECKING:
    from ..generate.request import Request

_VIDEO_EXTRA = ("diffusers", "transformers", "accelerate", "peft", "av", "PIL", "psutil", "safetensors")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what to generate")
    group.add_argument("--model-path", help="a hub id or a diffusers folder (default: a small built-in model)")
    group.add_argument("--prompt")
    group.add_argument("--prompt-path", help="a text file with a prompt on each line: one video each")
    group.add_argument("--negative-prompt")
    group.add_argument("--image-path", help="the first frame: a file or an http(s) URL")
    options.add_size(group)
    group.add_argument("--fps", type=float, default=16)
    group.add_argument("--num-inference-steps", type=int, help="default: 50")
    group.add_argument("--guidance-scale", type=float, help="default: 5")
    group.add_argument("--guidance-scale-2", type=float, help="for the low-noise expert (default: the same)")
    group.add_argument("--seed", type=int, help="default: a random one, which is printed")
    group.add_argument("--lora-path", help="a safetensors file, or a folder or hub id with one; for both experts")
    group.add_argument("--lora-path-2", help="the low-noise expert's own LoRA")
    group.add_argument("--lora-scale", type=float)
    group.add_argument("--from-latents", help="skip to decoding, from latents that an earlier run kept")

    group = parser.add_argument_group("ranks")
    group.add_argument("--num-gpus", type=int, help="how many ranks to start; CPU ranks where there is no GPU")
    group.add_argument("--ulysses-degree", type=int)
    group.add_argument("--ring-degree", type=int)
    options.add_switch(group, "--enable-cfg-parallel", "run the two guidance passes on two halves of the ranks")
    group.add_argument("--dist-timeout", type=float, help="seconds after which a stalled rank ends the job")

    group = parser.add_argument_group("speed and memory")
    options.add_backend(group)
    options.add_switch(group, "--enable-torch-compile", "compile the transformer blocks")
    options.add_switch(group, "--fuse-norms", "run norms, RoPE and modulation in Triton kernels")
    group.add_argument("--wire", choices=["fp8"], help="halve attention's traffic (lossy)")
    options.add_switch(group, "--use-fsdp-inference", "shard the transformers' weights over the ranks")
    options.add_switch(group, "--dit-cpu-offload", "keep the idle expert on the host")
    options.add_switch(group, "--dit-layerwise-offload", "stream the blocks from the host")
    options.add_switch(group, "--text-encoder-cpu-offload", "stream the text encoder from the host")
    options.add_switch(group, "--vae-cpu-offload", "keep the VAE on the host while denoising")
    options.add_switch(group, "--pin-cpu-memory", "pin offloaded transformer weights, for faster copies")

    group = parser.add_argument_group("output")
    group.add_argument("--output-path", default="outputs", help="a folder (default: outputs)")
    group.add_argument("--output-file-name", help="default: from the prompt, and never over an existing file")
    group.add_argument("--save-output", action="store_true", help="accepted; the video is always saved")
    options.add_switch(group, "--save-latents", "keep the final latents beside the video")


def main(flags: argparse.Namespace) -> None:
    if missing := [name for name in _VIDEO_EXTRA if importlib.util.find_spec(name) is None]:
        raise UsageError(f"generate needs {', '.join(missing)}: install seqpar with its `video` extra")
    from ..generate.request import prepare

    ranks = launch.world_size(flags.num_gpus)
    request = _prepare_together(flags) if launch.under_torchrun() else prepare(flags, ranks, ranks)
    request.checkpoint.fetch_weights()
    try:
        launch.run(_run, (request,), ranks, flags.dist_timeout, preload=["seqpar.generate.run"])
    finally:
        if os.environ.get("RANK", "0") == "0":
            request.outputs.sweep()
            for path in request.outputs.kept_latents():
                finish = f"--from-latents {shlex.quote(str(path))}"
                print(f"seqpar: the latents are kept; to finish, run again with {finish}", file=sys.stderr, flush=True)


def _prepare_together(flags: argparse.Namespace) -> "Request":
    """Under torchrun each rank checks for itself, since nodes may see different files; all then take rank 0's seed."""
    from ..generate.request import prepare

    distributed.start(timedelta(seconds=flags.dist_timeout) if 1 <= (flags.dist_timeout or 0) < 1e9 else None)
    world, requests = distributed.world(), []

    def report() -> Report:
        request = prepare(flags, world.size, topology.ranks_per_node(), writes=world.rank == 0)
        requests.append(request)
        content = repr(request.prompts).encode() + (request.image.tobytes() if request.image else b"")
        # Paths may differ from node to node.
        fields = {f"--{name.replace('_', '-')}": x for name, x in vars(flags).items() if "path" not in name}
        del fields["--command"]
        return fields | {"prompts and image": hashlib.sha256(content).hexdigest()[:16], "mesh": request.degrees}, [
            request.seed
        ]

    (seed,), *_ = agree(world, "seqpar generate", report)
    return dataclasses.replace(requests[0], seed=seed)


def _run(request: "Request") -> None:
    from ..generate.run import run

    run(request)
