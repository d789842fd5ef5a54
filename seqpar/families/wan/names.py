"""The names of Wan's parameters in its makers' own code, which many weights files and LoRAs use."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from ...weights.naming import KeyNaming, without_prefix

# Substitutions that turn diffusers' name into the makers', applied in order.
_RENAMES = {
    r"^scale_shift_table": "head.modulation",
    r"scale_shift_table": "modulation",
    r"^proj_out": "head.head",
    r"^condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"^condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
    r"^condition_embedder\.time_proj": "time_projection.1",
    r"^condition_embedder\.image_embedder\.norm1": "img_emb.proj.0",
    r"^condition_embedder\.image_embedder\.ff\.net\.0\.proj": "img_emb.proj.1",
    r"^condition_embedder\.image_embedder\.ff\.net\.2": "img_emb.proj.3",
    r"^condition_embedder\.image_embedder\.norm2": "img_emb.proj.4",
    r"^condition_embedder\.image_embedder\.pos_embed": "img_emb.emb_pos",
    r"^(vace_blocks\.\d+)\.proj_in": r"\1.before_proj",
    r"^(vace_blocks\.\d+)\.proj_out": r"\1.after_proj",
    r"\.attn1\.": ".self_attn.",
    r"\.attn2\.": ".cross_attn.",
    r"\.to_([qkv])\.": r".\1.",
    r"\.to_out\.0\.": ".o.",
    r"\.add_([kv])_proj\.": r".\1_img.",
    r"\.norm_added_k\.": ".norm_k_img.",
    r"\.ffn\.net\.(\d)(\.proj)?": r".ffn.\1",
    r"\.norm2\.": ".norm3.",  # the one affine norm of a block, so the two namings cannot be confused
}
_VAE_RENAMES = {
    r"^quant_conv": "conv1",
    r"^post_quant_conv": "conv2",
    r"(resnets\.\d+|down_blocks\.\d+)\.norm1": r"\1.residual.0",
    r"(resnets\.\d+|down_blocks\.\d+)\.conv1": r"\1.residual.2",
    r"(resnets\.\d+|down_blocks\.\d+)\.norm2": r"\1.residual.3",
    r"(resnets\.\d+|down_blocks\.\d+)\.conv2": r"\1.residual.6",
    r"conv_shortcut": "shortcut",
    r"conv_in": "conv1",
    r"norm_out": "head.0",
    r"conv_out": "head.2",
    r"mid_block\.resnets\.1": "middle.2",
    r"mid_block\.resnets\.0": "middle.0",
    r"mid_block\.attentions\.0": "middle.1",
    r"down_blocks": "downsamples",
}
_IMAGE_BRANCH = re.compile(r"[._]([kv]_img|add_[kv]_proj|norm_added_[qk])([._]|$)|^img_emb|image_embedder")


def _renamed(renames: Mapping[str, str], name: str) -> str:
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def _original_vae_name(resnets: int, is_nested: bool, name: str) -> str:
    """Each level has `resnets` residual blocks, one more in the decoder, and then a layer that resamples.

    Wan2.1's VAE numbers all of those in one list, and Wan2.2's has a list for each level.
    """
    name = _renamed(_VAE_RENAMES, name)
    level = r"(up_blocks|downsamples)\.(\d+)\.(?:resnets\.(\d+)|upsamplers\.0|upsampler|downsampler)"
    if (match := re.search(level, name)) is None:
        return name
    kind, count = ("upsamples", resnets + 1) if match[1] == "up_blocks" else ("downsamples", resnets)
    index = count if match[3] is None else int(match[3])
    path = f"{kind}.{match[2]}.{kind}.{index}" if is_nested else f"{kind}.{int(match[2]) * (count + 1) + index}"
    return name.replace(match[0], path)


def vae_naming(config: Mapping[str, Any]) -> KeyNaming:
    return KeyNaming(
        functools.partial(_original_vae_name, config.get("num_res_blocks", 2), bool(config.get("is_residual")))
    )


def _is_wan21_only(key: str) -> bool:
    """Wan2.1's image-to-video model attends to a CLIP embedding of the image. Wan2.2 has none of those layers."""
    return _IMAGE_BRANCH.search(without_prefix(key)) is not None


KEY_NAMING = KeyNaming(functools.partial(_renamed, _RENAMES), _is_wan21_only, "layers that only Wan2.1 has")
