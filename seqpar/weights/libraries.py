"""Import diffusers and transformers without their warnings, and wrap the private names of theirs that loading needs."""

import contextlib
import json
import logging
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import diffusers
import torch
import transformers

from ..logs import suppress_warnings


def is_ignorable(model: Any, key: str) -> bool:
    """Whether the model's class declares that a file may hold `key` to no effect."""
    return any(re.search(pattern, key) for pattern in model._keys_to_ignore_on_load_unexpected or ())


def rename_old_keys(model: Any, tensors: dict[str, torch.Tensor]) -> None:
    """Rename keys in place, as diffusers does when it loads a VAE that an early release saved."""
    if isinstance(model, diffusers.ModelMixin):
        model._fix_state_dict_keys_on_load(tensors)


def restore_unknown_token(component: Any) -> None:
    """Make a Unigram tokenizer give its own unknown token for a character that its vocabulary lacks.

    transformers 5 builds every T5 tokenizer with T5's id for that token, which in UMT5's vocabulary is `<s>`.
    """
    from tokenizers.models import Unigram

    backend = getattr(component, "backend_tokenizer", None)
    if backend is None or not isinstance(backend.model, Unigram) or component.unk_token_id is None:
        return
    saved = json.loads(backend.to_str())["model"]
    if saved["unk_id"] != component.unk_token_id < len(saved["vocab"]):
        backend.model = Unigram(list(map(tuple, saved["vocab"])), component.unk_token_id, saved["byte_fallback"])


def single_file_converter(model: Any) -> Callable[[dict[str, torch.Tensor]], Any] | None:
    """diffusers' function from the makers' state dict for this model to its own, if it has one."""
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    if (entry := SINGLE_FILE_LOADABLE_CLASSES.get(type(model).__name__)) is None:
        return None
    return lambda tensors: entry["checkpoint_mapping_fn"](checkpoint=tensors, config=model.config)


def lora_converter(pipeline_name: Any) -> Callable[[dict[str, torch.Tensor]], Any] | None:
    """The pipeline's function from a trainer's LoRA to one with diffusers' names, if it has one."""
    if (read := getattr(getattr(diffusers, str(pipeline_name), None), "lora_state_dict", None)) is None:
        return None
    return lambda tensors: result[0] if isinstance(result := read(tensors), tuple) else result


def describe_block_to_caches(block_class: type, second_stream: str | None) -> None:
    """Tell diffusers' step caches that a block returns its hidden states, and then the argument `second_stream`."""
    from diffusers.hooks._helpers import TransformerBlockMetadata, TransformerBlockRegistry

    class Metadata(TransformerBlockMetadata):
        def _get_parameter_from_args_kwargs(self, name: str, *call: Any) -> Any:
            is_second = name == "encoder_hidden_states"  # the caches take the second stream to be the text
            return super()._get_parameter_from_args_kwargs(second_stream if is_second else name, *call)

    TransformerBlockRegistry.register(block_class, Metadata(0, 1 if second_stream else None))


def running_on(pipeline_class: type, device: torch.device) -> type:
    """A subclass that computes on `device`. diffusers would infer it from the weights, which may be on the host."""
    return type(pipeline_class.__name__, (pipeline_class,), {"_execution_device": device, "device": device})


def own_blocks(modular_pipeline: Any) -> Any:
    """The blocks that it runs. Its `blocks` attribute is a copy."""
    return modular_pipeline._blocks


def reporting_device(model: Any, device: torch.device) -> None:
    """Make `model.device` the device that it computes on, though some of its weights wait on the host.

    Pipelines read that attribute to decide where the model's inputs go.
    """
    cls = type(model)
    model.__class__ = type(cls.__name__, (cls,), {"device": device, "__module__": cls.__module__})


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Hide all that diffusers, transformers and torch log or warn of, for a call whose errors we report ourselves."""
    loggers = [logging.getLogger(name) for name in ("diffusers", "transformers", "torch._subclasses.fake_tensor")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for logger, level in zip(loggers, levels):
            logger.setLevel(level)


@contextlib.contextmanager
def no_progress_bars() -> Iterator[None]:
    """Hide loading bars for a while only, because transformers' switch also hides the progress of downloads."""
    switches = [x.utils.logging for x in (diffusers, transformers) if x.utils.logging.is_progress_bar_enabled()]
    for switch in switches:
        switch.disable_progress_bar()
    try:
        yield
    finally:
        for switch in switches:
            switch.enable_progress_bar()


# On import they report each optional package that is missing, and torchao each kernel library that it cannot load.
with suppress_warnings():
    _ = transformers.PreTrainedModel, diffusers.DiffusionPipeline, diffusers.AutoencoderKL
