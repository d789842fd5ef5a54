"""Flags that more than one subcommand takes."""

import argparse
from typing import Any

from ..options.sizes import PRESETS


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"must be true or false, got {text!r}")
    return text.lower() in ("true", "1")


def add_switch(group: Any, flag: str, help: str, default: bool | None = False) -> None:
    """As in SGLang, a switch may be followed by true or false."""
    group.add_argument(flag, type=_boolean, nargs="?", const=True, default=default, metavar="BOOL", help=help)


def add_size(group: Any) -> None:
    for name, (height, width) in PRESETS.items():
        text = f"{width}x{height}, or that area at the image's aspect ratio"
        group.add_argument(f"--{name}", dest="preset", action="store_const", const=name, help=text)
    group.add_argument("--height", type=int, help="wins over --480p and --720p")
    group.add_argument("--width", type=int)
    group.add_argument("--num-frames", type=int, help="4n + 1 (default: 81, or 121 for TI2V-5B)")


def add_device(group: Any) -> None:
    group.add_argument("--device", choices=["cpu", "cuda"], help="where the ranks run (default: GPUs, if any)")


def add_backend(group: Any) -> None:
    group.add_argument("--attention-backend", default="auto", help="`seqpar doctor` lists them (default: auto)")


def add_memory(parser: argparse.ArgumentParser) -> Any:
    group = parser.add_argument_group(
        "memory", "With none of these flags, seqpar chooses what fits. A switch set to false is never chosen."
    )
    text = "the most that seqpar's tensors may take on each GPU, in 10^9 bytes (default: the card's memory less 2)"
    group.add_argument("--max-gpu-memory", type=float, metavar="GB", help=text)
    add_switch(group, "--use-fsdp-inference", "shard the transformers' weights over the ranks", None)
    add_switch(group, "--dit-cpu-offload", "keep the idle expert on the host", None)
    add_switch(group, "--dit-layerwise-offload", "stream the transformers' blocks from the host", None)
    add_switch(group, "--text-encoder-cpu-offload", "stream the text encoder from the host", None)
    add_switch(group, "--vae-cpu-offload", "keep the VAE on the host while denoising", None)
    return group


def add_quantization(group: Any) -> None:
    group.add_argument("--quantization", choices=["fp8"], help="the blocks' linear layers: half the memory, and faster")


def add_json(group: Any) -> None:
    group.add_argument("--json", action="store_true", help="print one JSON object in place of the table")
