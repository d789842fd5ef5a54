"""What the key of a LoRA's tensor says: the part of the pipeline, the layer, and the tensor's role."""

import re
from typing import NamedTuple

from ..naming import without_prefix

# The end of a key, after the layer's name, says what role its tensor has. PEFT may insert its adapter's name there.
_ROLES = {
    "down": r"(lora_A|lora[._]down)(\.\w+)?\.weight|lora_A|lora_down",
    "up": r"(lora_B|lora[._]up)(\.\w+)?\.weight|lora_B|lora_up",
    "up_bias": r"(lora_B|lora[._]up)(\.\w+)?\.bias",
    "alpha": r"alpha",
    "magnitude": r"dora_scale|magnitude|lora_magnitude_vector(\.\w+){0,2}",
    "diff": r"diff|w_norm",
    "diff_b": r"diff_b|b_norm",
    "diff_m": r"diff_m",
    **{role: rf"{role}(\.default)?" for n in "12" for role in (f"lokr_w{n}", f"lokr_w{n}_a", f"lokr_w{n}_b")},
    **{role: rf"{role}(\.default)?" for n in "12" for role in (f"hada_w{n}_a", f"hada_w{n}_b")},
}
_KEY = re.compile(rf"(?P<layer>.+?)\.(?:{'|'.join(f'(?P<{role}>{pattern})' for role, pattern in _ROLES.items())})")
# The parameter of the layer that a role changes. A modulation table is itself a parameter, with no layer around it.
WHOLE_CHANGES = {"diff": (".weight", ""), "diff_b": (".bias",), "up_bias": (".bias",), "diff_m": (".modulation", "")}

# Kohya's and OneTrainer's prefix for a text encoder, then diffusers' and ai-toolkit's, and then ComfyUI's.
_ENCODER = re.compile(r"lora_te(\d?)_|(?:text_encoder_?|te)(\d?)\.|text_encoders\.(\w+\.)?transformer\.")
_CONNECTORS = re.compile(r"connectors\.|(?=text_embedding_projection|(video|audio)_embeddings_connector)")


class Key(NamedTuple):
    layer: str
    role: str
    part: str | None = None  # the component that its prefix suggests, if that is not a denoiser


def parse(key: str) -> Key | None:
    """None if it is no part of a LoRA."""
    if (match := _KEY.fullmatch(key)) is None:
        return None
    layer, role = match["layer"], str(match.lastgroup)
    if encoder := _ENCODER.match(layer):
        number = encoder[1] or encoder[2] or ("2" if encoder[3] == "clip_g." else "1")
        return Key(layer[encoder.end() :], role, "text_encoder" if number == "1" else f"text_encoder_{number}")
    if connectors := _CONNECTORS.match(rest := without_prefix(layer)):
        return Key(rest[connectors.end() :], role, "connectors")
    return Key(layer, role)


def is_for_another_part(key: str) -> bool:
    return (parsed := parse(key)) is not None and parsed.part is not None
