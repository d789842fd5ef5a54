"""A small, fully random instance of each of diffusers' transformers, with inputs at an awkward token count.

Most settings and inputs follow from their names. `CONFIGS` and `INPUTS` hold only what a model needs beyond that.
"""

import inspect
import re
from collections.abc import Callable
from typing import Any

import diffusers.models.transformers as transformers
import torch
from torch import nn, randn

B, C, TEXT, WORDS, WIDTH = 2, 4, 24, 7, 64  # batch, channels, text width, text tokens, model width
F, H, W = 3, 5, 7  # tokens along each axis
ROPE = (4, 6, 6)

# The first pattern that matches a setting's whole name gives its value.
_BY_NAME = {
    r"(audio_|text_)?num_(cross_)?attention_heads|num_heads|n_heads|nheads|dit_heads|n_kv_heads": 4,
    r"(text_)?num_(key_value|kv)(_attention)?_heads": 2,
    r"(audio_|cross_)?attention_head_dim|head_dim|d_kv|linear_head_dim": 16,
    r"num_(hidden_|single_|mmdit_|single_dit_)?layers|n_?layers|(dit_)?depth|num_visual_blocks|mmdit_layers": 2,
    r"n(um)?_refiner_layers|num_(text|audio|layerwise_text|refiner_text)_blocks|approximator_layers": 1,
    r"hidden_size|dim|model_dim|dit_dim|embed_dim|d_model|caption_projection_dim|(audio_)?cross_attention_dim": WIDTH,
    r".*intermediate_(size|dim)|ffn?_(inner_)?dim|ffn_hidden_size|d_ff|time_(embed_)?(hidden_)?dim": 32,
    r"approximator_hidden_dim|adaln(_lora)?_dim|multiple_of": 32,
    r"(audio_)?(in|out)_channels|(in|out)_visual_dim|io_channels|latent_dim|cond_in_channels": C,
    r"text_(embed_|emb_|in_|hidden_|encoder_)?(2_)?dim|joint_attention_dim|caption_channels|cap_feat_dim": TEXT,
    r"pooled_projection_dim|in_text_dim2?|context_in_dim|dit_text_dim|image_embed_dim|llm_features_dim": TEXT,
    r"axes_dims?(_rope)?|rope_axes_dim|rope_dim(_list)?": ROPE,
    r"norm_num_groups": 2,
}


def padded(words: int = WORDS) -> torch.Tensor:
    """A prompt mask; the second prompt is short enough that some ranks hold only its padding."""
    return torch.arange(words) < torch.tensor([[words - 1], [2]])


def ids(tokens: int, axes: int = 3) -> torch.Tensor:
    return torch.randint(9, (tokens, axes)).float()


def video(channels: int = C, patch: int = 2, batch: int = B) -> torch.Tensor:
    return randn(batch, channels, F, H * patch, W * patch)


def image(channels: int = C, patch: int = 2) -> torch.Tensor:
    return randn(B, channels, H * patch, W * patch)


def tokens(count: int = H * W, width: int = C) -> torch.Tensor:
    return randn(B, count, width)


def sizes() -> torch.Tensor:
    return torch.tensor([[64.0, 64.0]] * B)


def grid(*sides: int) -> list[torch.Tensor]:
    return [torch.arange(side) for side in sides]


_DEFAULT_INPUTS: dict[str, Callable[[], Any]] = {
    "timestep": lambda: torch.tensor([0.3, 0.8]),
    "encoder_hidden_states": lambda: tokens(WORDS, TEXT),
    "encoder_attention_mask": padded,
    "encoder_hidden_states_mask": padded,
    "pooled_projections": lambda: randn(B, TEXT),
    "img_ids": lambda: ids(H * W),
    "txt_ids": lambda: ids(WORDS),
    "original_size": sizes,
    "target_size": sizes,
    "crop_coords": sizes,
    "r_timestep": lambda: torch.tensor([0.1, 0.2]),
}

_COG = {"sample_width": 2 * W, "sample_height": 2 * H, "sample_frames": 9, "max_text_seq_length": WORDS}
_UNET_STYLE = {"cross_attention_dim": TEXT}

