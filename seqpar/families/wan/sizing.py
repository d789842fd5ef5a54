"""The sizes of Wan's models for the planner, from their configs alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...planning.deployment import VaeStage
from ...wan.vae import cost
from ...wan.vae.chunk_cost import Work
from ...weights.checkpoint import Checkpoint
from .checkpoints import WanConfigs
from .model_sizes import ModelSizes, TextEncoderSizes


@dataclass(frozen=True)
class WanVaeCost:
    """The planner's `VaeCost`, for the VAE with this config."""

    config: Mapping[str, Any]
    encodes_stills: bool = True  # whether what it encodes is a picture that is followed by zeros

    def weight_bytes(self, decoder_itemsize: int) -> int:
        return cost.weight_bytes(self.config, decoder_itemsize)

    def band_choices(self, stage: VaeStage, height: int, ranks: int) -> list[int]:
        return cost.band_choices(self.config, stage, height, ranks)

    def peak_bytes(self, stage: VaeStage, video: tuple[int, int, int], ranks: int, bands: int, itemsize: int) -> int:
        return cost.peak_bytes(self.config, stage, *video, ranks, bands, itemsize)

    def work(self, stage: VaeStage, video: tuple[int, int, int], ranks: int, bands: int, itemsize: int) -> Work:
        return cost.work(self.config, stage, *video, ranks, bands, itemsize, is_still=self.encodes_stills)


OFFICIAL_SIZES = {
    "T2V-A14B": ModelSizes(WanVaeCost(cost.CONFIGS["A14B"])),
    "I2V-A14B": ModelSizes(WanVaeCost(cost.CONFIGS["A14B"]), in_channels=36),
    "TI2V-5B": ModelSizes(
        WanVaeCost(cost.CONFIGS["5B"]),
        layers=30,
        heads=24,
        ffn_dim=14336,
        in_channels=48,
        out_channels=48,
        experts=1,
        pixels_per_token=32,
        per_token_timesteps=True,
    ),
}


def vae_cost(checkpoint: Checkpoint) -> WanVaeCost:
    return WanVaeCost(checkpoint.config("vae"), encodes_stills=False)


def model_sizes(checkpoint: Checkpoint) -> ModelSizes:
    configs = WanConfigs.of(checkpoint)
    image_encoder = checkpoint.config("image_encoder") if "image_encoder" in checkpoint.components else {}
    width, inner, layers = (image_encoder.get(x, 0) for x in ("hidden_size", "intermediate_size", "num_hidden_layers"))
    return ModelSizes.from_config(
        configs.transformer,
        experts=len(checkpoint.denoisers),
        pixels_per_token=configs.pixels_per_token,
        frames_per_token=configs.frames_per_token,
        per_token_timesteps=configs.per_token_timesteps,
        image_encoder_bytes=4 * layers * width * (4 * width + 2 * inner),  # Wan2.1's CLIP, in float32
        vae=WanVaeCost(checkpoint.config("vae")),
        text_encoder=TextEncoderSizes.from_config(checkpoint.config("text_encoder")),
        packed_text_encoder=checkpoint.packed_cost(["text_encoder"]),
    )
