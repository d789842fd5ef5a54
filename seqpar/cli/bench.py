"""Time attention on every mesh of this machine, and name the best."""

import argparse

import torch

from seqpar_kernels.errors import UsageError

from .. import launch
from ..bench import PATTERNS, BenchSettings, bench_meshes
from ..extras import refuse_windows
from ..options import backends
from ..options.declarations import LoadOptions
from .flags import add, add_json, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--num-gpus", type=int, help="ranks to start (default: every GPU, or 2 CPU ranks)")
    parser.add_argument("--tokens", type=positive, help="default: 75600 on GPUs, 4096 on CPU")
    parser.add_argument("--heads", type=positive, help="default: 40 on GPUs, 8 on CPU")
    parser.add_argument("--head-dim", type=positive, default=128)
    parser.add_argument("--batch", type=positive, default=1)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="default: bfloat16 on GPUs")
    parser.add_argument("--runs", type=positive, default=15)
    parser.add_argument("--threads", type=positive, default=1, help="CPU threads a rank (default: 1)")
    parser.add_argument("--pattern", choices=[*PATTERNS, "all"], help="time this too, against dense attention")
    parser.add_argument("--keep", type=float, help="the share of the scores that a pattern keeps (default: 0.25)")
    add(parser, LoadOptions.options()["device"])
    add(parser, LoadOptions.options()["attention_backend"])
    add(parser, LoadOptions.options()["wire"])
    add_json(parser)


def main(arguments: argparse.Namespace) -> None:
    refuse_windows("seqpar bench")
    if arguments.keep is not None and not (arguments.pattern and 0 < arguments.keep <= 1):
        raise UsageError(f"--keep needs --pattern, and must be over 0 and at most 1; got {arguments.keep}")
    gpus = 0 if arguments.device == "cpu" else torch.cuda.device_count()
    ranks = launch.world_size(arguments.num_gpus, default=gpus or 2)
    device = launch.choose_device(arguments.device, ranks)
    tokens, heads = (75600, 40) if device == "cuda" else (4096, 8)
    shape = arguments.batch, arguments.tokens or tokens, arguments.heads or heads, arguments.head_dim
    dtype = arguments.dtype or ("bfloat16" if device == "cuda" else "float32")
    backend = backends.resolve(arguments.attention_backend, device, getattr(torch, dtype), arguments.head_dim)
    patterns = {None: (), "all": PATTERNS}.get(arguments.pattern, (arguments.pattern,))
    work = BenchSettings(
        *shape, dtype, backend, arguments.runs, arguments.threads, device, patterns, arguments.keep or 0.25
    )
    launch.run(bench_meshes, (work._replace(wire=arguments.wire), arguments.json), ranks, device=device)
