"""Wan2.2's three repositories in their published layout, with their configs and key names, at any width.

Unlike the built-in model, they have T5's tokenizer class over UMT5's special tokens, an untied text encoder that stores
`shared.weight` alone, float32 experts in shards, components that are null, and config keys that diffusers never reads.
"""

import json
import string

import diffusers
import tokenizers
import torch
import transformers
from huggingface_hub import save_torch_state_dict

from scripts.model_zoo import randomise

A14B = {
    **{"num_layers": 40, "num_attention_heads": 40, "attention_head_dim": 128, "ffn_dim": 13824, "text_dim": 4096},
    **{"in_channels": 16, "out_channels": 16, "patch_size": [1, 2, 2], "freq_dim": 256, "rope_max_seq_len": 1024},
    **{"cross_attn_norm": True, "qk_norm": "rms_norm_across_heads", "eps": 1e-6},
    **dict.fromkeys(("image_dim", "added_kv_proj_dim", "pos_embed_seq_len")),
}
TRANSFORMERS = {
    "T2V-A14B": A14B,
    "I2V-A14B": A14B | {"in_channels": 36},
    "TI2V-5B": A14B
    | {"num_layers": 30, "num_attention_heads": 24, "ffn_dim": 14336, "in_channels": 48, "out_channels": 48},
}
VAE = {"base_dim": 96, "z_dim": 16, "dim_mult": [1, 2, 4, 4], "num_res_blocks": 2, "attn_scales": [], "dropout": 0.0}
VAE |= {"temperal_downsample": [False, True, True], "latents_mean": [0.0] * 16, "latents_std": [1.0] * 16}
VAE_5B = VAE | {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "clip_output": False}
VAE_5B |= {"in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16}
VAE_5B |= {"scale_factor_temporal": 4, "latents_mean": [0.0] * 48, "latents_std": [1.0] * 48}
TEXT_ENCODER = {"architectures": ["UMT5EncoderModel"], "model_type": "umt5", "feed_forward_proj": "gated-gelu"}
TEXT_ENCODER |= {"tie_word_embeddings": False, "is_encoder_decoder": True, "scalable_attention": True}
TEXT_ENCODER |= {"tokenizer_class": "T5Tokenizer", "torch_dtype": "bfloat16", "output_past": True}
SCHEDULER = {"_class_name": "UniPCMultistepScheduler", "prediction_type": "flow_prediction", "use_flow_sigmas": True}

EXPERT, NULL = ["diffusers", "WanTransformer3DModel"], [None, None]
COMPONENTS = {
    "scheduler": ["diffusers", "UniPCMultistepScheduler"],
    "text_encoder": ["transformers", "UMT5EncoderModel"],
    "tokenizer": ["transformers", "T5TokenizerFast"],
    "transformer": EXPERT,
    "transformer_2": EXPERT,
    "vae": ["diffusers", "AutoencoderKLWan"],
}
INDEXES = {
    "T2V-A14B": {"_class_name": "WanPipeline", "boundary_ratio": 0.875},
    "I2V-A14B": {"_class_name": "WanImageToVideoPipeline", "boundary_ratio": 0.9}
    | {"image_encoder": NULL, "image_processor": NULL},
    "TI2V-5B": {"_class_name": "WanPipeline", "boundary_ratio": None, "expand_timesteps": True, "transformer_2": NULL},
}
TOKENS = ["<pad>", "</s>", "<s>", "<unk>", "\N{LOWER ONE EIGHTH BLOCK}", *string.ascii_lowercase]


def _write_json(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(values))


def _save_diffusers_model(folder, cls, config, shard_bytes):
    _write_json(folder / "config.json", {"_class_name": cls.__name__, **config})
    state = randomise(cls.from_config({key: x for key, x in config.items() if key != "clip_output"})).state_dict()
    pattern = "diffusion_pytorch_model{suffix}.safetensors"
    save_torch_state_dict(state, folder, filename_pattern=pattern, max_shard_size=shard_bytes)


def save_narrow(name, folder):
    index = COMPONENTS | INDEXES[name]
    _write_json(folder / "model_index.json", index)
    _write_json(folder / "scheduler/scheduler_config.json", SCHEDULER | {"flow_shift": 5.0 if "5B" in name else 3.0})

    narrow = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 32, "text_dim": 16}
    for expert in [key for key, value in index.items() if value == EXPERT]:
        _save_diffusers_model(folder / expert, diffusers.WanTransformer3DModel, TRANSFORMERS[name] | narrow, 50_000)
    vae = VAE_5B | {"decoder_base_dim": 4} if "5B" in name else VAE
    _save_diffusers_model(folder / "vae", diffusers.AutoencoderKLWan, vae | {"base_dim": 4}, 10**9)

    config = TEXT_ENCODER | {"vocab_size": 64, "d_model": 16, "d_ff": 16, "d_kv": 8, "num_heads": 2, "num_layers": 1}
    _write_json(folder / "text_encoder/config.json", config)
    state = transformers.UMT5EncoderModel(transformers.UMT5Config.from_dict(dict(config))).state_dict()
    state = {key: x.to(torch.bfloat16) for key, x in state.items() if key != "encoder.embed_tokens.weight"}
    save_torch_state_dict(state, folder / "text_encoder", max_shard_size=3000)

    special = {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>", "unk_token": "<unk>", "extra_ids": 0}
    _write_json(folder / "tokenizer/tokenizer_config.json", {"tokenizer_class": "T5Tokenizer", **special})
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram([(token, -1.0) for token in TOKENS], unk_id=3))
    tokenizer.save(str(folder / "tokenizer/tokenizer.json"))
