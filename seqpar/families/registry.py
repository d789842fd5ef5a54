"""From a model's path to its checkpoint and its family."""

import dataclasses

from ..weights.checkpoint import Checkpoint, find_source
from .base import Family
from .wan import checkpoints as wan
from .wan import family as wan_family
from .wan import names as wan_names

ANY_PIPELINE = Family(
    refused_options=wan_family.ONLY_FOR_MAIN_PIPELINES | {"vae_precision": "the VAE runs in the denoiser's dtype"}
)


def locate(model_path: str | None, revision: str | None = None) -> tuple[Checkpoint, Family]:
    """With no `model_path`, this is the small Wan model that is built in."""
    source = find_source(wan.full_path(model_path), revision)
    wan.refuse_original_layout(source)
    checkpoint = Checkpoint.read(source)
    family = wan_family.family_of(checkpoint) or ANY_PIPELINE
    if family.with_key_names is not None:
        checkpoint = family.with_key_names(checkpoint)
    elif "vae" in checkpoint.components and checkpoint.index["vae"][1] == "AutoencoderKLQwenImage":
        # It has the layers of Wan's VAE, and its published file has their names.
        checkpoint = dataclasses.replace(checkpoint, namings={"vae": wan_names.vae_naming(checkpoint.config("vae"))})
    return checkpoint, family


def is_built_in(model_path: str | None) -> bool:
    return wan.is_built_in(model_path)
