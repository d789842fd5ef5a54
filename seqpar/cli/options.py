"""Flags that more than one subcommand takes."""

import argparse
from typing import Any

from ..generate.sizes import PRESETS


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
    group.add_argument("--num-frames", type=int, help="4n + 1 (default: 81)")


def add_device(group: Any) -> None:
    group.add_argument("--device", choices=["cpu", "cuda"], help="where the ranks run (default: GPUs, if any)")


def add_backend(group: Any) -> None:
    group.add_argument("--attention-backend", default="auto", help="`seqpar doctor` lists them (default: auto)")


def add_quantization(group: Any) -> None:
    group.add_argument("--quantization", choices=["fp8"], help="the blocks' linear layers: half the memory, and faster")


def add_json(group: Any) -> None:
    group.add_argument("--json", action="store_true", help="print one JSON object in place of the table")
