"""The flags that make a `Setup`, and those of a `Request` that say how to sample."""

import argparse
from typing import TYPE_CHECKING

from . import options

if TYPE_CHECKING:
    from ..options.declarations import Request, Setup


def add_sampling(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling", "For Wan's three official models, the defaults are its makers'.")
    options.add_size(group)
    group.add_argument("--fps", type=float)
    group.add_argument("--num-inference-steps", type=int)
    group.add_argument("--negative-prompt")
    group.add_argument("--guidance-scale", type=float, help="alone, it is for both experts; 1 turns guidance off")
    group.add_argument("--guidance-scale-2", type=float, help="for the low-noise expert")
    group.add_argument("--true-cfg-scale", type=float, help="for Flux, Qwen-Image and HunyuanVideo")
    group.add_argument("--scheduler", choices=["unipc", "euler"], help="euler is for distilled models")
    group.add_argument("--flow-shift", type=float, help="higher spends more of the steps at high noise")
    group.add_argument("--boundary-ratio", type=float, help="the noise level at which the second expert takes over")


def add_setup(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("weights")
    group.add_argument("--model-path", help="a hub id or a diffusers folder (default: a small built-in model)")
    group.add_argument("--revision", help="the hub's branch, tag or commit")
    group.add_argument("--transformer-weights-path", help="a safetensors file in place of the high-noise expert")
    group.add_argument("--transformer-weights-path-2", help="likewise for the low-noise expert")

    group = parser.add_argument_group("LoRAs", "Repeat the flags to stack them. They go on both experts.")
    group.add_argument("--lora-path", action="append", help="a safetensors file, a folder, or HUB_ID[/FILE]")
    group.add_argument("--lora-weight-name", action="append", help="which file of that folder or repository")
    group.add_argument("--lora-scale", action="append", type=float, help="one for all, or one each (default: 1)")
    group.add_argument("--lora-path-2", action="append", help="the low-noise expert's own list")
    group.add_argument("--lora-weight-name-2", action="append")
    group.add_argument("--lora-scale-2", action="append", type=float)
    group.add_argument(
        "--lora-merge-mode",
        choices=["auto", "dynamic", "merge"],
        help="merge is faster, and rounds the LoRAs into the weights; the others keep them apart",
    )

    group = parser.add_argument_group("ranks")
    options.add_device(group)
    group.add_argument("--num-gpus", type=int, help="how many ranks to start, on GPUs or on CPU")
    group.add_argument("--ulysses-degree", type=int)
    group.add_argument("--ring-degree", type=int)
    group.add_argument("--sp-degree", type=int, help="the product of those two, which is checked")
    group.add_argument("--tp-size", type=int, help="only 1: there is no tensor parallelism")
    options.add_switch(group, "--enable-cfg-parallel", "run the two guidance passes on two halves of the ranks")
    group.add_argument("--dist-timeout", type=float, help="seconds after which a stalled rank ends the job")

    group = parser.add_argument_group("speed")
    options.add_backend(group)
    options.add_switch(group, "--enable-torch-compile", "compile the transformer blocks")
    options.add_switch(group, "--warmup", "first run a step of each expert, so that timings leave out compiling")
    options.add_switch(group, "--fuse-norms", "norms, RoPE and modulation in Triton kernels (default: on GPUs)", None)

    group = options.add_memory(parser)
    options.add_switch(group, "--pin-cpu-memory", "pin offloaded transformer weights, for faster copies")

    group = parser.add_argument_group("lossy speed-ups")
    options.add_quantization(group)
    group.add_argument(
        "--step-cache",
        type=float,
        metavar="THRESHOLD",
        help="skip a step if its first block changes less, such as 0.05",
    )
    group.add_argument(
        "--sparse-attention", type=float, metavar="SHARE", help="attend to this share of the keys' tiles, such as 0.25"
    )
    group.add_argument("--wire", choices=["fp8"], help="halve attention's traffic")
    group.add_argument("--vae-precision", choices=["fp32", "bf16"], help="the decoder's (default: fp32)")


def read(flags: argparse.Namespace) -> tuple["Setup", "Request"]:
    from ..options.declarations import Request, Setup

    def pick(names: list[str]) -> dict[str, object]:
        return {name: value for name, value in vars(flags).items() if name in names}

    return Setup().updated(pick(Setup.names())), Request().updated(pick(Request.names()))
