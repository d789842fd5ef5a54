"""Check a checkpoint's components against their files' headers, and load them without running the folder's code."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import accelerate
import diffusers
import torch
import transformers
from torch import Tensor

from ..logs import suppress_warnings
from ..options.spelling import spell
from . import libraries
from .checkpoint import Checkpoint
from .files import WeightFiles

_CLASSES_WITHOUT_WEIGHTS = re.compile("Tokenizer|Processor|FeatureExtractor|Scheduler|Guidance")


def class_of(checkpoint: Checkpoint, name: str) -> Any:
    """The class that the index names for a component. It must be one of diffusers' or transformers' own."""
    library, class_name = checkpoint.index[name]
    cls = getattr({"diffusers": diffusers, "transformers": transformers}.get(library), str(class_name), None)
    # Any other class, such as an AutoModel or a pipeline, could load code or pickles from the folder.
    is_model = isinstance(cls, type) and issubclass(cls, diffusers.ModelMixin | transformers.PreTrainedModel)
    if not (
        is_model
        if checkpoint.has_weights(name)
        else cls and not is_model and _CLASSES_WITHOUT_WEIGHTS.search(class_name)
    ):
        raise checkpoint.source.error(f"its {name} is a {library}.{class_name}, which generate does not load")
    return cls


def empty_model(checkpoint: Checkpoint, name: str) -> Any:
    """A component that is a diffusers model, with its parameters on the meta device."""
    with accelerate.init_empty_weights():
        return class_of(checkpoint, name).from_config(checkpoint.config(name))


def compare(files: WeightFiles, name: str, expected: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> None:
    """Refuse the tensors `found` in the files unless their names and shapes are those that the component expects."""
    for key in sorted(found.keys() & expected.keys()):
        if expected[key].is_floating_point() and not found[key].is_floating_point():
            raise files.error(f"{key} is quantised in a way that is not read; pass weights in 16 bits or scaled fp8")
        if found[key].shape != expected[key].shape:
            shapes = tuple(found[key].shape), tuple(expected[key].shape)
            raise files.error(f"{key} is {shapes[0]}, but the {name} of {spell('model_path')} needs {shapes[1]}")
    _refuse_keys(files, name, expected.keys() - found.keys(), found.keys() - expected.keys())


def _refuse_keys(files: WeightFiles, name: str, missing: set[str], unexpected: set[str]) -> None:
    for keys, fault in ((missing, f"is missing from the {name}"), (unexpected, f"has no place in the {name}")):
        if keys:
            raise files.error(f"{min(keys)} {fault}" + (f", like {len(keys) - 1} more" if len(keys) > 1 else ""))


def check_all(checkpoint: Checkpoint, names: Sequence[str]) -> dict[str, int]:
    """Check these components, and return the bytes in 16 bits of each that has weights."""
    for name in names:
        if not checkpoint.has_weights(name):
            load(checkpoint, name)  # a tokenizer or a scheduler is small enough to be checked by loading it
    return {name: 2 * check(checkpoint, name) for name in names if checkpoint.has_weights(name)}


@libraries.no_progress_bars()
def check(checkpoint: Checkpoint, name: str) -> int:
    """Check from the headers that the component's files match its parameters, and return how many it has."""
    files = checkpoint.weights(name)
    found = files.meta_tensors()
    if checkpoint.index[name][0] != "transformers":
        model = empty_model(checkpoint, name)
        libraries.rename_old_keys(model, found)
        compare(
            files, name, model.state_dict(), {k: x for k, x in found.items() if not libraries.is_ignorable(model, k)}
        )
        return int(model.num_parameters())
    # Only transformers knows which keys it renames, ties or ignores, so we have it load the meta tensors.
    with suppress_warnings():
        options = {"device_map": "meta", "output_loading_info": True, "ignore_mismatched_sizes": True}
        model, report = _from_tensors(checkpoint, name, found, **options)
    expected = model.state_dict()
    shared = expected.keys() & found.keys()
    compare(files, name, {key: expected[key] for key in shared}, {key: found[key] for key in shared})
    for key, shape, needed in sorted(report["mismatched_keys"]):
        raise files.error(f"{key} is {tuple(shape)}, but the {name} of {spell('model_path')} needs {tuple(needed)}")
    _refuse_keys(files, name, set(report["missing_keys"]), set(report["unexpected_keys"]))
    return int(model.num_parameters())


@libraries.no_progress_bars()
def load(checkpoint: Checkpoint, name: str, dtype: torch.dtype = torch.float32) -> Any:
    """The component, on the host, or None if the checkpoint does not have it."""
    if name not in checkpoint.components:
        return None
    cls, folder = class_of(checkpoint, name), checkpoint.folder / name
    is_from_transformers = checkpoint.index[name][0] == "transformers"
    if not checkpoint.has_weights(name):
        vocabularies = sorted({*getattr(cls, "vocab_files_names", {}).values()})
        if vocabularies and not any((folder / file).exists() for file in (*vocabularies, "tokenizer.json")):
            # transformers would silently make an empty tokenizer
            raise checkpoint.source.error(f"{folder} has no {' or '.join(vocabularies)}")
        try:
            return cls.from_pretrained(folder, **({"trust_remote_code": False} if is_from_transformers else {}))
        except (ImportError, OSError, ValueError) as error:
            raise checkpoint.source.error(f"its {name} cannot be read: {error}") from None
    if is_from_transformers:
        return _from_tensors(checkpoint, name, checkpoint.weights(name).map_tensors(), dtype=dtype).requires_grad_(
            False
        )
    return cls.from_pretrained(folder, use_safetensors=True, torch_dtype=dtype).requires_grad_(False)


def move(module: Any, device: torch.device, offload: bool) -> None:
    """With `offload`, the weights stay on the host, and each layer's are copied to the GPU while it runs."""
    if offload and device.type == "cuda":
        accelerate.cpu_offload(module, device)
    else:
        module.to(device)


def _from_tensors(checkpoint: Checkpoint, name: str, tensors: dict[str, Tensor], **options: Any) -> Any:
    """Build a transformers model. Given the folder, it would also load an adapter or kernels that files there name."""
    cls, config = class_of(checkpoint, name), checkpoint.config(name)
    if config.get("quantization_config"):
        raise checkpoint.source.error(f"its {name} is quantised; load it with diffusers and use seqpar.parallelize")
    config = cls.config_class.from_dict(_without_kernel_choices(config))
    return cls.from_pretrained(None, config=config, state_dict=tensors, use_kernels=False, **options)


def _without_kernel_choices(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _without_kernel_choices(value) for key, value in config.items() if "_implementation" not in key}
