"""The ordinary pipelines that make video with sound."""

import diffusers

from .media import picture
from .parts import LATENT, WIDTH, denoiser, flow, gemma3, text
from .setups import Parts, family


def ltx2(name: str) -> Parts:
    """The video autoencoder shrinks each side by 32 and the length by 8, as the published one does."""
    from diffusers.pipelines.ltx2 import LTX2TextConnectors, LTX2Vocoder

    stack = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1, "num_learnable_registers": 4}
    connectors = {f"{stream}_connector_{key}": x for stream in ("video", "audio") for key, x in stack.items()}
    return text(gemma3()) | {
        "scheduler": flow(),
        "transformer": denoiser(
            "LTX2VideoTransformer3DModel", audio_in_channels=16, audio_out_channels=16, rope_type="split"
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


SETUPS = family(
    ltx2,
    {"height": 64, "width": 64, "num_frames": 9, "max_sequence_length": 16, "spatio_temporal_guidance_blocks": [1]},
    LTX2Pipeline={},
    LTX2ImageToVideoPipeline={"image": picture(64, 64)},
    LTX2ConditionPipeline={},
    LTX2InContextPipeline={},
)