CONFIGS: dict[str, dict[str, Any]] = {
    "AceStepTransformer1DModel": {"in_channels": 12, "audio_acoustic_hidden_dim": C, "sliding_window": 5},
    "AllegroTransformer3DModel": {"attention_head_dim": 24, "cross_attention_dim": 96},
    "AnyFlowFARTransformer3DModel": {"chunk_partition": (1, 2)},
    "AuraFlowTransformer2DModel": {"pos_embed_max_size": 256},
    "BriaFibo2Transformer2DModel": {
        "injection_layer_ids": (1,), "min_num_gist_tokens": 64, "max_num_gist_tokens": 64,
    },
    "ChromaTransformer2DModel": {"approximator_num_channels": 16},
    "CogVideoXTransformer3DModel": _COG,
    "CogView4Transformer2DModel": {"rope_axes_dim": (256, 256)},
    "ConsisIDTransformer3DModel": _COG,
    "Cosmos3OmniTransformer": {
        "latent_channel": C, "patch_latent_dim": 4 * C, "vocab_size": 50, "rope_axes_dim": (4, 2, 2),
    },
    "CosmosTransformer3DModel": {"concat_padding_mask": False, "max_size": (8, 32, 32), "controlnet_block_every_n": 1},
    "DreamLiteTransformer2DModel": _UNET_STYLE | {"num_kv_heads": 4},
    "DualTransformer2DModel": _UNET_STYLE,
    "EasyAnimateTransformer3DModel": {"patch_size": 2},
    "Flux2Transformer2DModel": {"axes_dims_rope": (4, 4, 4, 4)},
    "Flux3Transformer2DModel": {"axes_dims_rope": (4, 4, 4, 4)},
    "GlmImageTransformer2DModel": {"prior_vq_quantizer_codebook_size": 9},
    "HiDreamImageTransformer2DModel": {
        "patch_size": 2, "caption_channels": [TEXT, TEXT], "axes_dims_rope": (8, 4, 4), "max_resolution": (16, 16),
        "llama_layers": (0, 1, 0, 1),
    },
    "HunyuanDiT2DModel": {
        "patch_size": 2, "cross_attention_dim": TEXT, "cross_attention_dim_t5": TEXT, "text_len": WORDS,
        "text_len_t5": WORDS, "use_style_cond_and_image_meta_size": False,
    },
    "HunyuanImageTransformer2DModel": {"rope_axes_dim": (8, 8)},
    "HunyuanVideoFramepackTransformer3DModel": {
        "has_image_proj": True, "image_proj_dim": TEXT, "has_clean_x_embedder": True,
    },
    "Ideogram4Transformer2DModel": {"mrope_section": (4, 2, 2)},
    "Kandinsky6SRTransformer3DModel": {"out_visual_dim": 10 * C},
    "KandinskyS2VTransformer3DModel": {"in_audio_dim": TEXT},
    "Krea2Transformer2DModel": {"num_text_layers": 2, "text_num_attention_heads": 2},
    "LatteTransformer3DModel": {
        "patch_size": 2, "sample_size": 10, "video_length": F, "norm_type": "ada_norm_single", "num_embeds_ada_norm": 9,
    },
    "LuminaNextDiT2DModel": {"cross_attention_dim": TEXT, "num_kv_heads": 4},
    "MiniMaxH3ImageTransformer2DModel": {"rope_freq_dim": 2},
    "MiniMaxH3Transformer3DModel": {"rope_freq_dim": 2},
    "MiniMaxMusic3Transformer1DModel": {"condition_dim": TEXT, "rotary_dim": 8},
    "NucleusMoEImageTransformer2DModel": {"num_experts": 4},
    "OmniGenTransformer2DModel": {
        "num_key_value_heads": 4, "vocab_size": 50, "pad_token_id": 0, "pos_embed_max_size": 16,
        "rope_scaling": {"long_factor": [1] * 8, "short_factor": [1] * 8},
    },
    "PRXTransformer2DModel": {"axes_dim": [8, 8]},
    "PixArtTransformer2DModel": {"use_additional_conditions": False},
    "PriorTransformer": {"embedding_dim": TEXT, "num_embeddings": WORDS, "time_embed_dim": None},
    "RFD4ProteinaTransformer": {"token_dim": WIDTH, "dim_cond": 16, "pair_repr_dim": 16, "tri_mult_c": 8},
    "SD3Transformer2DModel": {"dual_attention_layers": (0,), "num_layers": 3, "pos_embed_max_size": 16},
    "SanaWMTransformer3DModel": {"softmax_every_n": 2},
    "StableAudio3DiTModel": {"cond_token_dim": TEXT, "global_cond_dim": TEXT, "num_memory_tokens": 4},
    "StableAudioDiTModel": {
        "global_states_input_dim": TEXT, "cross_attention_input_dim": TEXT, "cross_attention_dim": 32,
    },
    "T5FilmDecoder": {"input_dims": C},
    "Transformer2DModel": _UNET_STYLE,
    "TransformerTemporalModel": {"cross_attention_dim": None},
    "WanAnimate2Transformer3DModel": {"in_dim": 2 * C + 4, "out_dim": C, "text_len": WORDS, "use_img_emb": False},
    "WanAnimateTransformer3DModel": {
        "in_channels": 2 * C + 4, "latent_channels": C, "image_dim": TEXT, "motion_encoder_size": 8,
        "motion_encoder_channel_sizes": {"4": 8, "8": 8}, "motion_style_dim": 8, "motion_dim": 4,
        "motion_encoder_dim": 8, "face_encoder_hidden_dim": 16, "inject_face_latents_blocks": 2,
    },
    "WanVACETransformer3DModel": {"vace_layers": [0, 1], "vace_in_channels": 6},
}  # fmt: skip


