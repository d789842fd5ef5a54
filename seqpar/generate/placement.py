"""Leave the experts' weights where the flags say: resident, sharded or on the host."""

import itertools
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, OffloadPolicy, fully_shard

Placement = Literal["resident", "sharded", "parked", "streamed"]
"""
resident: every rank has every expert on its device.
sharded: each has a slice of every block on its device, and gathers a block just before it runs.
streamed: as sharded, but the slices wait on the host, so the host holds one copy however many ranks there are.
parked: as streamed, but the expert in use stays gathered until the other is needed.
"""


def place(
    experts: list[Any],
    placement: Placement,
    device: torch.device,
    dtype: torch.dtype,
    pin_memory: bool = False,
    convert: Callable[[nn.Module], None] | None = None,
) -> None:
    """`convert` may change each block in place, once it is cast and on the device."""
    options: dict[str, Any] = {}
    if placement != "resident":
        on_host = placement in ("parked", "streamed")
        options = {
            "mesh": all_ranks(device),
            "reshard_after_forward": placement != "parked",
            "offload_policy": CPUOffloadPolicy(pin_memory) if on_host else OffloadPolicy(),
        }
    for expert in experts:
        expert.requires_grad_(False)
        keep = set(expert._keep_in_fp32_modules)
        for unit in (*expert.blocks, expert):
            for name, module in unit.named_modules():
                if unit is not expert or not name.startswith("blocks"):
                    _move(module, name, keep, device, dtype)
            if convert is not None and unit is not expert:
                convert(unit)
            if options:
                fully_shard(unit, **options)
        if options:
            for unit, following in itertools.pairwise((expert, *expert.blocks)):
                unit.set_modules_to_forward_prefetch([following])
        if placement == "parked":
            expert.register_forward_pre_hook(lambda active, _: release(experts, active), prepend=True)


def _move(module: nn.Module, path: str, keep: set[str], device: torch.device, dtype: torch.dtype) -> None:
    """As diffusers loads it: the modules and parameters named in `keep` stay float32."""
    for name, parameter in list(module.named_parameters(recurse=False)):
        wanted = torch.float32 if keep & {*path.split("."), name} else dtype
        module.register_parameter(name, nn.Parameter(parameter.to(device, wanted), requires_grad=False))
    for name, buffer in list(module.named_buffers(recurse=False)):
        setattr(module, name, buffer.to(device))


def release(experts: list[Any], active: nn.Module | None = None) -> None:
    """Free the gathered weights of every expert but `active`, before its own arrive."""
    for expert in experts:
        for unit in () if expert is active else (expert, *expert.blocks):
            if isinstance(unit, FSDPModule):
                unit.reshard()


def all_ranks(device: torch.device) -> DeviceMesh:
    if not dist.is_initialized():  # FSDP2 wants a process group even for one rank
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
        )
    return init_device_mesh(device.type, (dist.get_world_size(),))
