"""Put the denoisers' weights where they are to be kept: whole on the device, sharded over the ranks, or on the host."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
from torch import nn

from .. import diffusers_private
from ..comm import distributed
from .quantization import QuantizedLinear
from .streaming import BLOCK_BUFFERS, BlockFetcher, parameters_of

WeightPlacement = Literal["resident", "sharded", "parked", "streamed"]
"""Where the weights of the denoisers' blocks are kept.

resident: every rank has every denoiser on its device.
sharded: each rank has a slice of every block on its device, and a block is gathered just before it runs.
parked: only the denoiser that is running is on the device, whole. The host keeps the slices of all of them.
streamed: the slices are on the host, and each block is fetched while the one before it runs.
"""


def repeated_blocks(model: Any) -> dict[str, nn.Module]:
    """The transformer blocks, by path: the outermost members of ModuleLists whose classes the model names as blocks.

    If it names none, they are those whose class names end in Block or Layer.
    """
    named = diffusers_private.block_class_names(model)
    lists = (item for item in model.named_modules() if isinstance(item[1], nn.ModuleList))
    members = {f"{path}.{index}": member for path, modules in lists for index, member in modules.named_children()}
    blocks = {path: x for path, x in members.items() if type(x).__name__ in named}
    blocks = blocks or {path: x for path, x in members.items() if type(x).__name__.endswith(("Block", "Layer"))}
    inside = tuple(f"{path}." for path in blocks)
    return {path: x for path, x in blocks.items() if not path.startswith(inside) and any(True for _ in x.parameters())}


def make_fetcher(
    denoisers: list[Any], placement: WeightPlacement, device: torch.device, pin_memory: bool
) -> BlockFetcher | None:
    """What gathers these denoisers' blocks. Resident weights need nothing."""
    if placement == "resident":
        return None
    buffers = max(len(repeated_blocks(model)) for model in denoisers) if placement == "parked" else BLOCK_BUFFERS
    return BlockFetcher(distributed.world(device.type), on_host=placement != "sharded", pin=pin_memory, slots=buffers)


def place(
    denoisers: list[Any],
    placement: WeightPlacement,
    device: torch.device,
    dtype: torch.dtype,
    pin_memory: bool = False,
    convert: Callable[[Any, str], None] | None = None,
) -> None:
    """Cast and move the weights, one block at a time. The layers outside the blocks always stay on the device.

    `convert(model, path)` may change each block in place, while its weights still have their files' precision.
    """
    streamer = make_fetcher(denoisers, placement, device, pin_memory)
    for model in denoisers:
        model.requires_grad_(False)
        blocks, sharded = repeated_blocks(model), []
        for index, (path, block) in enumerate(blocks.items()):
            if convert is not None:
                convert(model, path)
            cast_and_move(model, device, dtype, block.named_modules(prefix=path))
            if streamer is not None:
                sharded.append((block, streamer.shard_block(parameters_of(block), index)))
        inside = tuple(f"{path}." for path in blocks)
        cast_and_move(model, device, dtype, (x for x in model.named_modules() if not f"{x[0]}.".startswith(inside)))
        if streamer is not None:
            model.streamer = streamer
            streamer.attach(model, sharded)


def start_streaming(denoisers: list[Any], device: torch.device, pin_memory: bool) -> None:
    """Switch denoisers that are already loaded to streaming, which moves their blocks to the host."""
    if hasattr(denoisers[0], "streamer"):
        denoisers[0].streamer.stream_from_host()
        return
    streamer = make_fetcher(denoisers, "streamed", device, pin_memory)
    assert streamer is not None
    for model in denoisers:
        model.streamer, blocks = streamer, enumerate(repeated_blocks(model).values())
        streamer.attach(model, [(block, streamer.shard_block(parameters_of(block), index)) for index, block in blocks])


def free_gathered_blocks(denoisers: list[Any]) -> None:
    """Free the device memory that holds gathered blocks, until a denoiser next runs."""
    for model in denoisers:
        if hasattr(model, "streamer"):
            model.streamer.release()


def parameter_dtype(model: Any, name: str, dtype: torch.dtype) -> torch.dtype:
    """As in diffusers, the parameters that a model's class lists stay float32."""
    return torch.float32 if set(diffusers_private.float32_module_names(model)) & {*name.split(".")} else dtype


def cast_and_move(
    model: Any, device: torch.device, dtype: torch.dtype, modules: Iterable[tuple[str, nn.Module]] | None = None
) -> None:
    """Cast and move the tensors of the model, or of some of its `modules`."""
    modules = list(model.named_modules() if modules is None else modules)
    cast_buffers(model, dtype, modules)
    for path, module in modules:
        for name, x in list(module.named_parameters(recurse=False)):
            is_cast = x.is_floating_point() and not isinstance(module, QuantizedLinear)
            wanted = parameter_dtype(model, f"{path}.{name}", dtype) if is_cast else x.dtype
            module.register_parameter(name, nn.Parameter(x.to(device, wanted), requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device))


def cast_buffers(model: Any, dtype: torch.dtype, modules: Iterable[tuple[str, nn.Module]] | None = None) -> None:
    """As in diffusers, the buffers that a file holds are cast like parameters, and the others keep their dtype."""
    for path, module in model.named_modules() if modules is None else modules:
        for name, x in list(module.named_buffers(recurse=False)):
            if x.is_floating_point() and name in module.state_dict():
                setattr(module, name, x.to(parameter_dtype(model, f"{path}.{name}", dtype)))
