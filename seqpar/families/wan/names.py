"""The names of a Wan transformer's parameters in its makers' own code, which many weights files and LoRAs use."""

import re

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
    r"\.attn1\.": ".self_attn.",
    r"\.attn2\.": ".cross_attn.",
    r"\.to_([qkv])\.": r".\1.",
    r"\.to_out\.0\.": ".o.",
    r"\.add_([kv])_proj\.": r".\1_img.",
    r"\.norm_added_k\.": ".norm_k_img.",
    r"\.ffn\.net\.(\d)(\.proj)?": r".ffn.\1",
    r"\.norm2\.": ".norm3.",  # the one affine norm of a block, so the two namings cannot be confused
}
_IMAGE_BRANCH = re.compile(r"[._]([kv]_img|add_[kv]_proj|norm_added_[qk])([._]|$)|^img_emb|image_embedder")


def _original_name(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _is_wan21_only(key: str) -> bool:
    """Wan2.1's image-to-video model attends to a CLIP embedding of the image. Wan2.2 has none of those layers."""
    return _IMAGE_BRANCH.search(without_prefix(key)) is not None


KEY_NAMING = KeyNaming(_original_name, _is_wan21_only, "layers that only Wan2.1 has")
