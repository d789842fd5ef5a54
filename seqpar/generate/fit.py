"""Whether the weights fit, from the headers alone: better known before a download than by being killed halfway."""

import math
from pathlib import Path

import psutil
import torch

from seqpar_kernels.errors import UsageError

from .placement import Placement


def check(sizes: list[int], placement: Placement, ranks: int, ranks_here: int, is_wan: bool) -> None:
    """`sizes` are the experts' bytes."""
    on_device = {"resident": sum(sizes), "sharded": sum(sizes) / ranks, "parked": max(sizes), "streamed": 0}[placement]
    if on_device > (room := gpu_bytes()):
        advice = (
            "; add --use-fsdp-inference, --dit-layerwise-offload or --quantization fp8 (see `seqpar plan`)" * is_wan
        )
        raise UsageError(f"the weights need {on_device / 1e9:.0f} GB on each GPU, which has {room / 1e9:.0f}{advice}")
    on_host = sum(sizes) * ranks_here / ranks if placement in ("parked", "streamed") else 0
    if on_host > (room := host_bytes()):
        raise UsageError(
            f"offloading needs {on_host / 1e9:.0f} GB of host memory, and the limit here is {room / 1e9:.0f}"
        )


def gpu_bytes() -> int:
    return int(torch.cuda.get_device_properties().total_memory)  # mem_get_info would leave a context on the GPU


def host_bytes() -> int:
    limit: float = math.inf
    for path in (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if path.exists() and (text := path.read_text().strip()).isdigit():
            limit = int(text)
    return int(min(limit, psutil.virtual_memory().total))