def _packed(**counts: int) -> dict[str, Any]:
    """MiniMax's one sequence of several modalities."""
    total, starts = sum(counts.values()), torch.tensor([0, *counts.values()]).cumsum(0).tolist()
    spans = {f"{name}_indices": torch.arange(start, start + n) for (name, n), start in zip(counts.items(), starts)}
    zeros = torch.zeros(total, dtype=torch.long)
    return spans | {"timestep_indices": zeros, "token_tags": zeros, "position_ids": ids(total)}


def _latents(x: torch.Tensor, **rest: Any) -> dict[str, Any]:
    return {"hidden_states": x, **rest}


def _flux(axes: int = 3, **rest: Any) -> dict[str, Any]:
    return _latents(tokens(), img_ids=ids(H * W, axes), txt_ids=ids(WORDS, axes), **rest)


def _rope(count: int, dim: int = 16) -> tuple[torch.Tensor, torch.Tensor]:
    angles = randn(count, dim)
    return angles.cos(), angles.sin()


_FLUX_LIKE = ("Bria", "Flux", "LongCatImage", "OvisImage")
_GUIDED = {"guidance": torch.tensor([3.0, 4.0])}

INPUTS: dict[str, Callable[[], dict[str, Any]]] = {
    **{f"{name}Transformer2DModel": _flux for name in _FLUX_LIKE},
    "AceStepTransformer1DModel": lambda: _latents(
        tokens(70), timestep_r=torch.tensor([0.1, 0.2]), encoder_hidden_states=tokens(WORDS, WIDTH),
        context_latents=tokens(70, 8),
    ),
    "AnyFlowFARTransformer3DModel": lambda: _latents(
        randn(B, F, C, 8, 12), timestep=torch.rand(B, F), r_timestep=torch.rand(B, F), chunk_partition=[1, 2]
    ),
    "AnyFlowTransformer3DModel": lambda: _latents(
        video().transpose(1, 2), timestep=torch.rand(B, F), r_timestep=torch.rand(B, F)
    ),
    "BriaFibo2Transformer2DModel": lambda: {"encoder_hidden_states": randn(B, 2, WORDS, TEXT)},
    "BriaFiboTransformer2DModel": lambda: _flux(text_encoder_layers=[tokens(WORDS, TEXT) for _ in range(4)]),
    "ChromaTransformer2DModel": lambda: _flux(attention_mask=torch.cat([padded(), torch.ones(B, H * W) > 0], 1)),
    "CogVideoXTransformer3DModel": lambda: _latents(video().transpose(1, 2), image_rotary_emb=_rope(F * H * W)),
    "ConsisIDTransformer3DModel": lambda: _latents(video().transpose(1, 2)),
    "Cosmos3OmniTransformer": lambda: {
        "input_ids": torch.arange(WORDS), "text_indexes": torch.arange(WORDS), "und_len": WORDS,
        "position_ids": ids(WORDS + F * H * W).T.long(), "sequence_length": WORDS + F * H * W,
        "vision_tokens": [video(batch=1)], "vision_token_shapes": [(F, H, W)],
        "vision_sequence_indexes": WORDS + torch.arange(F * H * W),
        "vision_mse_loss_indexes": WORDS + torch.arange(F * H * W),
        "vision_timesteps": torch.rand(F * H * W), "vision_noisy_frame_indexes": [torch.arange(F)],
    },
    "CosmosTransformer3DModel": lambda: {"attention_mask": padded()},
    "DiTTransformer2DModel": lambda: _latents(randn(B, C, 14, 14), class_labels=torch.tensor([1, 2])),
    "DualTransformer2DModel": lambda: {"encoder_hidden_states": tokens(77 + 257, TEXT)},
    "ErnieImageTransformer2DModel": lambda: {"text_bth": tokens(WORDS, TEXT), "text_lens": padded().sum(1)},
    "Flux2Transformer2DModel": lambda: _flux(4, **_GUIDED),
    "Flux3Transformer2DModel": lambda: _flux(4),
    "GlmImageTransformer2DModel": lambda: {
        "prior_token_id": torch.randint(9, (B, H * W)), "prior_token_drop": torch.zeros(B, H * W) > 0,
    },
    "HiDreamImageTransformer2DModel": lambda: _latents(
        randn(B, C, 10, 10), timesteps=torch.rand(B), encoder_hidden_states_t5=tokens(WORDS, TEXT),
        encoder_hidden_states_llama3=randn(2, B, WORDS, TEXT), pooled_embeds=randn(B, TEXT), img_ids=None,
    ),
    "HunyuanDiT2DModel": lambda: {
        "text_embedding_mask": padded(), "encoder_hidden_states_t5": tokens(WORDS, TEXT),
        "text_embedding_mask_t5": padded(),
    },
    "HunyuanVideo15Transformer3DModel": lambda: _latents(
        video(patch=1), encoder_hidden_states_2=tokens(5, TEXT), encoder_attention_mask_2=padded(5),
        image_embeds=tokens(3, TEXT),
    ),
    "HunyuanVideoFramepackTransformer3DModel": lambda: {
        "image_embeds": tokens(3, TEXT), "indices_latents": torch.arange(F), **_GUIDED,
        **{f"latents_{name}": video() for name in ("clean", "history_2x", "history_4x")},
        **{f"indices_latents_{name}": torch.arange(F) for name in ("clean", "history_2x", "history_4x")},
    },
    "HunyuanVideoTransformer3DModel": lambda: _GUIDED,
    "Ideogram4Transformer2DModel": lambda: _latents(
        tokens(), encoder_hidden_states=tokens(width=TEXT), position_ids=ids(H * W).long().expand(B, -1, -1),
        segment_ids=torch.ones(B, H * W).long(), indicator=torch.randint(2, 4, (B, H * W)),
    ),
    "JoyImageEditPlusTransformer3DModel": lambda: _latents(randn(B, H * W, C, 1, 2, 2), shape_list=[[(1, H, W)]] * B),
    "Kandinsky5Transformer3DModel": lambda: _latents(
        video().movedim(1, 4), visual_rope_pos=grid(F, H, W), text_rope_pos=torch.arange(WORDS)
    ),
    "Kandinsky6SRTransformer3DModel": lambda: _latents(randn(B, F, 16, 16, 2 * C + 1)),
    "Kandinsky6Transformer3DModel": lambda: _latents(video(2 * C + 1).movedim(1, 4), audio_hidden_states=tokens(9, 20)),
    "KandinskyS2VTransformer3DModel": lambda: _latents(
        randn(1, F, 8, 16, C), encoder_hidden_states=randn(1, WORDS, TEXT), audio_hidden_states=randn(1, 9, TEXT),
        reference_hidden_states=randn(1, 1, 8, 16, C), memory_hidden_states=[randn(1, n, 8, 16, C) for n in (4, 2, 1)],
        timestep=torch.rand(1), pooled_projections=randn(1, TEXT), visual_rope_pos=grid(F, 4, 8),
        reference_rope_pos=grid(1, 4, 8), memory_rope_pos=[grid(1, n, 2 * n) for n in (1, 2, 4)],
        text_rope_pos=torch.arange(WORDS), audio_rope_pos=torch.arange(9),
    ),
    "Krea2Transformer2DModel": lambda: _latents(
        tokens(), encoder_hidden_states=randn(B, WORDS, 2, TEXT), position_ids=ids(WORDS + H * W)
    ),
    "LTX2VideoTransformer3DModel": lambda: _latents(
        tokens(F * H * W), audio_hidden_states=tokens(9), audio_encoder_hidden_states=tokens(WORDS, TEXT),
        num_frames=F, height=H, width=W, audio_num_frames=9,
    ),
    "LTXVideoTransformer3DModel": lambda: _latents(tokens(F * H * W), num_frames=F, height=H, width=W),
    "LatteTransformer3DModel": lambda: _latents(randn(B, C, F, 10, 10), encoder_attention_mask=None),
    "LongCatAudioDiTTransformer": lambda: _latents(tokens()),
    "LuminaNextDiT2DModel": lambda: {
        "encoder_mask": padded(), "image_rotary_emb": torch.polar(torch.ones(9, 9, 8), randn(9, 9, 8)),
        "cross_attention_kwargs": {},
    },
    "MiniMaxH3ImageTransformer2DModel": lambda: _latents(
        tokens(width=4 * C), pdd_step_index=0, **_packed(text=WORDS, image=H * W)
    ),
    "MiniMaxH3Transformer3DModel": lambda: _latents(
        tokens(width=4 * C), audio_hidden_states=tokens(5), **_packed(text=WORDS, audio=5, video=H * W)
    ),
    "MiniMaxMusic3RVQDepthDecoder": lambda: {"inputs_embeds": tokens(9, WIDTH)},
    "MiniMaxMusic3Transformer1DModel": lambda: _latents(tokens().mT, encoder_hidden_states=tokens(width=TEXT)),
    "NucleusMoEImageTransformer2DModel": lambda: _latents(tokens(), img_shapes=[(1, H, W)] * B),
    "OmniGenTransformer2DModel": lambda: {
        "input_ids": torch.randint(50, (B, WORDS)), "input_img_latents": [], "input_image_sizes": {},
        "attention_mask": torch.ones(B, *[WORDS + 1 + H * W] * 2).tril(),
        "position_ids": torch.arange(WORDS + 1 + H * W).expand(B, -1),
    },
    "PriorTransformer": lambda: _latents(randn(B, TEXT), proj_embedding=randn(B, TEXT), attention_mask=padded()),
    "QwenImage21Transformer2DModel": lambda: _latents(
        tokens(36), img_shapes=[[(1, 6, 6)]] * B, img_mask=(torch.arange(WORDS + 9) >= WORDS).expand(B, -1)
    ),
    "QwenImageTransformer2DModel": lambda: _latents(tokens(), img_shapes=[[(1, H, W)]] * B),
    "RFD4ProteinaTransformer": lambda: {
        "bb_ca": tokens(9, 3), "local_latents": tokens(9), "bb_ca_time": torch.rand(B),
        "local_latents_time": torch.rand(B), "padding_mask": padded(9), "token_type": torch.ones(B, 9),
        "conditioning": {"is_in_context_conditioning": torch.zeros(B, 9)},
    },
    "SanaWMLTX2RefinerTransformer3DModel": lambda: _latents(
        tokens(), timestep=torch.rand(B, H * W), video_rotary_emb=[x.expand(B, -1, -1) for x in _rope(H * W, WIDTH)]
    ),
    "SanaWMTransformer3DModel": lambda: _latents(
        randn(B, C, 5, H, W), timestep=torch.rand(B, 1, 5), encoder_hidden_states=randn(B, 1, WORDS, TEXT)
    ),
    "StableAudio3DiTModel": lambda: _latents(tokens().mT, global_hidden_states=randn(B, TEXT)),
    "StableAudioDiTModel": lambda: _latents(
        tokens().mT, global_hidden_states=tokens(1, TEXT), rotary_embedding=_rope(H * W + 1, 8)
    ),
    "T5FilmDecoder": lambda: {
        "encodings_and_masks": [(tokens(WORDS, WIDTH), padded())], "decoder_input_tokens": tokens(),
        "decoder_noise_time": torch.rand(B),
    },
    "TransformerTemporalModel": lambda: _latents(randn(B * 9, C, 2, 2), encoder_hidden_states=None, num_frames=9),
    "WanAnimate2Transformer3DModel": lambda: _latents(
        list(video()), condition_latents=list(video(C + 4)), kv_cache_mode="extract", seq_len=F * H * W,
        kv_cache=transformers.transformer_wan_animate_2.WanAnimate2KVCache(2),
        offset_grid_sizes=torch.tensor([[F, H, W]]),
    ),
    "WanAnimateTransformer3DModel": lambda: _latents(
        video(2 * C + 4), encoder_hidden_states_image=tokens(3, TEXT), pose_hidden_states=video()[:, :, 1:],
        face_pixel_values=randn(B, 3, 5, 8, 8),
    ),
    "WanVACETransformer3DModel": lambda: {"control_hidden_states": video(6)},
    "ZImageTransformer2DModel": lambda: {
        "x": list(video()[:, :, :1]), "t": torch.rand(B), "cap_feats": [randn(WORDS, TEXT), randn(3, TEXT)],
    },
}  # fmt: skip


