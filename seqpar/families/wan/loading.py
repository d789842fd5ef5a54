"""Load Wan's VAE and experts, and build the stock pipeline around them."""

from typing import Any

import diffusers
import torch
from torch import nn

from ...generate.prepare import Model
from ...logs import Log
from ...weights import components, denoisers, fp8, libraries
from ...weights.checkpoint import Checkpoint
from ...weights.placement import place
from .step_cache import StepCache
from .vae.parallel import set_decoder_dtype


def load_vae(model: Model) -> Any:
    """On the host, and in float32 as Wan's authors and diffusers run it, unless the decoder is to be in bfloat16."""
    vae = components.load(model.checkpoint, "vae")
    if model.setup.vae_precision == "bf16":
        set_decoder_dtype(vae, torch.bfloat16)
    return vae


def load_experts(model: Model, device: torch.device, log: Log) -> tuple[dict[str, Any], StepCache | None]:
    setup, merge = model.setup, model.setup.lora_merge_mode == "merge"
    opened = {name: denoisers.open_expert(model.checkpoint, name, expert) for name, expert in model.experts.items()}
    blocks = {block: (x, index) for x in opened.values() for index, block in enumerate(x.model.blocks)}

    def convert(block: nn.Module) -> None:
        expert, index = blocks[block]
        expert.edit_block(index, merge)
        if setup.quantization == "fp8":
            fp8.quantise(block, fp8.has_products(device))

    if setup.quantization == "fp8" and not fp8.has_products(device):
        log("this device has no fp8 products, so only the weights are rounded: that saves memory, not time")
    for expert in opened.values():
        for note in expert.notes:
            log(note)
        expert.edit_outer_layers(merge)
    experts = {name: expert.model for name, expert in opened.items()}
    cache = None if setup.step_cache is None else StepCache(experts.values(), setup.step_cache)
    place(list(experts.values()), model.placement, device, model.dtype, setup.pin_cpu_memory, convert)
    if setup.enable_torch_compile:
        for block in blocks:
            block.compile(dynamic=False)
    return experts, cache


def wan_pipeline(checkpoint: Checkpoint, parts: dict[str, Any], with_image: bool, device: torch.device) -> Any:
    """With no text encoder, since it is given embeddings, and no scheduler, since each job has its own."""
    stock = diffusers.WanPipeline
    parts = parts | dict.fromkeys(("tokenizer", "text_encoder", "scheduler"))
    if with_image:
        stock, encoder = diffusers.WanImageToVideoPipeline, components.load(checkpoint, "image_encoder")
        parts["image_encoder"] = encoder and encoder.to(device)
        parts["image_processor"] = components.load(checkpoint, "image_processor")
    return libraries.running_on(stock, device)(
        **parts, expand_timesteps=checkpoint.index.get("expand_timesteps", False)
    )
