"""Check a checkpoint's components against their files' headers, and load them without running the folder's code."""

import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import accelerate
import diffusers
import torch
import transformers
from torch import Tensor

from ..logs import suppress_warnings
from ..options.spelling import spell
from . import libraries, placement, state_dicts
from .checkpoint import Checkpoint
from .files import WeightFiles
from .quantization.packed import PackedLinear, PackedWeight, can_stay_packed
from .state_dicts import StateDict

_CLASSES_WITHOUT_WEIGHTS = re.compile("Tokenizer|Processor|FeatureExtractor|Scheduler|Guidance")
# The parts of a text encoder that a text alone never reaches. llama.cpp keeps the first three in a file of their own.
_BEYOND_TEXT = re.compile(r"(model\.)?(visual|vision_tower|multi_modal_projector)(?=\.)|lm_head(?=\.)")


def class_of(checkpoint: Checkpoint, name: str) -> Any:
    """The class that the index names for a component. It must be one of diffusers' or transformers' own."""
    library, class_name = checkpoint.index[name]
    # The library of a class that belongs to one pipeline is the name of that pipeline's package in diffusers.
    module = {"diffusers": diffusers, "transformers": transformers}.get(library)
    cls = getattr(module or getattr(diffusers.pipelines, library, None), str(class_name), None)
    if cls is None and library == "transformers":  # PRX's package has a class that transformers does not export
        pipeline = getattr(diffusers, str(checkpoint.pipeline_name), object)
        cls = getattr(sys.modules.get(pipeline.__module__.rpartition(".")[0]), str(class_name), None)
    # Any other class, such as an AutoModel or a pipeline, could load code or pickles from the folder.
    is_model = isinstance(cls, type) and issubclass(cls, diffusers.ModelMixin | transformers.PreTrainedModel)
    is_small = cls is not None and not is_model and _CLASSES_WITHOUT_WEIGHTS.search(class_name)
    if not (is_model if checkpoint.has_weights(name) else is_small):
        raise checkpoint.source.error(f"its {name} is a {library}.{class_name}, which generate does not load")
    return cls


def is_from_transformers(checkpoint: Checkpoint, name: str) -> bool:
    """Among a pipeline's models, these are its text and image encoders and its prompt rewriters."""
    return bool(checkpoint.index[name][0] == "transformers")


def empty_model(checkpoint: Checkpoint, name: str) -> Any:
    """A component that has weights, with its parameters on the meta device."""
    cls = class_of(checkpoint, name)
    with suppress_warnings(), accelerate.init_empty_weights():
        if is_from_transformers(checkpoint, name):
            model = cls(_transformers_config(checkpoint, name))
        else:
            model = cls.from_config(checkpoint.config(name))
    if is_from_transformers(checkpoint, name):
        model.tie_weights()  # making a parameter empty replaces it, which unties it
    return model.eval().requires_grad_(False)