# In float32 it attends in bfloat16, whose rounding would hide a fault.
_IN_FLOAT64 = {"SanaWMTransformer3DModel"}


def classes() -> list[str]:
    found = {name: getattr(transformers, name) for name in dir(transformers)}
    return sorted(name for name, cls in found.items() if isinstance(cls, type) and issubclass(cls, nn.Module))


def build(name: str, **overrides: Any) -> nn.Module:
    cls = getattr(transformers, name)
    config = {}
    for setting in inspect.signature(cls.__init__).parameters:
        config |= next(({setting: x} for pattern, x in _BY_NAME.items() if re.fullmatch(pattern, setting)), {})
    torch.manual_seed(0)
    model = randomise(cls(**config | CONFIGS.get(name, {}) | overrides)).eval()
    return model.double() if name in _IN_FLOAT64 else model


@torch.no_grad()
def randomise(model: nn.Module) -> nn.Module:
    """DiTs start with their gates at zero, which would hide a wrong attention."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.normal_(generator=generator)
        if parameter.ndim > 1 and not name.endswith("gamma"):
            parameter.mul_((parameter.numel() / len(parameter)) ** -0.5)
        else:
            parameter.mul_(0.2).add_(float(name.endswith(("weight", "gamma"))))
    return model


def inputs(name: str, **overrides: Any) -> dict[str, Any]:
    torch.manual_seed(1)
    defaults = {key: make() for key, make in _DEFAULT_INPUTS.items()}
    defaults["hidden_states"] = video() if "3D" in name else image()
    accepted = inspect.signature(getattr(transformers, name).forward).parameters
    found = {key: x for key, x in defaults.items() if key in accepted} | INPUTS.get(name, dict)() | overrides
    return {key: x.double() if name in _IN_FLOAT64 and x.is_floating_point() else x for key, x in found.items()}
