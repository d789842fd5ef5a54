"""Leave the experts' weights where the flags say: resident, sharded or on the host."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..comm import distributed
from ..planning.denoiser_memory import STREAMING_SLOTS
from ..planning.deployment import Placement
from .streaming import Streamer


def place(
    experts: list[Any],
    placement: Placement,
    device: torch.device,
    dtype: torch.dtype,
    pin_memory: bool = False,
    convert: Callable[[nn.Module], None] | None = None,
) -> None:
    """`convert` may change each block in place, once it is cast and on the device. The outer layers stay resident."""
    streamer = None
    if placement != "resident":
        slots = max(len(expert.blocks) for expert in experts) if placement == "parked" else STREAMING_SLOTS
        streamer = Streamer(distributed.world(device.type), placement != "sharded", pin_memory, slots)
    for expert in experts:
        expert.requires_grad_(False)
        keep, taken = set(expert._keep_in_fp32_modules), []
        for index, block in enumerate(expert.blocks):
            for name, module in block.named_modules():
                _move(module, name, keep, device, dtype)
            if convert is not None:
                convert(block)
            if streamer is not None:
                taken.append((block, streamer.take(block, index)))
        for name, module in expert.named_modules():
            if not name.startswith("blocks"):
                _move(module, name, keep, device, dtype)
        if streamer is not None:
            streamer.attach(expert, taken)
            expert.streamer = streamer


def start_streaming(experts: list[Any], device: torch.device, pin_memory: bool) -> None:
    """Move the blocks of experts that are already placed to the host, and stream them from now on."""
    if hasattr(experts[0], "streamer"):
        experts[0].streamer.stream_from_host()
        return
    streamer = Streamer(distributed.world(device.type), True, pin_memory, STREAMING_SLOTS)
    for expert in experts:
        streamer.attach(expert, [(block, streamer.take(block, index)) for index, block in enumerate(expert.blocks)])
        expert.streamer = streamer


def release(experts: list[Any]) -> None:
    """Free the room that gathered weights take, until an expert next runs."""
    for expert in experts:
        if hasattr(expert, "streamer"):
            expert.streamer.release()


def _move(module: nn.Module, path: str, keep: set[str], device: torch.device, dtype: torch.dtype) -> None:
    """As diffusers loads it: the modules and parameters named in `keep` stay float32."""
    for name, parameter in list(module.named_parameters(recurse=False)):
        wanted = torch.float32 if keep & {*path.split("."), name} else dtype
        module.register_parameter(name, nn.Parameter(parameter.to(device, wanted), requires_grad=False))
    for name, buffer in list(module.named_buffers(recurse=False)):
        setattr(module, name, buffer.to(device))
