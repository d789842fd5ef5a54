"""Import diffusers and transformers without their warnings, and adjust what they do while a model loads."""

import contextlib
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import diffusers
import torch
import transformers

from ..logs import suppress_warnings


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


def lora_converter(pipeline_name: Any) -> Callable[[dict[str, torch.Tensor]], Any] | None:
    """The pipeline's function from a trainer's LoRA to one with diffusers' names, if it has one."""
    if (read := getattr(getattr(diffusers, str(pipeline_name), None), "lora_state_dict", None)) is None:
        return None
    return lambda tensors: result[0] if isinstance(result := read(tensors), tuple) else result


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
