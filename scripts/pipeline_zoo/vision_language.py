"""The image pipelines whose prompt is read by Qwen3-VL, together with any pictures."""

from .media import picture
from .parts import WIDTH, denoiser, flow, image_vae, qwen_processor, qwen_vl, tokenizer, wan_vae
from .setups import EDIT, Parts, family


def _reader(layers: int = 2) -> Parts:
    encoder = qwen_vl("Qwen3VLForConditionalGeneration", layers)
    return {"text_encoder": encoder, "tokenizer": tokenizer(1024), "processor": qwen_processor(), "scheduler": flow()}


def joy_image(name: str) -> Parts:
    """It moves any size to about a megapixel, so its autoencoder shrinks each side by 32."""
    shape = {"dim_mult": [1] * 6, "temperal_downsample": [False] * 3 + [True] * 2, "scale_factor_spatial": 32}
    model = denoiser(name.replace("Pipeline", "Transformer3DModel"), rope_dim_list=[4, 6, 6])
    return _reader() | {"vae": wan_vae(**shape), "transformer": model}


def nucleus(name: str) -> Parts:
    experts = {"num_experts": 2, "moe_intermediate_dim": 128, "capacity_factors": 1.0, "num_layers": 5}
    model = denoiser(
        "NucleusMoEImageTransformer2DModel",
        in_channels=16,
        attention_head_dim=64,
        axes_dims_rope=(16, 24, 24),
        **experts,
    )
    return _reader(layers=8) | {"vae": wan_vae("AutoencoderKLQwenImage"), "transformer": model}


def qwen_image_21(name: str) -> Parts:
    """Its pictures have an alpha channel."""
    vae = wan_vae("AutoencoderKLQwenImage21", decoder_base_dim=4, dim_mult=[1] * 5)
    return _reader() | {"vae": vae, "transformer": denoiser("QwenImage21Transformer2DModel")}


def bria_fibo_2(name: str) -> Parts:
    sizes = {"injection_layer_ids": (1,), "perceiver_num_layers": 1, "cap_feat_dim": 3 * WIDTH}
    model = denoiser("BriaFibo2Transformer2DModel", **sizes)
    return _reader(layers=36) | {"vae": image_vae("AutoencoderKLFlux2"), "transformer": model}


SETUPS = (
    family(
        joy_image,
        {"max_sequence_length": 256, "height": 1024, "width": 1024},
        JoyImageEditPipeline=EDIT,
        JoyImageEditPlusPipeline={"images": [picture(32, 32), picture(32, 32, seed=1)]},
    )
    | family(nucleus, {}, NucleusMoEImagePipeline={})
    | family(qwen_image_21, {}, QwenImage21Pipeline={})
    | family(bria_fibo_2, {}, BriaFibo2Pipeline={})
)
