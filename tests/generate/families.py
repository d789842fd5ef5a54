"""Small, fully random pipelines of four other families."""

import diffusers
import torch
import transformers

from scripts.model_zoo import randomise
from seqpar.families.wan.checkpoints import BUILT_IN

HEADS = {"num_attention_heads": 2, "attention_head_dim": 8}
LANGUAGE = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 64}
TOKENS = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}


def _tokenizer():
    return transformers.AutoTokenizer.from_pretrained(BUILT_IN / "tokenizer", model_max_length=16)


def _clip():
    return transformers.CLIPTextModel(transformers.CLIPTextConfig(**LANGUAGE, **TOKENS, num_hidden_layers=1))


def _t5():
    return transformers.T5EncoderModel(
        transformers.T5Config(vocab_size=64, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    )


def flux(scheduler):
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, joint_attention_dim=16, pooled_projection_dim=16,
        axes_dims_rope=(2, 2, 4), guidance_embeds=True, **HEADS,
    )  # fmt: skip
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    vae = diffusers.AutoencoderKL(
        **blocks, block_out_channels=(4, 4, 4), latent_channels=1, norm_num_groups=1, shift_factor=0.1
    )
    return diffusers.FluxPipeline(scheduler, vae, _clip(), _tokenizer(), _t5(), _tokenizer(), randomise(transformer))


def qwen_image(scheduler):
    transformer = diffusers.QwenImageTransformer2DModel(
        in_channels=16, out_channels=4, num_layers=1, joint_attention_dim=16, axes_dims_rope=(2, 2, 4), **HEADS
    )
    vae = diffusers.AutoencoderKLQwenImage(4, 4, num_res_blocks=1, latents_mean=[0.1] * 4, latents_std=[1.5] * 4)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
    config = transformers.Qwen2_5_VLConfig(
        text_config=LANGUAGE | TOKENS | {"num_hidden_layers": 1, "num_key_value_heads": 2, "rope_parameters": rope},
        vision_config={"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16},
    )
    encoder = transformers.Qwen2_5_VLForConditionalGeneration(config)
    return diffusers.QwenImagePipeline(scheduler, vae, encoder, _tokenizer(), randomise(transformer))


def hunyuan_video(scheduler):
    transformer = diffusers.HunyuanVideoTransformer3DModel(
        4, 4, num_layers=1, num_single_layers=1, num_refiner_layers=1, text_embed_dim=16, pooled_projection_dim=16,
        rope_axes_dim=(2, 2, 4), **HEADS,
    )  # fmt: skip
    vae = diffusers.AutoencoderKLHunyuanVideo(
        latent_channels=4, block_out_channels=(4, 4, 4, 4), layers_per_block=1, norm_num_groups=2
    )
    llama = transformers.LlamaModel(transformers.LlamaConfig(**LANGUAGE, **TOKENS, num_hidden_layers=2))
    return diffusers.HunyuanVideoPipeline(
        llama, _tokenizer(), randomise(transformer), vae, scheduler, _clip(), _tokenizer()
    )


def ltx_video(scheduler, stock=diffusers.LTXPipeline):
    transformer = diffusers.LTXVideoTransformer3DModel(
        4, 4, cross_attention_dim=16, num_layers=1, caption_channels=16, **HEADS
    )
    sizes = {"block_out_channels": (8,) * 4, "layers_per_block": (1,) * 5}
    vae = diffusers.AutoencoderKLLTXVideo(
        latent_channels=4, **sizes, **{f"decoder_{name}": x for name, x in sizes.items()}
    )
    return stock(scheduler, vae, _t5(), _tokenizer(), randomise(transformer))


def ltx_from_an_image(scheduler):
    return ltx_video(scheduler, diffusers.LTXImageToVideoPipeline)


def save(family, folder):
    torch.manual_seed(0)
    globals()[family](diffusers.FlowMatchEulerDiscreteScheduler()).save_pretrained(folder)
    return folder
