"""Put the denoisers' weights where they are to be kept: whole on the device, sharded over the ranks, or on the host."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import nn

from ..comm import distributed
from .streaming import BLOCK_BUFFERS, BlockFetcher

WeightPlacement = Literal["resident", "sharded", "parked", "streamed"]
"""Where the weights of the denoisers' blocks are kept.

resident: every rank has every denoiser on its device.
sharded: each rank has a slice of every block on its device, and a block is gathered just before it runs.
parked: only the denoiser that is running is on the device, whole. The host keeps the slices of all of them.
streamed: the slices are on the host, and each block is fetched while the one before it runs.
"""


def repeated_blocks(model: Any) -> dict[str, nn.Module]:
    """The transformer blocks, by path. A diffusers model names their classes in `_repeated_blocks`."""
    return {path: module for path, module in model.named_modules() if type(module).__name__ in model._repeated_blocks}


def place(
    denoisers: list[Any],
    placement: WeightPlacement,
    device: torch.device,
    dtype: torch.dtype,
    pin_memory: bool = False,
    convert: Callable[[nn.Module], None] | None = None,
) -> None:
    """Cast and move the weights, one block at a time. The layers outside the blocks always stay on the device.

    `convert` may change each block in place, once it is cast and on the device.
    """
    streamer = None
    if placement != "resident":
        buffers = max(len(repeated_blocks(model)) for model in denoisers) if placement == "parked" else BLOCK_BUFFERS
        streamer = BlockFetcher(
            distributed.world(device.type), on_host=placement != "sharded", pin=pin_memory, slots=buffers
        )
    for model in denoisers:
        model.requires_grad_(False)
        float32_names, blocks, sharded = set(model._keep_in_fp32_modules or ()), repeated_blocks(model), []
        for index, block in enumerate(blocks.values()):
            for path, module in block.named_modules():
                _cast_and_move(module, path, float32_names, device, dtype)
            if convert is not None:
                convert(block)
            if streamer is not None:
                sharded.append((block, streamer.shard_block(block, index)))
        inside = tuple(f"{path}." for path in blocks)
        for path, module in model.named_modules():
            if not f"{path}.".startswith(inside):
                _cast_and_move(module, path, float32_names, device, dtype)
        if streamer is not None:
            streamer.attach(model, sharded)


def start_streaming(denoisers: list[Any], device: torch.device, pin_memory: bool) -> None:
    """Switch denoisers that are already loaded to streaming, which moves their blocks to the host."""
    if hasattr(denoisers[0], "streamer"):
        denoisers[0].streamer.stream_from_host()
        return
    streamer = BlockFetcher(distributed.world(device.type), on_host=True, pin=pin_memory, slots=BLOCK_BUFFERS)
    for model in denoisers:
        blocks = repeated_blocks(model).values()
        streamer.attach(model, [(block, streamer.shard_block(block, index)) for index, block in enumerate(blocks)])


def free_gathered_blocks(denoisers: list[Any]) -> None:
    """Free the device memory that holds gathered blocks, until a denoiser next runs."""
    for model in denoisers:
        if hasattr(model, "streamer"):
            model.streamer.release()


def _cast_and_move(
    module: nn.Module, path: str, float32_names: set[str], device: torch.device, dtype: torch.dtype
) -> None:
    """Cast and move the module's own tensors. As in diffusers, those in `float32_names` stay float32."""
    for name, parameter in list(module.named_parameters(recurse=False)):
        wanted = torch.float32 if float32_names & {*path.split("."), name} else dtype
        module.register_parameter(name, nn.Parameter(parameter.to(device, wanted), requires_grad=False))
    for name, buffer in list(module.named_buffers(recurse=False)):
        setattr(module, name, buffer.to(device))
