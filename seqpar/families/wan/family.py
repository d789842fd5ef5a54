"""Wan's pipelines as `Family` records. diffusers is imported only by the hooks that need it."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from ...comm import Comm
from ...options.declarations import LoadOptions, Request
from ...wan.vae.parallel import WrappedVae, set_decoder_dtype
from ...weights.checkpoint import Checkpoint
from ..base import Family, Prompt
from . import names, sizing
from .rules import WanRules

_MAIN_PIPELINES = ("WanPipeline", "WanImageToVideoPipeline")
_ENCODE_PROMPTS_ALIKE = ("WanVACEPipeline", "WanVideoToVideoPipeline", "WanAnimatePipeline")
ONLY_FOR_MAIN_PIPELINES = {  # load options that every other family refuses, each with the reason
    "sparse_attention": "it is built for Wan's main pipelines",
    "fuse_norms": "compiling the model fuses its norms instead",
}
_NO_TILING = {"vae_tiling": "Wan's VAE runs in exact bands when memory is short"}


def family_of(checkpoint: Checkpoint) -> Family | None:
    """None unless the checkpoint has Wan's transformer and VAE."""
    if checkpoint.pipeline_name in _MAIN_PIPELINES:
        return MAIN
    denoiser_class = str(checkpoint.index[checkpoint.denoisers[0]][1])
    has_wans_vae = "vae" in checkpoint.components and checkpoint.index["vae"][1] == "AutoencoderKLWan"
    if not (denoiser_class.startswith("Wan") and has_wans_vae):
        return None
    if checkpoint.pipeline_name in _ENCODE_PROMPTS_ALIKE:
        return dataclasses.replace(VARIANT, encode_prompt=_encode_prompt)
    return VARIANT


def _with_key_names(checkpoint: Checkpoint) -> Checkpoint:
    namings = dict.fromkeys(checkpoint.denoisers, names.KEY_NAMING)
    namings["vae"] = names.vae_naming(checkpoint.config("vae"))
    return dataclasses.replace(checkpoint, namings=namings)


def _pipeline_name(request: Request) -> str:
    """TI2V needs one class for requests with an image, and another for those without."""
    return "WanImageToVideoPipeline" if request.image_path else "WanPipeline"


def _make_scheduler(stock: Any, request: Request) -> Any:
    from .solvers import make_solver

    return make_solver(stock, request.scheduler, request.flow_shift)


def _encode_prompt(encoder: nn.Module, tokenizer: Any, prompt: Prompt, device: torch.device) -> Tensor:
    import diffusers

    pipeline = diffusers.WanPipeline(tokenizer, encoder, vae=None, scheduler=None)
    embedding, _ = pipeline.encode_prompt(
        prompt.text, do_classifier_free_guidance=False, max_sequence_length=prompt.tokens, device=device
    )
    return embedding


def _wrap_vae(vae: nn.Module, options: LoadOptions, ranks: Comm) -> WrappedVae:
    if options.vae_precision == "bf16":
        set_decoder_dtype(vae, torch.bfloat16)
    wrapped = WrappedVae(vae, ranks, recovers=True)
    wrapped.attach()
    return wrapped


VARIANT = Family(
    refused_options=ONLY_FOR_MAIN_PIPELINES | _NO_TILING,
    more_request_options=("scheduler",),
    float32_components=("vae",),  # as Wan's makers and diffusers run it
    with_key_names=_with_key_names,
    vae_cost=sizing.vae_cost,
    make_scheduler=_make_scheduler,
    wrap_vae=_wrap_vae,
)
"""Wan's other pipelines, such as VACE and Animate."""

MAIN = dataclasses.replace(
    VARIANT,
    refused_options=_NO_TILING,
    float32_components=("vae", "image_encoder"),
    follows_tokens=False,
    decodes_latents=True,
    warm_up_settings={"scheduler": "euler", "flow_shift": 1, "num_inference_steps": 2, "boundary_ratio": 0.75},
    rules=WanRules.of,
    cost=sizing.model_sizes,
    pipeline_name=_pipeline_name,
    encode_prompt=_encode_prompt,
)
"""Wan's text-to-video and image-to-video pipelines."""
