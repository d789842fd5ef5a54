"""The private names of diffusers, transformers and accelerate that seqpar relies on.

Keeping them here shows what a new release may break. Nothing is imported from those packages until it is needed.
"""

import contextlib
import copy
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

HOOK_ATTRIBUTES = ("_diffusers_hook", "_hf_hook")


def hook_registry(module: nn.Module) -> Any:
    """diffusers' `HookRegistry` on this module, or None."""
    return vars(module).get("_diffusers_hook")


def accelerate_hook(module: nn.Module) -> Any:
    """accelerate's hook on this module, or None."""
    return vars(module).get("_hf_hook")


def hook_references(module: nn.Module) -> list[Any]:
    """The objects through which diffusers calls each hook's functions, innermost first."""
    registry = hook_registry(module)
    return [] if registry is None else registry._fn_refs


def innermost_forward(module: nn.Module) -> tuple[Any, str]:
    """The object and attribute that hold the module's `forward` beneath diffusers' and accelerate's hooks."""
    if references := hook_references(module):
        first = references[0]
        return first, "forward" if first.original_forward is None else "original_forward"
    return module, "_old_forward" if "_old_forward" in vars(module) else "forward"


def describe_block_to_caches(block_class: type, second_stream: str | None) -> None:
    """Tell diffusers' step caches that a block returns its hidden states, and then the argument `second_stream`."""
    from diffusers.hooks._helpers import TransformerBlockMetadata, TransformerBlockRegistry

    class Metadata(TransformerBlockMetadata):
        def _get_parameter_from_args_kwargs(self, name: str, *call: Any) -> Any:
            is_second = name == "encoder_hidden_states"  # the caches take the second stream to be the text
            return super()._get_parameter_from_args_kwargs(second_stream if is_second else name, *call)

    TransformerBlockRegistry.register(block_class, Metadata(0, 1 if second_stream else None))


def describe_block_as(block_class: type, original: type) -> None:
    """Tell the step caches that a block is like `original`, if they know that one."""
    from diffusers.hooks._helpers import TransformerBlockRegistry

    with contextlib.suppress(ValueError):
        # A copy, because `register` writes the class into the entry.
        TransformerBlockRegistry.register(block_class, copy.copy(TransformerBlockRegistry.get(original)))


def forget_block(block_class: type) -> None:
    if (helpers := sys.modules.get("diffusers.hooks._helpers")) is not None:
        helpers.TransformerBlockRegistry._registry.pop(block_class, None)


def is_first_block_cache(hook: object) -> bool:
    return hasattr(hook, "_should_compute_remaining_blocks")


@contextlib.contextmanager
def deciding_with(cache_hook: Any, should_compute: Callable[[Tensor], bool]) -> Iterator[None]:
    """Make a first-block cache ask `should_compute`, with the first block's residual, whether to run the others."""
    cache_hook._should_compute_remaining_blocks = should_compute
    try:
        yield
    finally:
        del cache_hook._should_compute_remaining_blocks


def attention_backend(processor: Any) -> str:
    """diffusers' name for the backend that the user has chosen for an attention processor.

    If a processor's class sets a backend, it needs that one (as for FlexAttention's block masks), so it counts as
    "native", which is left alone.
    """
    dispatch = sys.modules.get("diffusers.models.attention_dispatch")
    if dispatch is None or getattr(type(processor), "_attention_backend", "absent") is not None:
        return "native"
    chosen = processor._attention_backend or dispatch._AttentionBackendRegistry._active_backend
    return str(dispatch.AttentionBackendName(chosen).value)


@contextlib.contextmanager
def with_native_backend(processors: Sequence[Any]) -> Iterator[None]:
    chosen = [processor._attention_backend for processor in processors]
    try:
        for processor in processors:
            dispatch = sys.modules["diffusers.models.attention_dispatch"]
            processor._attention_backend = dispatch.AttentionBackendName.NATIVE
        yield
    finally:
        for processor, backend in zip(processors, chosen):
            processor._attention_backend = backend


def replace_vae_stages(vae: nn.Module, encode: Callable[..., Any], decode: Callable[..., Any]) -> None:
    """Replace the methods beneath a VAE's `encode` and `decode`. Those two are left for offloading to hook into."""
    vars(vae).update(_encode=encode, _decode=decode)


def restore_vae_stages(vae: nn.Module) -> None:
    vars(vae).pop("_encode", None)
    vars(vae).pop("_decode", None)


def has_vae_stages_of(vae: nn.Module, cls: Any) -> bool:
    """Whether the VAE's class has the methods of `cls` beneath `encode` and `decode`."""
    return all(getattr(type(vae), name) is getattr(cls, name) for name in ("_encode", "_decode"))


def stock_encode(vae: Any, video: Tensor) -> Tensor:
    return type(vae)._encode(vae, video)


def stock_decode(vae: Any, latents: Tensor, return_dict: bool = True) -> Any:
    return type(vae)._decode(vae, latents, return_dict)


def block_class_names(model: Any) -> Sequence[str]:
    """The classes of the blocks that a model repeats."""
    return getattr(model, "_repeated_blocks", None) or model._no_split_modules or ()


def float32_module_names(model: Any) -> Sequence[str]:
    return model._keep_in_fp32_modules or ()


def is_ignorable(model: Any, key: str) -> bool:
    """Whether the model's class declares that a file may hold `key` to no effect."""
    return any(re.search(pattern, key) for pattern in model._keys_to_ignore_on_load_unexpected or ())


def rename_old_keys(model: Any, tensors: dict[str, Tensor]) -> None:
    """Rename keys in place, as diffusers does when it loads a VAE that an early release saved."""
    import diffusers

    if isinstance(model, diffusers.ModelMixin):
        model._fix_state_dict_keys_on_load(tensors)


def single_file_converter(model: Any) -> Callable[[dict[str, Tensor]], Any] | None:
    """diffusers' function from the makers' state dict for this model to its own, if it has one."""
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    if (entry := SINGLE_FILE_LOADABLE_CLASSES.get(type(model).__name__)) is None:
        return None
    return lambda tensors: entry["checkpoint_mapping_fn"](checkpoint=tensors, config=model.config)


def gguf_dequantizer(type_name: str) -> Callable[..., Tensor] | None:
    """diffusers' function that expands blocks of one of GGUF's types on any device, if it has one.

    It takes the blocks, the values and the bytes in each, and the dtype to compute in.
    """
    from diffusers.quantizers.gguf.utils import dequantize_functions

    return next((function for kind, function in dequantize_functions.items() if kind.name == type_name), None)


def running_on(pipeline_class: type, device: torch.device) -> type:
    """A subclass that computes on `device`. diffusers would infer it from the weights, which may be on the host."""
    return type(pipeline_class.__name__, (pipeline_class,), {"_execution_device": device, "device": device})


def own_blocks(modular_pipeline: Any) -> Any:
    """The blocks that it runs. Its `blocks` attribute is a copy."""
    return modular_pipeline._blocks
