"""Time attention on every mesh of this machine, and name the best."""

import argparse

import torch

from .. import launch
from ..bench import bench_meshes
from ..generate import backends
from .options import add_backend, add_device, add_json, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--num-gpus", type=int, help="ranks to start (default: every GPU, or 2 CPU ranks)")
    parser.add_argument("--tokens", type=positive, help="default: 75600 on GPUs, 4096 on CPU")
    parser.add_argument("--heads", type=positive, help="default: 40 on GPUs, 8 on CPU")
    parser.add_argument("--head-dim", type=positive, default=128)
    parser.add_argument("--batch", type=positive, default=1)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="default: bfloat16 on GPUs")
    parser.add_argument("--runs", type=positive, default=15)
    parser.add_argument("--threads", type=positive, default=1, help="CPU threads a rank (default: 1)")
    add_device(parser)
    add_backend(parser)
    add_json(parser)


def main(flags: argparse.Namespace) -> None:
    gpus = 0 if flags.device == "cpu" else torch.cuda.device_count()
    ranks = launch.world_size(flags.num_gpus, default=gpus or 2)
    device = launch.choose_device(flags.device, ranks)
    tokens, heads = (75600, 40) if device == "cuda" else (4096, 8)
    shape = flags.batch, flags.tokens or tokens, flags.heads or heads, flags.head_dim
    dtype = flags.dtype or ("bfloat16" if device == "cuda" else "float32")
    backend = backends.resolve(flags.attention_backend, device, getattr(torch, dtype), flags.head_dim)
    arguments = shape, dtype, backend, flags.runs, flags.threads, device, flags.json
    launch.run(bench_meshes, arguments, ranks, device=device)
