"""The silent video pipelines outside the Wan line, and Kandinsky 5, whose pictures are clips of one frame."""

import diffusers

from .media import clip, picture
from .parts import (
    LATENT,
    VOCABULARY,
    WIDTH,
    clip_processor,
    clip_text,
    denoiser,
    flow,
    hunyuan_vae,
    image_vae,
    language_model,
    llava,
    qwen_processor,
    qwen_vl,
    siglip_processor,
    t5,
    t5_gemma_2,
    text,
    tokenizer,
    vision,
    wan_vae,
)
from .setups import EDIT, SHORT, UNBINNED, Parts, family


def cogvideox(name: str) -> Parts:
    channels = 2 * LATENT if "ImageToVideo" in name or "Control" in name else LATENT
    return text(t5()) | {
        "scheduler": diffusers.CogVideoXDDIMScheduler(prediction_type="v_prediction", timestep_spacing="trailing"),
        "vae": diffusers.AutoencoderKLCogVideoX(
            block_out_channels=(8,) * 4, latent_channels=LATENT, layers_per_block=1, norm_num_groups=2
        ),
        "transformer": denoiser(
            "CogVideoXTransformer3DModel",
            in_channels=channels,
            sample_width=4,
            sample_height=4,
            sample_frames=9,
            max_text_seq_length=16,
            use_rotary_positional_embeddings=True,
        ),
    }


def ltx(name: str) -> Parts:
    return text(t5()) | {
        "scheduler": flow(use_dynamic_shifting="Condition" not in name and "Long" not in name),
        "vae": diffusers.AutoencoderKLLTXVideo(
            latent_channels=LATENT,
            block_out_channels=(8,) * 4,
            decoder_block_out_channels=(8,) * 4,
            layers_per_block=(1,) * 5,
            decoder_layers_per_block=(1,) * 5,
        ),
        "transformer": denoiser("LTXVideoTransformer3DModel"),
    }


def hunyuan_video(name: str) -> Parts:
    """Each pipeline that starts from a picture brings it to the denoiser in its own way."""
    kind, own, encoder = "HunyuanVideoTransformer3DModel", {}, language_model("LlamaModel", num_hidden_layers=3)
    if "Framepack" in name:
        kind = "HunyuanVideoFramepackTransformer3DModel"
        own = {"has_image_proj": True, "image_proj_dim": WIDTH, "has_clean_x_embedder": True}
    elif "Skyreels" in name:
        own = {"in_channels": 2 * LATENT}
    elif "ImageToVideo" in name:
        own, encoder = {"image_condition_type": "token_replace"}, llava()
    return text(encoder, clip_text()) | {
        "scheduler": flow(shift=7.0),
        "vae": hunyuan_vae(),
        "transformer": denoiser(kind, **own),
        "image_processor": clip_processor(),
        "image_encoder": vision("SiglipVisionModel"),
        "feature_extractor": siglip_processor(),
    }


def hunyuan_video_15(name: str) -> Parts:
    return text(qwen_vl(layers=3).model.language_model, t5()) | {
        "scheduler": flow(shift=7.0),
        "vae": diffusers.AutoencoderKLHunyuanVideo15(
            latent_channels=LATENT, block_out_channels=(16,) * 5, layers_per_block=1
        ),
        "transformer": denoiser(
            "HunyuanVideo15Transformer3DModel",
            in_channels=2 * LATENT + 1,
            text_embed_2_dim=WIDTH,
            image_embed_dim=WIDTH,
            target_size=32,
            task_type="i2v" if "ImageToVideo" in name else "t2v",
        ),
        "guider": diffusers.ClassifierFreeGuidance(6.0),
        "image_encoder": vision("SiglipVisionModel"),
        "feature_extractor": siglip_processor(),
    }


def mochi(name: str) -> Parts:
    return text(t5()) | {
        "scheduler": flow(invert_sigmas=True),
        "vae": diffusers.AutoencoderKLMochi(
            encoder_block_out_channels=(32,) * 4, decoder_block_out_channels=(32,) * 4, layers_per_block=(1,) * 5
        ),
        "transformer": denoiser("MochiTransformer3DModel", in_channels=12, out_channels=12),
    }


def allegro(name: str) -> Parts:
    """Its rotary embedding needs heads whose width divides by six, and its tiles are 24 frames of 128 pixels."""
    return text(t5()) | {
        "scheduler": diffusers.DDIMScheduler(),
        "vae": diffusers.AutoencoderKLAllegro(
            block_out_channels=(4,) * 4, layers_per_block=1, sample_size=128, norm_num_groups=2
        ),
        "transformer": denoiser("AllegroTransformer3DModel", attention_head_dim=24, cross_attention_dim=48),
    }


def latte(name: str) -> Parts:
    return text(t5()) | {
        "scheduler": diffusers.DDIMScheduler(),
        "vae": image_vae(),
        "transformer": denoiser(
            "LatteTransformer3DModel",
            out_channels=2 * LATENT,
            sample_size=4,
            patch_size=2,
            video_length=4,
            norm_type="ada_norm_single",
        ),
    }


def easyanimate(name: str) -> Parts:
    return text(qwen_vl("Qwen2VLForConditionalGeneration")) | {
        "scheduler": flow(),
        "vae": diffusers.AutoencoderKLMagvit(
            latent_channels=LATENT, block_out_channels=[8] * 4, layers_per_block=1, norm_num_groups=2
        ),
        "transformer": denoiser("EasyAnimateTransformer3DModel", patch_size=2),
    }


def sana_video(name: str) -> Parts:
    return text(language_model("Gemma2Model")) | {
        "scheduler": flow()
        if "ImageToVideo" in name
        else diffusers.DPMSolverMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
        "vae": wan_vae(),
        "transformer": denoiser("SanaVideoTransformer3DModel"),
    }


