"""Recognise Wan's checkpoints, and read from their configs what a request must respect."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...options.spelling import OptionError, spell
from ...weights.checkpoint import Checkpoint
from ...weights.sources import Source
from .recipes import PUBLISHED_SHIFT, RECIPES, count_experts

BUILT_IN = Path(__file__).parents[2] / "generate" / "tiny_wan"
HUB_IDS = {str(name): f"Wan-AI/Wan2.2-{name}-Diffusers" for name in RECIPES}
_ORIGINAL_FILES = ("high_noise_model", "low_noise_model", "models_t5_umt5-xxl-enc-bf16.pth", "Wan2.2_VAE.pth")


def is_built_in(model_path: str | Path | None) -> bool:
    return model_path is None or Path(model_path).expanduser().resolve() == BUILT_IN.resolve()


def official_name(model_path: str) -> str | None:
    """The short name of the official model that `model_path` means, by that name or by its hub id."""
    names = (name for name, hub_id in HUB_IDS.items() if model_path.lower() in (name.lower(), hub_id.lower()))
    return None if Path(model_path).exists() else next(names, None)


def full_path(model_path: str | None) -> str:
    """The folder or hub id, for no path (the built-in model) and for a short name such as I2V-A14B."""
    if model_path is None:
        return str(BUILT_IN)
    return HUB_IDS[name] if (name := official_name(model_path)) else model_path


def refuse_original_layout(source: Source) -> None:
    folder = source.folder
    if (folder / "model_index.json").exists():
        return
    is_expert = (folder / "config.json").exists() and source.read_json("config.json").get("_class_name") == "WanModel"
    if is_expert or any((folder / name).exists() for name in _ORIGINAL_FILES):
        raise OptionError(
            "model_path",
            f"is in Wan-AI's own layout; pass its conversion to diffusers' format, such as {HUB_IDS['T2V-A14B']}, "
            f"and any experts of your own as {spell('transformer_weights_path')}",
        )


@dataclass(frozen=True)
class WanConfigs:
    """The configs of a Wan pipeline, of its first transformer, of its VAE and of its scheduler."""

    index: dict[str, Any]
    transformer: dict[str, Any]
    vae: dict[str, Any]
    scheduler: dict[str, Any]

    @staticmethod
    def of(checkpoint: Checkpoint) -> "WanConfigs":
        vae = checkpoint.config("vae")
        scheduler = checkpoint.config("scheduler")
        return WanConfigs(checkpoint.index, checkpoint.denoiser_config, vae, scheduler)

    @property
    def experts(self) -> int:
        return count_experts(self.index)

    @property
    def latent_channels(self) -> int:
        return int(self.vae.get("z_dim", 16))

    @property
    def per_token_timesteps(self) -> bool:
        """True of TI2V, which gives the first frame's tokens a timestep of 0 when it starts from an image."""
        return bool(self.index.get("expand_timesteps"))

    @property
    def needs_image(self) -> bool:
        return bool(self.transformer.get("in_channels", 16) != self.latent_channels)

    @property
    def pixels_per_latent(self) -> int:
        return int(self.vae.get("scale_factor_spatial") or 8)

    @property
    def pixels_per_token(self) -> int:
        """Along one side. The height and the width must be multiples of it."""
        return int(self.pixels_per_latent * self.transformer.get("patch_size", (1, 2, 2))[1])

    @property
    def frames_per_token(self) -> int:
        return int(self.vae.get("scale_factor_temporal") or 4)


def official_configs(name: str) -> WanConfigs:
    """The entries of an official model's configs that decide a request, so that planning for it needs no network."""
    expert = ["diffusers", "WanTransformer3DModel"]
    scheduler = {"_class_name": "UniPCMultistepScheduler", "use_flow_sigmas": True, "flow_shift": PUBLISHED_SHIFT}
    if name == "TI2V-5B":
        index = {"_class_name": "WanPipeline", "transformer": expert, "expand_timesteps": True}
        return WanConfigs(index, {"in_channels": 48}, {"z_dim": 48, "scale_factor_spatial": 16}, scheduler)
    experts = {"transformer": expert, "transformer_2": expert}
    if name == "I2V-A14B":
        index = {"_class_name": "WanImageToVideoPipeline", "boundary_ratio": 0.9, **experts}
        return WanConfigs(index, {"in_channels": 36}, {}, scheduler)
    return WanConfigs({"_class_name": "WanPipeline", "boundary_ratio": 0.875, **experts}, {}, {}, scheduler)
