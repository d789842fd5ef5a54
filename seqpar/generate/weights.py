"""Open Wan's experts a block at a time."""

import collections
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import accelerate
import safetensors
import torch
from diffusers import WanTransformer3DModel
from torch import nn

from seqpar_kernels.errors import UsageError

from .checkpoint import Checkpoint


def skeleton(checkpoint: Checkpoint, name: str) -> Any:
    """The expert, with parameters that hold no data."""
    with accelerate.init_empty_weights():
        return WanTransformer3DModel.from_config(checkpoint.config(name))


def open_expert(checkpoint: Checkpoint, name: str) -> nn.Module:
    """The expert with its weights mapped from disk: nothing is read until it is used, and all ranks share the pages."""
    model = skeleton(checkpoint, name)
    expected = model.state_dict()
    tensors: dict[str, torch.Tensor] = {}
    for file in checkpoint.weight_files(name):
        tensors.update(_mapped(checkpoint.folder / file))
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
