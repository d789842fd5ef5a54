"""Whether the weights fit, from the headers alone: better known before a download than by being killed halfway."""

import math
from pathlib import Path

import psutil
import torch

from seqpar_kernels.errors import UsageError

from .placement import Placement

_FOR_WEIGHTS = 0.75  # of a GPU, where they stay loaded: the rest is for activations, and for the decoder beside them


def _on_device(sizes: list[int], placement: Placement, ranks: int) -> float:
    return {"resident": sum(sizes), "sharded": sum(sizes) / ranks, "parked": max(sizes), "streamed": 0}[placement]


def offloads(sizes: list[int], encoders: int, placement: Placement, ranks: int, is_wan: bool) -> list[str]:
    """The settings that a model which stays loaded needs besides: the text encoders move to the host first."""
    room = _FOR_WEIGHTS * gpu_bytes()
    needed: list[str] = []
    if is_wan and _on_device(sizes, placement, ranks) > room:
        can_park = placement == "resident" and max(sizes) <= room
        placement, needed = ("parked", ["dit_cpu_offload"]) if can_park else ("streamed", ["dit_layerwise_offload"])
    is_tight = needed or _on_device(sizes, placement, ranks) + encoders > room
    return ["text_encoder_cpu_offload", *needed] if is_tight else []


def check(sizes: list[int], placement: Placement, ranks: int, ranks_here: int, is_wan: bool) -> None:
    """`sizes` are the experts' bytes."""
    if (on_device := _on_device(sizes, placement, ranks)) > (room := gpu_bytes()):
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
