"""The image pipelines outside the Flux line."""

import diffusers
import transformers

from ..model_zoo import randomise
from .media import mask, transparent_picture
from .parts import (
    LATENT,
    WIDTH,
    bert,
    clip_text,
    denoiser,
    flow,
    image_vae,
    language_model,
    mistral3,
    qwen_processor,
    qwen_vl,
    t5,
    t5_gemma,
    text,
    vision,
    wan_vae,
)
from .setups import CONTROL, EDIT, INPAINT, REDRAW, SHORT, UNBINNED, Parts, family


def sd3(name: str) -> Parts:
    clips = [clip_text("CLIPTextModelWithProjection", WIDTH // 2) for _ in range(2)]
    sizes = {"sample_size": 4, "pos_embed_max_size": 16, "in_channels": 16, "out_channels": 16}
    return text(*clips, t5()) | {
        "scheduler": flow(shift=3.0),
        "vae": image_vae(latent_channels=16),
        "transformer": denoiser("SD3Transformer2DModel", **sizes),
        "controlnet": denoiser("SD3ControlNetModel", extra_conditioning_channels=int("Inpainting" in name), **sizes),
    }


def qwen_image(name: str) -> Parts:
    """The editing pipelines encode their picture at a megapixel, so their autoencoder shrinks each side by 32."""
    large, layered = "Edit" in name or "Layered" in name, "Layered" in name
    shape = {"dim_mult": [1] * 6, "temperal_downsample": [False] * 5} if large else {}
    channels = 8 if layered else LATENT  # It would take a picture of four channels for latents of as many.
    return text(qwen_vl(), length=1024) | {
        "processor": qwen_processor(),
        "scheduler": flow(use_dynamic_shifting=True),
        "vae": randomise(wan_vae("AutoencoderKLQwenImage", channels, input_channels=4 if layered else 3, **shape)),
        "transformer": denoiser(
            "QwenImageTransformer2DModel",
            in_channels=4 * channels,
            out_channels=channels,
            use_additional_t_cond=layered,
            use_layer3d_rope=layered,
        ),
        "controlnet": denoiser(
            "QwenImageControlNetModel", in_channels=16, extra_condition_channels=4 * ("Inpaint" in name)
        ),
    }


def z_image(name: str) -> Parts:
    parts = text(language_model("Qwen3Model")) | {
        "scheduler": flow(shift=3.0),
        "vae": image_vae(),
        "transformer": denoiser("ZImageTransformer2DModel"),
    }
    if "Omni" in name:
        parts["transformer"] = denoiser("ZImageTransformer2DModel", siglip_feat_dim=WIDTH)
        parts |= {
            "siglip": vision("Siglip2VisionModel", side=32),
            "siglip_processor": transformers.Siglip2ImageProcessorPil(),
        }
    if "ControlNet" in name:
        parts["controlnet"] = denoiser(
            "ZImageControlNetModel",
            control_layers_places=[0, 1],
            control_refiner_layers_places=[0],
            control_in_dim=2 * LATENT + 1 if "Inpaint" in name else LATENT,
        )
    return parts


def sana(name: str) -> Parts:
    sprint = "Sprint" in name
    coder = {"block_out_channels": (8,) * 4, "layers_per_block": (1,) * 4, "qkv_multiscales": ((),) * 4}
    sides = {f"{side}_{key}": x for side in ("encoder", "decoder") for key, x in coder.items()}
    schedulers = diffusers.SCMScheduler if sprint else diffusers.DPMSolverMultistepScheduler
    return text(language_model("Gemma2Model")) | {
        "scheduler": schedulers() if sprint else schedulers(prediction_type="flow_prediction", use_flow_sigmas=True),
        "vae": diffusers.AutoencoderDC(latent_channels=LATENT, **sides),
        "transformer": denoiser("SanaTransformer2DModel", guidance_embeds=sprint),
        "controlnet": denoiser("SanaControlNetModel"),
    }


def pixart(name: str) -> Parts:
    return text(t5()) | {
        "scheduler": diffusers.DPMSolverMultistepScheduler(beta_end=0.001),
        "vae": image_vae(),
        "transformer": denoiser("PixArtTransformer2DModel", out_channels=2 * LATENT, sample_size=32),
    }


def aura_flow(name: str) -> Parts:
    model = denoiser("AuraFlowTransformer2DModel", pos_embed_max_size=256)
    return text(t5("UMT5EncoderModel")) | {"scheduler": flow(), "vae": image_vae(), "transformer": model}


def lumina(name: str) -> Parts:
    if name == "LuminaPipeline":
        encoder, model = language_model("GemmaModel"), denoiser("LuminaNextDiT2DModel")
    else:
        encoder, model = language_model("Gemma2Model"), denoiser("Lumina2Transformer2DModel")
    return text(encoder) | {"scheduler": flow(), "vae": image_vae(), "transformer": model}


def hidream(name: str) -> Parts:
    """The pipeline rescales any size to a fixed area, which this autoencoder keeps at 128 by 128 pixels."""
    clips = [clip_text("CLIPTextModelWithProjection", WIDTH // 2) for _ in range(2)]
    return text(*clips, t5(), language_model("LlamaForCausalLM")) | {
        "scheduler": flow(),
        "vae": image_vae(levels=1),
        "transformer": denoiser(
            "HiDreamImageTransformer2DModel",
            patch_size=2,
            caption_channels=[WIDTH, WIDTH],
            axes_dims_rope=(8, 4, 4),
            max_resolution=(32, 32),
            llama_layers=(0, 1, 0, 1),
        ),
    }


def cogview(name: str) -> Parts:
    if "3Plus" in name:
        model = denoiser("CogView3PlusTransformer2DModel", condition_dim=16)
        return text(t5()) | {"scheduler": diffusers.CogVideoXDDIMScheduler(), "vae": image_vae(), "transformer": model}
    channels = 2 * LATENT if "Control" in name else LATENT
    return text(language_model("GlmModel")) | {
        "scheduler": flow(use_dynamic_shifting=True, base_shift=0.25, max_shift=0.75, time_shift_type="linear"),
        "vae": image_vae(),
        "transformer": denoiser("CogView4Transformer2DModel", in_channels=channels, rope_axes_dim=(256, 256)),
    }


def hunyuan_dit(name: str) -> Parts:
    sizes = {"patch_size": 2, "activation_fn": "gelu-approximate"}
    return text(bert(), t5(), length=256) | {
        "scheduler": diffusers.DDPMScheduler(prediction_type="v_prediction"),
        "vae": image_vae(),
        "transformer": denoiser("HunyuanDiT2DModel", num_layers=4, **sizes),
        "controlnet": denoiser("HunyuanDiT2DControlNetModel", transformer_num_layers=4, **sizes),
        "requires_safety_checker": False,
    }


def hunyuan_image(name: str) -> Parts:
    sizes = {"latent_channels": LATENT, "block_out_channels": (32,) * 4, "layers_per_block": 1}
    if "Refiner" in name:
        vae = diffusers.AutoencoderKLHunyuanImageRefiner(spatial_compression_ratio=8, **sizes)
        own = {"in_channels": 4 * LATENT, "out_channels": 2 * LATENT, "patch_size": (1, 1, 1), "guidance_embeds": True}
    else:
        vae = diffusers.AutoencoderKLHunyuanImage(
            3, 3, spatial_compression_ratio=8, sample_size=128, scaling_factor=0.8, **sizes
        )
        own = {"rope_axes_dim": (8, 8), "text_embed_2_dim": WIDTH}
    return text(qwen_vl(), t5()) | {
        "scheduler": flow(),
        "vae": vae,
        "transformer": denoiser("HunyuanImageTransformer2DModel", **own),
        "guider": diffusers.AdaptiveProjectedMixGuidance(),
        "ocr_guider": diffusers.AdaptiveProjectedMixGuidance(),
    }


def ernie(name: str) -> Parts:
    model = denoiser("ErnieImageTransformer2DModel", in_channels=16, out_channels=16)
    encoder = mistral3(2, "Mistral3Model")
    return text(encoder) | {"scheduler": flow(), "vae": image_vae("AutoencoderKLFlux2"), "transformer": model}


def prx(name: str) -> Parts:
    """The pixel pipeline has no autoencoder."""
    pixel = "Pixel" in name
    model = denoiser("PRXTransformer2DModel", axes_dim=[8, 8], **{"in_channels": 3, "patch_size": 8} if pixel else {})
    encoder = language_model("Qwen3Model") if pixel else t5_gemma()
    return text(encoder) | {"scheduler": flow(), "vae": image_vae(), "transformer": model}


def krea2(name: str) -> Parts:
    return text(qwen_vl("Qwen3VLModel")) | {
        "scheduler": flow(use_dynamic_shifting=True),
        "vae": wan_vae("AutoencoderKLQwenImage"),
        "transformer": denoiser("Krea2Transformer2DModel", in_channels=16, num_text_layers=2),
        "text_encoder_select_layers": [1, 2],
    }


def ideogram4(name: str) -> Parts:
    """The prompt is 13 hidden states of a deep encoder, and a second denoiser runs without the prompt."""
    sizes = {"in_channels": 16, "llm_features_dim": 13 * WIDTH, "mrope_section": (4, 2, 2)}
    return text(qwen_vl("Qwen3VLModel", layers=36)) | {
        "scheduler": flow(),
        "vae": image_vae("AutoencoderKLFlux2"),
        "transformer": denoiser("Ideogram4Transformer2DModel", **sizes),
        "unconditional_transformer": denoiser("Ideogram4Transformer2DModel", **sizes),
    }


_CONTROL_MASK = CONTROL | {"control_mask": mask(32, 32)}
_SANA = SHORT | UNBINNED | {"complex_human_instruction": []}
_PAG = {"pag_scale": 2.0}

SETUPS = (
    family(
        sd3,
        SHORT,
        StableDiffusion3Pipeline={},
        StableDiffusion3Img2ImgPipeline=REDRAW,
        StableDiffusion3InpaintPipeline=INPAINT,
        StableDiffusion3ControlNetPipeline=CONTROL,
        StableDiffusion3ControlNetInpaintingPipeline=_CONTROL_MASK,
        StableDiffusion3PAGPipeline=_PAG,
        StableDiffusion3PAGImg2ImgPipeline=_PAG | REDRAW,
    )
    | family(
        qwen_image,
        {"negative_prompt": "blur"},
        QwenImagePipeline={},
        QwenImageImg2ImgPipeline=REDRAW,
        QwenImageInpaintPipeline=INPAINT,
        QwenImageControlNetPipeline=CONTROL,
        QwenImageControlNetInpaintPipeline=_CONTROL_MASK,
        QwenImageEditPipeline=EDIT | {"height": 64, "width": 64, "max_sequence_length": 1024},
        QwenImageEditPlusPipeline=EDIT | {"height": 64, "width": 64, "max_sequence_length": 1024},
        QwenImageEditInpaintPipeline=INPAINT | {"height": None, "width": None, "max_sequence_length": 1024},
        QwenImageLayeredPipeline={"image": transparent_picture(32, 32), "height": None, "width": None, "layers": 2},
    )
    | family(
        z_image,
        SHORT,
        ZImagePipeline={},
        # It encodes a picture only in bfloat16, and its template alone fills 16 tokens of the tiny tokenizer.
        ZImageOmniPipeline={"max_sequence_length": 64},
        ZImageImg2ImgPipeline=REDRAW,
        ZImageInpaintPipeline=INPAINT,
        ZImageControlNetPipeline=CONTROL,
        ZImageControlNetInpaintPipeline=CONTROL | EDIT | {"mask_image": mask(32, 32)},
    )
    | family(
        sana,
        _SANA,
        SanaPipeline={},
        SanaPAGPipeline=_PAG,
        SanaControlNetPipeline=CONTROL,
        SanaSprintPipeline={},
        SanaSprintImg2ImgPipeline=REDRAW,
    )
    | family(
        pixart,
        SHORT | UNBINNED | {"clean_caption": False},
        PixArtAlphaPipeline={},
        PixArtSigmaPipeline={},
        PixArtSigmaPAGPipeline=_PAG,
    )
    | family(aura_flow, SHORT, AuraFlowPipeline={})
    | family(lumina, {}, LuminaPipeline=SHORT | {"clean_caption": False}, Lumina2Pipeline={})
    | family(hidream, SHORT, HiDreamImagePipeline={"height": 128, "width": 128})
    | family(cogview, SHORT, CogView3PlusPipeline={}, CogView4Pipeline={}, CogView4ControlPipeline=CONTROL)
    | family(
        hunyuan_dit, UNBINNED, HunyuanDiTPipeline={}, HunyuanDiTPAGPipeline=_PAG, HunyuanDiTControlNetPipeline=CONTROL
    )
    | family(hunyuan_image, {}, HunyuanImagePipeline={}, HunyuanImageRefinerPipeline=EDIT)
    | family(ernie, {}, ErnieImagePipeline={})
    | family(prx, UNBINNED, PRXPipeline={}, PRXPixelPipeline={})
    | family(krea2, {}, Krea2Pipeline={})
    | family(ideogram4, SHORT, Ideogram4Pipeline={"guidance_schedule": [4.0, 3.0]})
)
