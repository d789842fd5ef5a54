"""Tiny tokenizers, encoders, autoencoders and denoisers that several families share."""

import inspect
import re
import string
from typing import Any

import diffusers
import tokenizers
import transformers

from .setups import PROMPT, Parts

WIDTH = 32  # Every encoder and denoiser is this wide.
LATENT = 4  # Most autoencoders have this many latent channels.
VOCABULARY = 128

_SPECIAL = (
    "<pad>", "</s>", "<unk>", "<s>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>",
    "<|im_start|>", "<|im_end|>", "<|end_header_id|>",
)  # fmt: skip
_TOKEN_IDS = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 3}
_VISION_IDS = {"vision_start_token_id": 4, "vision_end_token_id": 5, "image_token_id": 6, "video_token_id": 7}
_CHAT = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }} {% else %}"
    "{% for piece in m.content %}{{ piece.text }} {% endfor %}{% endif %}{% endfor %}"
)
_STACK = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 2, "num_hidden_layers": 2}
_LANGUAGE = _STACK | _TOKEN_IDS | {"vocab_size": VOCABULARY}
_DECODER = _LANGUAGE | {"num_key_value_heads": 2, "head_dim": 16}

# The first pattern that matches a denoiser's setting gives its value.
_BY_NAME = {
    r"(audio_|text_)?num_(cross_)?attention_heads|num_heads|n_(kv_)?heads|(text_)?num_(key_value|kv)_heads": 2,
    r"(audio_|cross_)?attention_head_dim": 16,
    r"num_(single_|mmdit_|single_dit_)?layers|n_layers|depth|num_visual_blocks|mmdit_layers": 2,
    r"n(um)?_refiner_layers|num_(text|layerwise_text|refiner_text)_blocks|approximator_layers": 1,
    r"hidden_size|dim|model_dim|caption_projection_dim|(audio_)?cross_attention_dim(_t5)?": WIDTH,
    r".*intermediate_size|ffn?_dim|ffn_hidden_size|time_(embed_)?(hidden_)?dim|multiple_of": WIDTH,
    r"approximator_hidden_dim|adaln(_lora)?_dim|pooled_projection_dim|in_text_dim2?|context_in_dim": WIDTH,
    r"text_(embed_|emb_|in_|hidden_|encoder_)?dim|joint_attention_dim|caption_channels|cap_feat_dim": WIDTH,
    r"(in|out)_channels|(in|out)_visual_dim": LATENT,
    r"axes_dims?(_rope)?|rope_dim|rope_axes_dim": (4, 6, 6),
}


def denoiser(kind: str, **config: Any) -> Any:
    """Build a transformer or a ControlNet. The settings that are not given follow from their names."""
    cls = getattr(diffusers, kind)
    for setting in inspect.signature(cls.__init__).parameters.keys() - config.keys():
        config |= next(({setting: x} for pattern, x in _BY_NAME.items() if re.fullmatch(pattern, setting)), {})
    return cls(**config)


def flow(**config: Any) -> Any:
    return diffusers.FlowMatchEulerDiscreteScheduler(**config)


def tokenizer(length: int = 16, **options: Any) -> Any:
    """Build a tokenizer that knows the usual prompt's words and spells all others, so that no two prompts agree."""
    letters = string.ascii_lowercase + string.digits
    pieces = dict.fromkeys([*_SPECIAL, *PROMPT.split(), *letters, *(f"##{x}" for x in letters), *string.punctuation])
    core = tokenizers.Tokenizer(tokenizers.models.WordPiece({x: i for i, x in enumerate(pieces)}, unk_token="<unk>"))
    core.normalizer = tokenizers.normalizers.Lowercase()
    core.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    core.post_processor = tokenizers.processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    core.add_special_tokens(list(_SPECIAL))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>", unk_token="<unk>", bos_token="<s>",
        model_max_length=length, chat_template=_CHAT, **options,
    )  # fmt: skip


def text(*encoders: Any, length: int = 16) -> Parts:
    """Name the encoders as pipelines do, and give each a tokenizer."""
    parts = {}
    for suffix, encoder in zip(("", "_2", "_3", "_4"), encoders):
        parts |= {f"text_encoder{suffix}": encoder, f"tokenizer{suffix}": tokenizer(length)}
    return parts


def _model(kind: str, config: dict[str, Any]) -> Any:
    cls = getattr(transformers, kind)
    return cls(cls.config_class(**config))


def t5(kind: str = "T5EncoderModel", width: int = WIDTH) -> Any:
    sizes = {"d_model": width, "d_kv": 16, "d_ff": WIDTH, "num_layers": 1, "num_heads": 2}
    return _model(kind, sizes | {"vocab_size": VOCABULARY})


def clip_text(kind: str = "CLIPTextModel", width: int = WIDTH) -> Any:
    return _model(kind, _LANGUAGE | {"hidden_size": width, "projection_dim": width})


def bert() -> Any:
    return _model("BertModel", _LANGUAGE)


