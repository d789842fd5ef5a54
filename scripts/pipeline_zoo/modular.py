"""The modular pipelines."""

import diffusers

from .parts import LATENT, denoiser, qwen_processor, qwen_vl, text
from .setups import Parts, family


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


SETUPS = family(minimax_h3, {"num_frames": 124}, MiniMaxH3ModularPipeline={})
