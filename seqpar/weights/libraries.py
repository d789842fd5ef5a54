"""Import diffusers and transformers without their warnings, and wrap the private names of theirs that loading needs."""

import contextlib
import re
from collections.abc import Iterator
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
    model._fix_state_dict_keys_on_load(tensors)


def running_on(pipeline_class: type, device: torch.device) -> type:
    """A subclass that computes on `device`. diffusers would infer it from the weights, which may be on the host."""
    return type(pipeline_class.__name__, (pipeline_class,), {"_execution_device": device})


def compile_blocks(model: Any) -> None:
    """Compile each repeated block, or the whole model if its class does not say which blocks repeat."""
    if model._repeated_blocks:
        model.compile_repeated_blocks(dynamic=False)
    else:
        model.compile(dynamic=False)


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
