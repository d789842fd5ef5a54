"""Write small random models, LoRAs and quantised copies into ComfyUI's `models` folder. Run it from the checkout."""

import json
import sys
from pathlib import Path

import comfy.options
import torch
from safetensors.torch import save_file

MODELS = Path(sys.argv.pop())
sys.argv.append("--cpu")
comfy.options.enable_args_parsing()

import comfy.ops  # noqa: E402
from comfy.ldm.lightricks.av_model import LTXAVModel  # noqa: E402
from comfy.ldm.minimax.model import MiniMaxH3Model  # noqa: E402
from comfy.ldm.qwen_image.model import QwenImageTransformer2DModel  # noqa: E402
from comfy.ldm.wan.model import WanModel  # noqa: E402
from comfy_kitchen.tensor import QuantizedTensor  # noqa: E402

LTX = {"num_attention_heads": 4, "attention_head_dim": 32, "cross_attention_dim": 128, "caption_channels": 64}
LTX |= {"audio_num_attention_heads": 4, "audio_attention_head_dim": 16, "audio_cross_attention_dim": 64}
LTX |= {"connector_attention_head_dim": 16, "connector_num_attention_heads": 4, "rope_type": "split"}
H3 = {"hidden_size": 256, "num_attention_heads": 2, "ffn_hidden_size": 256, "text_dim": 64, "num_layers": 6}
H3 |= {"token_refiner_num_layers": 1, "time_embed_hidden_size": 64, "time_embed_dim": 64}
FORMATS = {
    "int8": ("int8_tensorwise", "TensorWiseINT8Layout", {"per_channel": True, "convrot": True}),
    "fp8": ("float8_e4m3fn", "TensorCoreFP8Layout", {"scale": "recalculate"}),
    "nvfp4": ("nvfp4", "TensorCoreNVFP4Layout", {}),
}


def random_weights(cls, **config):
    shapes = cls(**config, device="meta", dtype=torch.float32, operations=comfy.ops.disable_weight_init).state_dict()
    return {
        key: 1 + torch.randn(x.shape) / 9
        if "norm" in key and x.ndim == 1
        else torch.randn(x.shape) / x[0].numel() ** 0.5 / 2
        for key, x in shapes.items()
    }


def quantised(tensors, format, layout, options):
    stored = {}
    for key, x in tensors.items():
        if x.ndim == 2 and key.startswith("blocks.") and x.shape[1] % 256 == 0:
            stored |= QuantizedTensor.from_float(x, layout, **options).state_dict(key)
            settings = json.dumps({"format": format, "convrot": "convrot" in options}).encode()
            stored[key.removesuffix("weight") + "comfy_quant"] = torch.tensor(list(settings), dtype=torch.uint8)
        else:
            stored[key] = x
    return stored


def lora(tensors):
    layers = {key.removesuffix(".weight"): x for key, x in tensors.items() if x.ndim == 2 and "blocks." in key}
    downs = {f"diffusion_model.{key}.lora_down.weight": torch.randn(2, x.shape[1]) / 16 for key, x in layers.items()}
    return downs | {f"diffusion_model.{key}.lora_up.weight": torch.randn(len(x), 2) / 8 for key, x in layers.items()}


def save(name, tensors, **metadata):
    (MODELS / name).parent.mkdir(parents=True, exist_ok=True)
    save_file({key: x.contiguous() for key, x in tensors.items()}, MODELS / f"{name}.safetensors", metadata)


torch.manual_seed(0)
wans = [random_weights(WanModel, dim=256, ffn_dim=256, num_heads=2, num_layers=6) for _ in range(2)]
h3 = random_weights(MiniMaxH3Model, **H3)
for name, tensors in {"wan_high": wans[0], "wan_low": wans[1], "h3": h3}.items():
    save(f"diffusion_models/{name}", tensors)
    for kind, how in FORMATS.items():
        save(f"diffusion_models/{name}_{kind}", quantised(tensors, *how))
for name in "abc":
    save(f"loras/{name}", lora(wans[0]))
save("diffusion_models/ltx2", random_weights(LTXAVModel, num_layers=2, **LTX), config=json.dumps({"transformer": LTX}))
qwen = random_weights(QwenImageTransformer2DModel, num_layers=1)  # ComfyUI knows it only at its real width
save("diffusion_models/qwen", {key: x.bfloat16() for key, x in qwen.items()})
