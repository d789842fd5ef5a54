"""Flux and the image pipelines that descend from it."""

from .media import mask, picture
from .parts import (
    WIDTH,
    clip_text,
    denoiser,
    flow,
    image_vae,
    language_model,
    mistral3,
    qwen_processor,
    qwen_vl,
    t5,
    text,
    wan_vae,
)
from .setups import CONTROL, EDIT, INPAINT, REDRAW, SHORT, Parts, family

PACKED = 16  # A token holds two by two latents of four channels each.


def flux(name: str) -> Parts:
    """Control joins the control picture to each token, and Fill joins the masked picture and the mask."""
    extra = 0
    if name.startswith("FluxControl") and "ControlNet" not in name:
        extra = PACKED
    elif name == "FluxFillPipeline":
        extra = PACKED + 16 * 16
    return text(clip_text(), t5()) | {
        "scheduler": flow(use_dynamic_shifting=True),
        "vae": image_vae(),
        "transformer": denoiser(
            "FluxTransformer2DModel", in_channels=PACKED + extra, out_channels=PACKED, guidance_embeds=True
        ),
        "controlnet": denoiser("FluxControlNetModel", in_channels=PACKED, guidance_embeds=True),
    }


def flux2(name: str) -> Parts:
    """The prompt is three of the encoder's hidden states, side by side."""
    klein = "Klein" in name
    return text(language_model("Qwen3ForCausalLM", num_hidden_layers=28) if klein else mistral3(31)) | {
        "scheduler": flow(use_dynamic_shifting=True),
        "vae": image_vae("AutoencoderKLFlux2"),
        "transformer": denoiser(
            "Flux2Transformer2DModel",
            in_channels=PACKED,
            out_channels=PACKED,
            joint_attention_dim=3 * WIDTH,
            axes_dims_rope=(4,) * 4,
            guidance_embeds=not klein,
        ),
    }


def chroma(name: str) -> Parts:
    model = denoiser("ChromaTransformer2DModel", in_channels=PACKED, out_channels=PACKED)
    return text(t5()) | {"scheduler": flow(), "vae": image_vae(), "transformer": model}


def bria(name: str) -> Parts:
    model = denoiser("BriaTransformer2DModel", in_channels=PACKED, pooled_projection_dim=None)
    return text(t5()) | {"scheduler": flow(use_dynamic_shifting=True), "vae": image_vae(), "transformer": model}


def bria_fibo(name: str) -> Parts:
    """Its autoencoder is Wan 2.2's, which shrinks each side by 16. An empty prompt needs the real vocabulary."""
    return text(language_model("SmolLM3ForCausalLM", vocab_size=128_001)) | {
        "scheduler": flow(use_dynamic_shifting=True),
        "vae": wan_vae(channels=16, in_channels=12, out_channels=12, patch_size=2, scale_factor_spatial=16),
        "transformer": denoiser("BriaFiboTransformer2DModel", in_channels=16, joint_attention_dim=2 * WIDTH),
    }


def longcat(name: str) -> Parts:
    """The pipeline assumes 16 latent channels."""
    return text(qwen_vl(), length=1024) | {
        "text_processor": qwen_processor(),
        "scheduler": flow(use_dynamic_shifting=True),
        "vae": image_vae(latent_channels=16),
        "transformer": denoiser("LongCatImageTransformer2DModel", in_channels=64),
    }


def ovis(name: str) -> Parts:
    model = denoiser("OvisImageTransformer2DModel", in_channels=PACKED, out_channels=PACKED)
    return text(language_model("Qwen3Model")) | {"scheduler": flow(), "vae": image_vae(), "transformer": model}


_KONTEXT = {"max_area": 32 * 32, "_auto_resize": False}
_FIBO_EDIT = {"prompt": '{"edit_instruction": "a red circle"}', "_auto_resize": False}
_LARGE = {"height": 64, "width": 64, "image": picture(64, 64)}  # Flux 2 refuses smaller pictures.

SETUPS = (
    family(
        flux,
        SHORT,
        FluxPipeline={},
        FluxImg2ImgPipeline=REDRAW,
        FluxInpaintPipeline=INPAINT,
        FluxFillPipeline=EDIT | {"mask_image": mask(32, 32)},
        FluxControlPipeline=CONTROL,
        FluxControlImg2ImgPipeline=CONTROL | REDRAW,
        FluxControlInpaintPipeline=CONTROL | INPAINT,
        FluxControlNetPipeline=CONTROL,
        FluxControlNetImg2ImgPipeline=CONTROL | REDRAW,
        FluxControlNetInpaintPipeline=CONTROL | INPAINT,
        FluxKontextPipeline=EDIT | _KONTEXT,
        FluxKontextInpaintPipeline=INPAINT | _KONTEXT,
    )
    | family(
        flux2,
        SHORT,
        Flux2Pipeline={"max_sequence_length": 256},
        Flux2KleinPipeline={},
        Flux2KleinKVPipeline=_LARGE,
        Flux2KleinInpaintPipeline=INPAINT | _LARGE | {"mask_image": mask(64, 64)},
    )
    | family(chroma, SHORT, ChromaPipeline={}, ChromaImg2ImgPipeline=REDRAW)
    | family(bria, SHORT, BriaPipeline={})
    | family(bria_fibo, SHORT, BriaFiboPipeline={}, BriaFiboEditPipeline=EDIT | _FIBO_EDIT)
    | family(longcat, {}, LongCatImagePipeline={"enable_prompt_rewrite": False})
    | family(longcat, {"height": None, "width": None}, LongCatImageEditPipeline=EDIT)
    | family(ovis, {}, OvisImagePipeline={})
)
