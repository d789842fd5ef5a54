"""The modular pipelines."""

import diffusers

from .flux import PACKED, flux
from .images import qwen_image, z_image
from .media import clip
from .parts import LATENT, WIDTH, denoiser, flow, image_vae, qwen_processor, qwen_vl, text, vision, wan_vae
from .setups import EDIT, SHORT, Parts, family
from .wan import around


def minimax_h3(name: str) -> Parts:
    """The pipeline reads its encoder's 50th hidden state, and has a second denoiser for calls with references."""
    return text(qwen_vl("Qwen3VLForConditionalGeneration", layers=51), length=1024) | {
        "processor": qwen_processor(),
        "scheduler": diffusers.MiniMaxH3Scheduler(shift=12.0),
        "audio_scheduler": diffusers.MiniMaxH3Scheduler(shift=3.0),
        **{
            key: denoiser("MiniMaxH3Transformer3DModel", audio_in_channels=16, rope_freq_dim=2)
            for key in ("transformer", "transformer_ref")
        },
        "vae": diffusers.AutoencoderKLMiniMaxH3(
            latent_channels=LATENT, block_out_channels=(8,) * 6, layers_per_block=1, norm_num_groups=2,
            decoder_num_layers=1, decoder_num_attention_heads=2, decoder_attention_head_dim=16,
            latents_mean=(0.1,) * LATENT, latents_std=(0.9,) * LATENT,
        ),
        "audio_vae": diffusers.AutoencoderKLMiniMaxH3Audio(
            encoder_dim=2, latent_dim=32, latent_channels=16, num_attention_heads=2, decoder_dim=128,
            resblock_kernel_sizes=(3,), resblock_dilation_sizes=((1,),), latents_mean=[0.1] * 16,
            latents_std=[0.9] * 16,
        ),
    }  # fmt: skip


def flux3(name: str) -> Parts:
    """The prompt is eight of the encoder's hidden states, side by side, and the tokenizer is a processor."""
    rewriter = qwen_processor()
    # After the long system message, a random model would write the same caption for every prompt.
    rewriter.chat_template = "{{ messages[-1].content[-1].text }}"
    return {
        "text_encoder": qwen_vl("Qwen3VLForConditionalGeneration", layers=32),
        "tokenizer": qwen_processor(),
        "prompt_upsampler": qwen_vl("Qwen3VLForConditionalGeneration"),
        "prompt_upsampler_processor": rewriter,
        "vae": image_vae("AutoencoderKLFlux2"),
        "transformer": denoiser(
            "Flux3Transformer2DModel",
            in_channels=PACKED,
            cond_in_channels=PACKED,
            joint_attention_dim=8 * WIDTH,
            axes_dims_rope=(4,) * 4,
        ),
    }


def wan_animate_2(name: str) -> Parts:
    """The denoiser assumes 16 latent channels and picture features that are 1280 wide."""
    return around(
        denoiser("WanAnimate2Transformer3DModel", text_len=16),
        vae=wan_vae(channels=16),
        scheduler=flow(shift=5.0),
        image_encoder=vision(width=1280, side=224),
    )


SETUPS = (
    family(minimax_h3, {"num_frames": 124}, MiniMaxH3ModularPipeline={})
    | family(flux, SHORT, FluxModularPipeline={})
    | family(qwen_image, {"negative_prompt": "blur"}, QwenImageModularPipeline={})
    | family(z_image, SHORT, ZImageModularPipeline={})
    | family(flux3, SHORT, Flux3ModularPipeline={"max_new_tokens": 8})
    | family(
        wan_animate_2,
        SHORT | EDIT,
        WanAnimate2ModularPipeline={"driving_video": clip(9, 32, 32), "segment_frame_length": 9},
    )
)
