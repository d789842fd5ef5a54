"""Put the denoisers' weights where they are to be kept: whole on the device, sharded over the ranks, or on the host."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from .. import diffusers_private
from ..comm import Comm, distributed
from .quantization import QuantizedLinear
from .streaming import BlockFetcher, BlockShard, Residency, parameters_of

WeightPlacement = Literal["resident", "sharded", "parked", "streamed"]
"""Where the weights of the denoisers' blocks are kept.

resident: every rank has every denoiser on its device.
sharded: each rank has a slice of every block on its device, and a block is gathered just before it runs.
parked: only the denoiser that is running is on the device, whole. The host keeps the slices of all of them.
streamed: the slices are on the host, and each block is fetched while the one before it runs.

Under the last three, memory that is to spare holds further blocks whole (see `Residency`).
"""

Convert = Callable[[Any, str, nn.Module], None]
"""Changes a block in place, given its model and its path too. Parameters on the meta device must stay there."""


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
    placement: WeightPlacement, device: torch.device, pin_memory: bool, ranks: Comm | None = None
) -> BlockFetcher | None:
    """What gathers the denoisers' blocks from `ranks`, which by default are all. Resident weights need nothing."""
    if placement == "resident":
        return None
    residency = Residency(blocks=int(placement == "parked"), blocks_per_model=1)
    return BlockFetcher(ranks or distributed.world(device.type), placement != "sharded", pin_memory, residency)


def place(
    denoisers: list[Any],
    placement: WeightPlacement,
    device: torch.device,
    dtype: torch.dtype,
    pin_memory: bool = False,
    convert: Convert | None = None,
    ranks: Comm | None = None,
) -> None:
    """Cast and move the weights, one block at a time. The layers outside the blocks always stay on the device.

    `convert` gets each block while its weights still have their files' precision. A rank that keeps only a slice of a
    block reads, converts and casts only what lies in that slice.
    """
    streamer = make_fetcher(placement, device, pin_memory, ranks)
    for model in denoisers:
        model.requires_grad_(False)
        blocks, sharded = repeated_blocks(model), []
        for path, block in blocks.items():
            if convert is not None:
                if streamer is not None and (ranks or distributed.world(device.type)).size > 1:
                    _drop_other_ranks_layers(streamer, model, path, dtype, convert)
                convert(model, path, block)
            if streamer is None:
                cast_and_move(model, device, dtype, block.named_modules(prefix=path))
            else:
                sharded.append((block, _shard(streamer, model, path, device, dtype)))
        inside = tuple(f"{path}." for path in blocks)
        cast_and_move(model, device, dtype, (x for x in model.named_modules() if not f"{x[0]}.".startswith(inside)))
        if streamer is not None:
            model.streamer = streamer
            streamer.attach(model, sharded)


def _shard(streamer: BlockFetcher, model: Any, path: str, device: torch.device, dtype: torch.dtype) -> BlockShard:
    block = model.get_submodule(path)
    modules = list(block.named_modules(prefix=path))
    _cast_and_move_buffers(model, device, dtype, modules)
    return streamer.shard_block(parameters_of(block), [x.dtype for x in _placed_parameters(model, dtype, modules)])


def _drop_other_ranks_layers(
    streamer: BlockFetcher, model: Any, path: str, dtype: torch.dtype, convert: Convert
) -> None:
    """Put on the meta device the layers of a block that will lie wholly outside this rank's slice of it.

    Converting changes the parameters' sizes, so a copy of the block without data is converted first.
    """
    block = model.get_submodule(path)
    empty = copy.deepcopy(block, {id(x): _frozen(x.to("meta")) for x in block.parameters()})
    convert(model, path, empty)
    placed = _placed_parameters(model, dtype, empty.named_modules(prefix=path))
    overlaps = streamer.overlaps_own_slice([x.value.numel() * x.dtype.itemsize for x in placed])
    needed = {x.module_path for x, is_needed in zip(placed, overlaps) if is_needed}
    for module_path, module in block.named_modules(prefix=path):
        if module_path not in needed:
            for name, x in list(module.named_parameters(recurse=False)):
                module.register_parameter(name, _frozen(x.to("meta")))


def start_streaming(denoisers: list[Any], device: torch.device, pin_memory: bool, ranks: Comm | None = None) -> None:
    """Switch denoisers that are already loaded to streaming, which moves their blocks to the host."""
    if hasattr(denoisers[0], "streamer"):
        denoisers[0].streamer.stream_from_host()
        return
    streamer = make_fetcher("streamed", device, pin_memory, ranks)
    assert streamer is not None
    for model in denoisers:
        model.streamer = streamer
        blocks = repeated_blocks(model).values()
        streamer.attach(model, [(block, streamer.shard_block(parameters_of(block))) for block in blocks])


def set_residency(denoisers: list[Any], residency: Residency) -> None:
    if hasattr(denoisers[0], "streamer"):
        denoisers[0].streamer.set_residency(residency)


def free_gathered_blocks(denoisers: list[Any]) -> None:
    """Free the device memory that holds gathered blocks, until a denoiser next runs."""
    for model in denoisers:
        if hasattr(model, "streamer"):
            model.streamer.release()


def parameter_dtype(model: Any, name: str, dtype: torch.dtype) -> torch.dtype:
    """As in diffusers, the parameters that a model's class lists stay float32."""
    return torch.float32 if set(diffusers_private.float32_module_names(model)) & {*name.split(".")} else dtype


class _Placed(NamedTuple):
    """A parameter, and the dtype that it is to have."""

    module_path: str
    module: nn.Module
    name: str
    value: Tensor
    dtype: torch.dtype


def _placed_parameters(model: Any, dtype: torch.dtype, modules: Iterable[tuple[str, nn.Module]]) -> list[_Placed]:
    found = []
    for path, module in modules:
        for name, x in module.named_parameters(recurse=False):
            is_cast = x.is_floating_point() and not isinstance(module, QuantizedLinear)
            wanted = parameter_dtype(model, f"{path}.{name}", dtype) if is_cast else x.dtype
            found.append(_Placed(path, module, name, x, wanted))
    return found


def _frozen(x: Tensor) -> nn.Parameter:
    return nn.Parameter(x, requires_grad=False)


def cast_and_move(
    model: Any, device: torch.device, dtype: torch.dtype, modules: Iterable[tuple[str, nn.Module]] | None = None
) -> None:
    """Cast and move the tensors of the model, or of some of its `modules`."""
    modules = list(model.named_modules() if modules is None else modules)
    _cast_and_move_buffers(model, device, dtype, modules)
    for _, module, name, x, wanted in _placed_parameters(model, dtype, modules):
        module.register_parameter(name, _frozen(x.to(device).to(wanted)))  # in one step, the host would do the cast


def _cast_and_move_buffers(
    model: Any, device: torch.device, dtype: torch.dtype, modules: list[tuple[str, nn.Module]]
) -> None:
    cast_buffers(model, dtype, modules)
    for _, module in modules:
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device))


def cast_buffers(model: Any, dtype: torch.dtype, modules: Iterable[tuple[str, nn.Module]] | None = None) -> None:
    """As in diffusers, the buffers that a file holds are cast like parameters, and the others keep their dtype."""
    for path, module in model.named_modules() if modules is None else modules:
        for name, x in list(module.named_buffers(recurse=False)):
            if x.is_floating_point() and name in module.state_dict():
                setattr(module, name, x.to(parameter_dtype(model, f"{path}.{name}", dtype)))
