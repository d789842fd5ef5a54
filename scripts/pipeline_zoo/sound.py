"""The ordinary pipelines that make video with sound."""

import diffusers

from ..model_zoo import randomise
from .media import picture
from .parts import LATENT, WIDTH, clip_text, denoiser, flow, gemma3, hunyuan_vae, qwen_processor, qwen_vl, text
from .setups import Parts, family


def ltx2(name: str) -> Parts:
    """The video autoencoder shrinks each side by 32 and the length by 8, as the published one does."""
    from diffusers.pipelines.ltx2 import LTX2TextConnectors, LTX2Vocoder

    stack = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1, "num_learnable_registers": 4}
    connectors = {f"{stream}_connector_{key}": x for stream in ("video", "audio") for key, x in stack.items()}
    return text(gemma3()) | {
        "scheduler": flow(),
        "transformer": denoiser(
            "LTX2VideoTransformer3DModel", audio_in_channels=16, audio_out_channels=16, rope_type="split",
            use_keyframes_abs_pos_embedding="DFR" in name,
        ),
        "connectors": LTX2TextConnectors(WIDTH, text_proj_in_factor=3, rope_type="split", **connectors),
        "vae": diffusers.AutoencoderKLLTX2Video(
            latent_channels=LATENT, block_out_channels=(8, 16, 32, 64), decoder_block_out_channels=(16, 32, 64),
            layers_per_block=(1,) * 5, decoder_layers_per_block=(1,) * 4, spatial_compression_ratio=32,
            temporal_compression_ratio=8,
        ),
        "audio_vae": diffusers.AutoencoderKLLTX2Audio(
            base_channels=16, ch_mult=(1, 1, 1), num_res_blocks=1, latent_channels=4, mel_bins=16
        ),
        "vocoder": LTX2Vocoder(
            in_channels=32, hidden_channels=32, resnet_kernel_sizes=[3], resnet_dilations=[[1]]
        ),
    }  # fmt: skip


def kandinsky6(name: str) -> Parts:
    """Its first tokenizer is a processor."""
    return text(qwen_vl(), clip_text(), length=77) | {
        "tokenizer": qwen_processor(),
        "scheduler": flow(shift=5.0),
        "vae": hunyuan_vae(),
        "transformer": denoiser("Kandinsky6Transformer3DModel", in_audio_dim=16, out_audio_dim=16),
        "audio_vae": randomise(diffusers.MMAudioVAE(16, latent_channels=16, hidden_channels=16, layers_per_block=1)),
        "vocoder": diffusers.MMAudioVocoder(16, 64, resblock_kernel_sizes=(3,), resblock_dilation_sizes=((1,),)),
    }


_OWN_SCHEDULE = {"sigmas": [1.0, 0.5], "num_inference_steps": None, "spatio_temporal_guidance_blocks": None}

SETUPS = family(kandinsky6, {"num_frames": 5}, Kandinsky6TI2VAPipeline={}) | family(
    ltx2,
    {"height": 64, "width": 64, "num_frames": 9, "max_sequence_length": 16, "spatio_temporal_guidance_blocks": [1]},
    LTX2Pipeline={},
    LTX2ImageToVideoPipeline={"image": picture(64, 64)},
    LTX2ConditionPipeline={},
    LTX2InContextPipeline={},
    LTX2HDRPipeline={},
    LTX2DFRPipeline=_OWN_SCHEDULE | {"num_frames": 33},
)