def compare(files: WeightFiles, name: str, expected: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> None:
    """Refuse the tensors `found` in the files unless their names and shapes are those that the component expects."""
    for key in sorted(found.keys() & expected.keys()):
        if expected[key].is_floating_point() and not found[key].is_floating_point():
            raise files.error(f"{key} is quantised in a way that is not read; the manual lists the formats")
        if found[key].shape != expected[key].shape:
            shapes = tuple(found[key].shape), tuple(expected[key].shape)
            raise files.error(f"{key} is {shapes[0]}, but the {name} of {spell('model_path')} needs {shapes[1]}")
    _refuse_keys(files, name, expected.keys() - found.keys(), found.keys() - expected.keys())


def _refuse_keys(files: WeightFiles, name: str, missing: set[str], unexpected: set[str]) -> None:
    for keys, fault in ((missing, f"is missing from the {name}"), (unexpected, f"has no place in the {name}")):
        if keys:
            raise files.error(
                f"{min(keys)} {fault}" + (f"; the same goes for {len(keys) - 1} more" if len(keys) > 1 else "")
            )


def check_all(checkpoint: Checkpoint, names: Sequence[str]) -> None:
    for name in names:
        if not checkpoint.has_weights(name):
            load(checkpoint, name)  # a tokenizer or a scheduler is small enough to be checked by loading it
    for name in filter(checkpoint.has_weights, names):
        check(checkpoint, name)


@libraries.no_progress_bars()
def check(checkpoint: Checkpoint, name: str) -> int:
    """Check from the headers that the component's files match its parameters, and return how many it has."""
    files = checkpoint.weights(name)
    if not is_from_transformers(checkpoint, name):
        model = empty_model(checkpoint, name)
        found = state_dicts.match(files, files.meta_tensors(), model, checkpoint.naming(name)).tensors
        compare(files, name, model.state_dict(), found)
        is_marked = any(key.endswith(state_dicts.TIMESTEP_ZERO_MARKER) for key in files.header().tensors)
        if is_marked and "Edit" in str(checkpoint.pipeline_name) and not model.config.get("zero_cond_t"):
            needs = f"a {spell('model_path')} whose transformer has zero_cond_t, such as Qwen-Image-Edit-2511"
            raise files.error(f"it has {state_dicts.TIMESTEP_ZERO_MARKER}, so it needs {needs}")
        return int(model.num_parameters())
    # Only transformers knows which keys it renames, ties or ignores, so we have it load the meta tensors.
    found = _tensors(checkpoint, name, files.meta_tensors(), torch.float32).tensors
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
    if not checkpoint.has_weights(name):
        return _load_without_weights(checkpoint, name)
    if is_from_transformers(checkpoint, name):
        return _load_encoder(checkpoint, name, dtype)
    if name not in checkpoint.single_files:
        folder = checkpoint.locations[name].folder
        with suppress_warnings():  # published configs have keys that diffusers never reads, such as `clip_output`
            model = class_of(checkpoint, name).from_pretrained(folder, use_safetensors=True, torch_dtype=dtype)
        return model.requires_grad_(False)
    model = empty_model(checkpoint, name)
    tensors, packed = _tensors(checkpoint, name, checkpoint.weights(name).map_tensors(), dtype)
    model.load_state_dict(tensors | _expanded(tensors, packed, dtype), assign=True)
    placement.cast_and_move(model, torch.device("cpu"), dtype)
    return model


def move(module: Any, device: torch.device, offload: bool) -> None:
    """With `offload`, the weights stay on the host, and each layer's are copied to the GPU while it runs."""
    if offload and device.type == "cuda":
        accelerate.cpu_offload(module, device)
    else:
        module.to(device)


def stream_blocks(model: Any, device: torch.device) -> None:
    """Keep a model's repeated blocks on the host, and copy each to `device` while it runs. The rest stays there.

    Unlike `move`, this works for a model whose code reads a layer's weights without calling that layer.
    """
    for block in placement.repeated_blocks(model).values():
        accelerate.cpu_offload(block.cpu(), device, preload_module_classes=[type(block).__name__])
    for tensor in (*model.parameters(), *model.buffers()):
        if not tensor.is_meta:
            tensor.data = tensor.to(device)
    libraries.reporting_device(model, device)


def _load_without_weights(checkpoint: Checkpoint, name: str) -> Any:
    cls, folder = class_of(checkpoint, name), checkpoint.locations[name].folder
    try:
        vocabularies = sorted({*getattr(cls, "vocab_files_names", {}).values()})
        if vocabularies and not any((folder / file).exists() for file in (*vocabularies, "tokenizer.json")):
            raise FileNotFoundError(f"{folder} has no {' or '.join(vocabularies)}")  # or it would be left empty
        options = {"trust_remote_code": False} if is_from_transformers(checkpoint, name) else {}
        component = cls.from_pretrained(folder, **options)
    except (ImportError, OSError, ValueError) as error:
        needs_torchvision = "torchvision" in str(error).lower()
        reason = "it needs torchvision; install seqpar with its `vision` extra" if needs_torchvision else error
        raise checkpoint.source.error(f"its {name} cannot be read: {reason}") from None
    libraries.restore_unknown_token(component)
    return component


def _load_encoder(checkpoint: Checkpoint, name: str, dtype: torch.dtype) -> Any:
    """The linear layers of its blocks stay quantised if the file has them so. Their inputs are never rounded."""
    tensors, packed = _tensors(checkpoint, name, checkpoint.weights(name).map_tensors(), dtype)
    kept = {}
    if packed:
        empty = empty_model(checkpoint, name)
        blocks = placement.repeated_blocks(empty).items()
        layers = {f"{path}.weight": x for start, block in blocks for path, x in block.named_modules(prefix=start)}
        kept = {key: x for key, x in packed.items() if key in layers and can_stay_packed(layers[key], x)}
    tensors |= _expanded(tensors, {key: x for key, x in packed.items() if key not in kept}, dtype)
    model = _from_tensors(checkpoint, name, tensors, dtype=dtype).requires_grad_(False)
    for key, weight in kept.items():
        path = key.removesuffix(".weight")
        model.set_submodule(path, PackedLinear(weight, model.get_submodule(path).bias, dtype, uses_matmul=False))
    absent = {
        key for key, x in tensors.items() if key not in packed and _BEYOND_TEXT.match(key) and not any(x.stride())
    }
    for path in {match[0] for match in map(_BEYOND_TEXT.match, absent) if match}:
        _leave_out(model, path, checkpoint.weights(name))
    return model


def _leave_out(model: Any, path: str, files: WeightFiles) -> None:
    """Free a part for which the file has no weights, and make any use of it an error."""

    def refuse(*_: object) -> None:
        raise files.error(f"this request needs the encoder's {path}, which is not in the file; pass one that has it")

    part = model.get_submodule(path)
    for parameter in part.parameters():
        parameter.data = parameter.new_empty(0)
    part.register_forward_pre_hook(refuse)


def _expanded(
    tensors: Mapping[str, Tensor], packed: Mapping[str, PackedWeight], dtype: torch.dtype
) -> dict[str, Tensor]:
    return {key: weight.expand(tensors[key].shape, dtype) for key, weight in packed.items()}


def _tensors(checkpoint: Checkpoint, name: str, found: dict[str, Tensor], dtype: torch.dtype) -> StateDict:
    """The tensors of a file that the user gave get the model's names.

    Where a GGUF file has only the language model, the other parts get stand-ins, whose strides are all zero.
    """
    if name not in checkpoint.single_files:
        return StateDict(found, {})
    model, files = empty_model(checkpoint, name), checkpoint.weights(name)
    state = state_dicts.match(files, found, model, checkpoint.naming(name), dtype)
    device = "meta" if any(x.is_meta for x in found.values()) else "cpu"
    for key, parameter in model.named_parameters():
        if files.is_gguf and _BEYOND_TEXT.match(key):
            state.tensors.setdefault(key, torch.zeros((), dtype=dtype, device=device).expand(parameter.shape))
    return state


def _from_tensors(checkpoint: Checkpoint, name: str, tensors: dict[str, Tensor], **options: Any) -> Any:
    """Build a transformers model. Given the folder, it would also load an adapter or kernels that files there name."""
    cls, config = class_of(checkpoint, name), _transformers_config(checkpoint, name)
    return cls.from_pretrained(None, config=config, state_dict=tensors, use_kernels=False, **options)


def _transformers_config(checkpoint: Checkpoint, name: str) -> Any:
    if (config := checkpoint.config(name)).get("quantization_config"):
        raise checkpoint.source.error(f"its {name} is quantised; load it with diffusers and use seqpar.parallelize")
    cls = class_of(checkpoint, name)
    config = cls.config_class.from_dict(_without_kernel_choices(config))
    is_half = cls.__name__.endswith("Encoder") and hasattr(config, "decoder")  # saved with its whole model's config
    return getattr(config, "encoder", config) if is_half else config


def _without_kernel_choices(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _without_kernel_choices(value) for key, value in config.items() if "_implementation" not in key}
