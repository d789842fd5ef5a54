"""Open Wan's experts a block at a time, and check that they will fit."""

import collections
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import accelerate
import psutil
import safetensors
import torch
from diffusers import WanTransformer3DModel
from torch import nn

from seqpar_kernels.errors import UsageError

from .checkpoint import Checkpoint
from .placement import Placement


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
