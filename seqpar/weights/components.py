"""A checkpoint's components: checked against their headers, and loaded with no code or pickle from the folder."""

import re
from collections.abc import Mapping
from typing import Any

import accelerate
import diffusers
import torch
import transformers
from torch import Tensor

from seqpar_kernels.errors import UsageError

from ..logs import muted
from . import libraries
from .checkpoint import Checkpoint
from .files import Files

_WEIGHTLESS = re.compile("Tokenizer|Processor|FeatureExtractor|Scheduler|Guidance")


def class_of(checkpoint: Checkpoint, name: str) -> Any:
    """The one that the index names, which must be diffusers' or transformers' own."""
    library, class_name = checkpoint.index[name]
    cls = getattr({"diffusers": diffusers, "transformers": transformers}.get(library), str(class_name), None)
    # Any other class, such as an AutoModel or a pipeline, might load from the folder what it pleases.
    is_model = isinstance(cls, type) and issubclass(cls, diffusers.ModelMixin | transformers.PreTrainedModel)
    if not (is_model if checkpoint.has_weights(name) else cls and not is_model and _WEIGHTLESS.search(class_name)):
        raise UsageError(f"--model-path: its {name} is a {library}.{class_name}, which generate does not load")
    return cls


def skeleton(checkpoint: Checkpoint, name: str) -> Any:
    """One of diffusers' models, with parameters that hold no data."""
    with accelerate.init_empty_weights():
        return class_of(checkpoint, name).from_config(checkpoint.config(name))


def compare(files: Files, name: str, expected: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> None:
    for key in sorted(found.keys() & expected.keys()):
        if expected[key].is_floating_point() and not found[key].is_floating_point():
            raise files.refusal(f"{key} is quantised in a way that is not read; pass weights in 16 bits or scaled fp8")
        if found[key].shape != expected[key].shape:
            shapes = tuple(found[key].shape), tuple(expected[key].shape)
            raise files.refusal(f"{key} is {shapes[0]}, but the {name} of --model-path needs {shapes[1]}")
    _refuse_keys(files, name, expected.keys() - found.keys(), found.keys() - expected.keys())


def _refuse_keys(files: Files, name: str, missing: set[str], unexpected: set[str]) -> None:
    for keys, fault in ((missing, f"is missing from the {name}"), (unexpected, f"has no place in the {name}")):
        if keys:
            raise files.refusal(f"{min(keys)} {fault}" + f", like {len(keys) - 1} more" * (len(keys) > 1))


@libraries.no_progress_bars()
def check(checkpoint: Checkpoint, name: str) -> int:
    """That each tensor in its files has a place, and each place a tensor. Returns the count of parameters."""
    files = checkpoint.weights(name)
    found = files.outlines()
    if checkpoint.index[name][0] != "transformers":
        model = skeleton(checkpoint, name)
        libraries.rename_old_keys(model, found)
        compare(
            files, name, model.state_dict(), {k: x for k, x in found.items() if not libraries.is_ignorable(model, k)}
        )
        return int(model.num_parameters())
    # Only transformers knows which keys it renames, ties or ignores, so it loads the outlines.
    with muted():
        options = {"device_map": "meta", "output_loading_info": True, "ignore_mismatched_sizes": True}
        model, report = _from_tensors(checkpoint, name, found, **options)
    expected = model.state_dict()
    shared = expected.keys() & found.keys()
    compare(files, name, {key: expected[key] for key in shared}, {key: found[key] for key in shared})
    for key, shape, needed in sorted(report["mismatched_keys"]):
        raise files.refusal(f"{key} is {tuple(shape)}, but the {name} of --model-path needs {tuple(needed)}")
    _refuse_keys(files, name, set(report["missing_keys"]), set(report["unexpected_keys"]))
    return int(model.num_parameters())


@libraries.no_progress_bars()
def load(checkpoint: Checkpoint, name: str, dtype: torch.dtype = torch.float32) -> Any:
    """None if the checkpoint has no such component."""
    if name not in checkpoint.components:
        return None
    cls, folder = class_of(checkpoint, name), checkpoint.folder / name
    of_transformers = checkpoint.index[name][0] == "transformers"
    if not checkpoint.has_weights(name):
        vocabularies = sorted({*getattr(cls, "vocab_files_names", {}).values()})
        if vocabularies and not any((folder / file).exists() for file in (*vocabularies, "tokenizer.json")):
            # transformers would make up an empty one
            raise UsageError(f"--model-path: {folder} has no {' or '.join(vocabularies)}")
        try:
            return cls.from_pretrained(folder, **({"trust_remote_code": False} if of_transformers else {}))
        except (ImportError, OSError, ValueError) as error:
            raise UsageError(f"--model-path: its {name} cannot be read: {error}") from None
    if of_transformers:
        return _from_tensors(checkpoint, name, checkpoint.weights(name).mapped(), dtype=dtype).requires_grad_(False)
    return cls.from_pretrained(folder, use_safetensors=True, torch_dtype=dtype).requires_grad_(False)


def move(module: Any, device: torch.device, offload: bool) -> None:
    """With `offload`, it stays on the host, and each layer visits the GPU while it runs."""
    if offload and device.type == "cuda":
        accelerate.cpu_offload(module, device)
    else:
        module.to(device)


def _from_tensors(checkpoint: Checkpoint, name: str, tensors: dict[str, Tensor], **options: Any) -> Any:
    """Given the folder, transformers would also follow an adapter's config there, or fetch kernels that it names."""
    cls, config = class_of(checkpoint, name), checkpoint.config(name)
    if config.get("quantization_config"):
        raise UsageError(f"--model-path: its {name} is quantised; load it with diffusers and use seqpar.parallelize")
    config = cls.config_class.from_dict(_without_kernels(config))
    return cls.from_pretrained(None, config=config, state_dict=tensors, use_kernels=False, **options)


def _without_kernels(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _without_kernels(value) for key, value in config.items() if "_implementation" not in key}
