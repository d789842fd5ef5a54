"""Load Wan's experts a block at a time, and leave them where the flags say: resident, sharded or on the host."""

import collections
import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import accelerate
import psutil
import safetensors
import torch
import torch.distributed as dist
from diffusers import WanTransformer3DModel
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, OffloadPolicy, fully_shard

from seqpar_kernels.errors import UsageError

from .checkpoint import Checkpoint

Placement = Literal["resident", "sharded", "parked", "streamed"]
"""
resident: every rank has every expert on its device.
sharded: each has a slice of every block on its device, and gathers a block just before it runs.
streamed: as sharded, but the slices wait on the host, so the host holds one copy however many ranks there are.
parked: as streamed, but the expert in use stays gathered until the other is needed.
"""


def open_expert(checkpoint: Checkpoint, name: str) -> nn.Module:
    """The expert with its weights mapped from disk: nothing is read until it is used, and all ranks share the pages."""
    with accelerate.init_empty_weights():
        model = WanTransformer3DModel.from_config(WanTransformer3DModel.load_config(checkpoint.folder / name))
    expected = model.state_dict()
    tensors: dict[str, torch.Tensor] = {}
    for path in checkpoint.weight_files(name):
        try:
            tensors.update(_mapped(path))
        except safetensors.SafetensorError as error:
            raise UsageError(f"--model-path: {path} is damaged: {error}") from None
    for key in expected.keys() | tensors.keys():
        ignored = any(re.search(pattern, key) for pattern in model._keys_to_ignore_on_load_unexpected)
        if not ignored and (key not in tensors or key not in expected or tensors[key].shape != expected[key].shape):
            raise UsageError(f"--model-path: the weight {key} of {name} is missing, or does not fit its config")
    model.load_state_dict({key: tensors[key] for key in expected}, assign=True)
    return model.eval()


def _mapped(path: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """Each block has a mapping of its own, which ends once the block has been cast, moved or sharded."""
    blocks = collections.defaultdict(list)
    with safetensors.safe_open(path, "pt") as file:
        for key in file.keys():  # noqa: SIM118 (not a dict)
            blocks[tuple(key.split(".")[:2])].append(key)
    for keys in blocks.values():
        with safetensors.safe_open(path, "pt") as file:
            yield from ((key, file.get_tensor(key)) for key in keys)


def place(
    experts: list[Any], placement: Placement, device: torch.device, dtype: torch.dtype, pin_memory: bool = False
) -> None:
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


def check_fit(experts: list[Any], placement: Placement, device: torch.device, ranks: int, per_node: int) -> None:
    """Refuse what cannot fit on a GPU or in the host's memory before loading, not by being killed halfway."""
    if device.type != "cuda":
        return
    sizes = [2 * sum(parameter.numel() for parameter in expert.parameters()) for expert in experts]
    on_device = {"resident": sum(sizes), "sharded": sum(sizes) / ranks, "parked": max(sizes), "streamed": 0}[placement]
    if on_device > (room := torch.cuda.mem_get_info(device)[1]):
        raise UsageError(
            f"the weights need {on_device / 1e9:.0f} GB on each GPU, which has {room / 1e9:.0f}; "
            "add --use-fsdp-inference or --dit-layerwise-offload (`seqpar plan` says what fits)"
        )
    on_host = sum(sizes) * per_node / ranks if placement in ("parked", "streamed") else 0
    if on_host > (room := _host_limit()):
        raise UsageError(
            f"offloading needs {on_host / 1e9:.0f} GB of host memory, and the limit here is {room / 1e9:.0f}"
        )


def _host_limit() -> int:
    limit: float = math.inf
    for path in (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if path.exists() and (text := path.read_text().strip()).isdigit():
            limit = int(text)
    return int(min(limit, psutil.virtual_memory().total))
