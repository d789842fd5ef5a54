"""Build a checkpoint's components, and the stock pipeline around them."""

from typing import Any

import diffusers
import torch
import transformers

from seqpar_kernels.errors import UsageError

from ..models.wan.vae import set_decoder_dtype
from . import weights
from .checkpoint import Checkpoint
from .model import Model, lora_file
from .placement import place


def component(checkpoint: Checkpoint, name: str, dtype: torch.dtype | None = None) -> Any:
    """A component by the class that the index names, which must be diffusers' or transformers' own."""
    library, class_name = checkpoint.index.get(name) or (None, None)
    if library is None:
        return None
    cls = getattr({"diffusers": diffusers, "transformers": transformers}.get(library), str(class_name), None)
    if cls is None:
        raise UsageError(f"--model-path: its {name} is a {library}.{class_name}, which generate does not load")
    options: dict[str, Any] = {} if dtype is None else {"use_safetensors": True}
    if dtype is not None and library == "transformers":  # diffusers loads in float32 unless told otherwise
        options["dtype"] = dtype
    if name == "tokenizer":
        options["trust_remote_code"] = False
    return cls.from_pretrained(checkpoint.folder / name, **options)


def load_vae(model: Model, device: torch.device) -> Any:
    """In float32 on GPUs too, as Wan's authors and diffusers run it, unless the decoder is to be in bfloat16."""
    vae = component(model.checkpoint, "vae", torch.float32).requires_grad_(False)
    if model.setup.vae_precision == "bf16":
        set_decoder_dtype(vae, torch.bfloat16)
    return vae.to(device)


def load_experts(model: Model, device: torch.device) -> dict[str, Any]:
    setup = model.setup
    experts: dict[str, Any] = {name: weights.open_expert(model.checkpoint, name) for name in model.checkpoint.experts}
    for name, expert in experts.items():
        own = name == "transformer_2" and setup.lora_path_2 is not None
        if (source := setup.lora_path_2 if own else setup.lora_path) is not None:
            _add_lora(expert, "--lora-path" + "-2" * own, source, setup.lora_scale)
    place(list(experts.values()), model.placement, device, model.dtype, setup.pin_cpu_memory)
    if setup.enable_torch_compile:
        for block in (block for expert in experts.values() for block in expert.blocks):
            block.compile(dynamic=False)
    return experts


def wan_pipeline(checkpoint: Checkpoint, parts: dict[str, Any], with_image: bool, device: torch.device) -> Any:
    """With no text encoder, since it is given embeddings, and no scheduler, since each job has its own."""
    stock = diffusers.WanPipeline
    parts = parts | dict.fromkeys(("tokenizer", "text_encoder", "scheduler"))
    if with_image:
        stock, encoder = diffusers.WanImageToVideoPipeline, component(checkpoint, "image_encoder", torch.float32)
        parts["image_encoder"] = encoder and encoder.to(device)
        parts["image_processor"] = component(checkpoint, "image_processor")

    class Pipeline(stock):  # type: ignore[valid-type, misc]
        _execution_device = device  # diffusers infers it from the weights, which may be on the host

    return Pipeline(**parts, expand_timesteps=checkpoint.index.get("expand_timesteps", False))


def _add_lora(expert: Any, flag: str, source: str, scale: float | None) -> None:
    from peft.tuners.lora import LoraLayer

    path, pipeline = lora_file(flag, source), diffusers.WanPipeline
    try:
        options = {"weight_name": path.name, "use_safetensors": True, "return_lora_metadata": True}
        state, metadata = pipeline.lora_state_dict(str(path.parent), **options)
        state = pipeline._maybe_expand_t2v_lora_for_i2v(expert, state)
        prefix = "transformer" if any(key.startswith("transformer.") for key in state) else None
        expert.load_lora_adapter(state, prefix=prefix, adapter_name="default", metadata=metadata)
    except (KeyError, RuntimeError, ValueError) as error:
        raise UsageError(f"{flag} {source!r} is not a LoRA for this model: {str(error)[:300]}") from None
    adapted = sum(isinstance(module, LoraLayer) for module in expert.modules())
    if not adapted or adapted != sum(key.endswith("lora_A.weight") for key in state):
        raise UsageError(f"{flag} {source!r} is not a LoRA for this model: only {adapted} of its layers exist here")
    if scale is not None:
        expert.set_adapters("default", scale)