def kandinsky5(name: str) -> Parts:
    """Its first tokenizer is a processor."""
    still = name.endswith("2IPipeline")
    return text(qwen_vl(), clip_text(), length=77) | {
        "tokenizer": qwen_processor(),
        "scheduler": flow(shift=5.0),
        "vae": image_vae() if still else hunyuan_vae(),
        "transformer": denoiser("Kandinsky5Transformer3DModel", visual_cond="T2I" not in name),
    }


def kandinsky6_upscaler(name: str) -> Parts:
    sides = {f"{side}_block_out_channels": (32,) * 5 for side in ("encoder", "decoder")}
    return {
        "scheduler": flow(),
        "vae": diffusers.Kandinsky6SRVAE(latent_channels=LATENT, layers_per_block=1, **sides),
        "transformer": denoiser("Kandinsky6SRTransformer3DModel", tile_sizes=((128, 128),)),
    }


def motif(name: str) -> Parts:
    own = {"image_embed_dim": WIDTH} if "Image2" in name else {}
    return text(t5_gemma_2()) | {
        "scheduler": flow(),
        "vae": wan_vae(),
        "transformer": denoiser("MotifVideoTransformer3DModel", in_channels=2 * LATENT + 1, **own),
        "guider": diffusers.ClassifierFreeGuidance(4.0),
        "feature_extractor": siglip_processor(),
    }


def cosmos3(name: str) -> Parts:
    """Its transformer reads the prompt's tokens itself."""
    words = {"head_dim": 16, "num_hidden_layers": 2, "vocab_size": VOCABULARY, "rope_axes_dim": (4, 2, 2)}
    return {
        "text_tokenizer": tokenizer(1024),
        "scheduler": diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
        "vae": wan_vae(in_channels=12, out_channels=12, patch_size=2, scale_factor_spatial=16),
        "transformer": denoiser("Cosmos3OmniTransformer", latent_channel=LATENT, patch_latent_dim=16, **words),
        "enable_safety_checker": False,
    }


_FIVE = {"num_frames": 5}
_MEGAPIXEL = {"height": 1024, "width": 1024}  # Any other size moves to the nearest on a list of such sizes.
_NINE = {"num_frames": 9}
_BARE_PROMPT = {"prompt_template": {"template": "{}", "crop_start": 0}}  # The usual one fits only Llama's tokenizer.
_PICTURE_PROMPT = {
    "template": "<|image_pad|><|end_header_id|><|end_header_id|>{}<|im_end|><|im_start|>a<|end_header_id|>",
    "crop_start": 3,
    "image_emb_start": 0,
    "image_emb_end": 4,
    "image_emb_len": 4,
}

SETUPS = (
    family(
        cogvideox,
        SHORT,
        CogVideoXPipeline=_NINE,
        CogVideoXImageToVideoPipeline=_NINE | EDIT,
        CogVideoXVideoToVideoPipeline={"video": clip(9, 32, 32), "strength": 1.0},
        CogVideoXFunControlPipeline={"control_video": clip(9, 32, 32)},
    )
    | family(
        ltx,
        SHORT | _NINE | {"height": 64, "width": 64},
        LTXPipeline={},
        LTXImageToVideoPipeline={"image": picture(64, 64)},
        LTXConditionPipeline={"image": picture(64, 64)},
        LTXI2VLongMultiPromptPipeline={"decode_horizontal_tiles": 1, "decode_vertical_tiles": 1},
    )
    | family(
        hunyuan_video,
        SHORT | _FIVE | _BARE_PROMPT,
        HunyuanVideoPipeline={},
        HunyuanSkyreelsImageToVideoPipeline=EDIT,
        HunyuanVideoImageToVideoPipeline=EDIT | {"prompt_template": _PICTURE_PROMPT, "max_sequence_length": 32},
        HunyuanVideoFramepackPipeline=EDIT | _NINE | {"latent_window_size": 3},
    )
    | family(
        hunyuan_video_15,
        _FIVE,
        HunyuanVideo15Pipeline={},
        HunyuanVideo15ImageToVideoPipeline=EDIT | {"height": None, "width": None},
    )
    | family(mochi, SHORT, MochiPipeline={"num_frames": 7})
    | family(allegro, SHORT, AllegroPipeline={"height": 128, "width": 128, "num_frames": 24, "clean_caption": False})
    | family(latte, {}, LattePipeline={"video_length": 4, "clean_caption": False})
    | family(easyanimate, _FIVE, EasyAnimatePipeline={"negative_prompt": "blur"})
    | family(
        sana_video,
        SHORT | UNBINNED | {"frames": 5, "complex_human_instruction": []},
        SanaVideoPipeline={},
        SanaImageToVideoPipeline=EDIT,
    )
    | family(
        kandinsky5,
        {"max_sequence_length": 1000},
        Kandinsky5T2VPipeline=_FIVE,
        Kandinsky5I2VPipeline=EDIT | {"num_frames": 17},
        Kandinsky5T2IPipeline=_MEGAPIXEL,
        Kandinsky5I2IPipeline=EDIT | _MEGAPIXEL,
    )
    | family(
        kandinsky6_upscaler,
        dict.fromkeys(("prompt", "height", "width")),
        Kandinsky6SRPipeline={"video": clip(5, 64, 64), "resolution_scale": 2},
    )
    | family(motif, SHORT | _FIVE, MotifVideoPipeline={}, MotifVideoImage2VideoPipeline=EDIT)
    | family(cosmos3, _FIVE, Cosmos3OmniPipeline={})
)