def language_model(kind: str, **config: Any) -> Any:
    """Build a decoder such as Llama, Gemma or Qwen. Its weights are large enough for every token to matter."""
    return _model(kind, _DECODER | {"initializer_range": 0.2} | config)


def vision(kind: str = "CLIPVisionModel", width: int = WIDTH, side: int = 16) -> Any:
    return _model(kind, _STACK | {"hidden_size": width, "image_size": side, "patch_size": side // 2})


def clip_processor() -> Any:
    return transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)


def siglip_processor() -> Any:
    return transformers.SiglipImageProcessorPil(size={"height": 16, "width": 16})


def gemma3() -> Any:
    sight = _STACK | {"image_size": 16, "patch_size": 8}
    config = {"text_config": _DECODER, "vision_config": sight, "mm_tokens_per_image": 4}
    return _model("Gemma3ForConditionalGeneration", config)


def mistral3(layers: int, kind: str = "Mistral3ForConditionalGeneration") -> Any:
    words = _DECODER | {"model_type": "mistral", "num_hidden_layers": layers, "initializer_range": 0.2}
    sight = _STACK | {"model_type": "pixtral", "image_size": 16, "patch_size": 8, "head_dim": 16}
    return _model(kind, {"text_config": words, "vision_config": sight})


def llava() -> Any:
    words = _DECODER | {"model_type": "llama", "num_hidden_layers": 3, "initializer_range": 0.2}
    sight = _STACK | {"model_type": "clip_vision_model", "image_size": 16, "patch_size": 8}
    config = {"text_config": words, "vision_config": sight, "image_token_index": 6, "pad_token_id": 0}
    return _model("LlavaForConditionalGeneration", config)


def t5_gemma() -> Any:
    from transformers.models.t5gemma.modeling_t5gemma import T5GemmaEncoder

    config = transformers.T5GemmaConfig(encoder=_DECODER, decoder=_DECODER, vocab_size=VOCABULARY)
    config.is_encoder_decoder = False
    encoder = T5GemmaEncoder(config.encoder)
    encoder.config = config  # Diffusers reads the encoder's settings out of the whole model's.
    return encoder


def t5_gemma_2() -> Any:
    from transformers.models.t5gemma2.modeling_t5gemma2 import T5Gemma2Encoder

    words, sight = _DECODER | {"dropout_rate": 0.0}, _STACK | {"image_size": 16, "patch_size": 8}
    config = transformers.T5Gemma2EncoderConfig(text_config=words, vision_config=sight, mm_tokens_per_image=4)
    return T5Gemma2Encoder(config)


def qwen_vl(kind: str = "Qwen2_5_VLForConditionalGeneration", layers: int = 2) -> Any:
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    words = _DECODER | {"num_hidden_layers": layers, "rope_parameters": rope, "initializer_range": 0.2}
    sight = {
        "depth": 1, "hidden_size": WIDTH, "embed_dim": WIDTH, "intermediate_size": WIDTH, "num_heads": 2,
        "out_hidden_size": WIDTH, "patch_size": 16, "window_size": 64, "num_position_embeddings": 16,
        "deepstack_visual_indexes": [0],
    }  # fmt: skip
    return _model(kind, {"text_config": words, "vision_config": sight} | _VISION_IDS)


def qwen_processor() -> Any:
    """Qwen's own processors need torchvision. PaddleOCR's lays out pictures and text in the same way without it."""
    pictures = transformers.Qwen2VLImageProcessorPil(patch_size=16, min_pixels=32 * 32, max_pixels=64 * 64)
    words = tokenizer(1024, extra_special_tokens={"image_token": "<|image_pad|>"})
    return transformers.PaddleOCRVLProcessor(pictures, words, chat_template=_CHAT)


def image_vae(kind: str = "AutoencoderKL", levels: int = 4, **config: Any) -> Any:
    """Build an autoencoder that halves each side between its levels."""
    usual = {
        "down_block_types": ["DownEncoderBlock2D"] * levels, "up_block_types": ["UpDecoderBlock2D"] * levels,
        "block_out_channels": [8] * levels, "layers_per_block": 1, "latent_channels": LATENT, "norm_num_groups": 2,
        "mid_block_add_attention": False,
    }  # fmt: skip
    scaling = {"scaling_factor": 0.8, "shift_factor": 0.1} if kind == "AutoencoderKL" else {}
    return getattr(diffusers, kind)(**usual | scaling | config)


def wan_vae(kind: str = "AutoencoderKLWan", channels: int = LATENT, **config: Any) -> Any:
    usual = {"base_dim": 4, "z_dim": channels, "dim_mult": [1] * 4, "num_res_blocks": 1}
    scaling = {"latents_mean": [0.1] * channels, "latents_std": [0.9] * channels}
    return getattr(diffusers, kind)(**usual | scaling | config)


def hunyuan_vae() -> Any:
    return diffusers.AutoencoderKLHunyuanVideo(
        latent_channels=LATENT, block_out_channels=(8,) * 4, layers_per_block=1, norm_num_groups=2
    )
