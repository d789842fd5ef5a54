"""A Wan checkpoint's sizes for the planner, from its configs alone."""

from ...planning.catalogue import Model, TextEncoder
from ...weights.checkpoint import Checkpoint


def model_sizes(checkpoint: Checkpoint) -> Model:
    image_encoder = checkpoint.config("image_encoder") if "image_encoder" in checkpoint.components else {}
    width, inner, layers = (image_encoder.get(x, 0) for x in ("hidden_size", "intermediate_size", "num_hidden_layers"))
    return Model.from_config(
        checkpoint.transformer,
        experts=len(checkpoint.experts),
        pixels_a_token=checkpoint.pixels_a_token,
        frames_a_token=checkpoint.frames_a_token,
        per_token_timesteps=bool(checkpoint.index.get("expand_timesteps")),
        image_encoder_bytes=4 * layers * width * (4 * width + 2 * inner),  # Wan2.1's CLIP, in float32
        vae=checkpoint.vae,
        text_encoder=TextEncoder.from_config(checkpoint.config("text_encoder")),
    )
