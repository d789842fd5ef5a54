"""A LoRA over every layer, in each trainer's spelling, does what adding it to the makers' weights does.

The oracle is diffusers' converter for whole checkpoints, which seqpar does not use for LoRAs.
"""

import functools
import types
from typing import NamedTuple

import accelerate
import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils

from seqpar.families.wan.names import KEY_NAMING
from seqpar.weights import edits
from seqpar.weights.files import WeightFiles
from seqpar.weights.loras import layouts, reading
from seqpar.weights.loras.lists import Lora
from seqpar.weights.naming import DIFFUSERS_NAMES
from tests.generate.weight_files import save, wans_name

CPU = torch.device("cpu")
ONE_EACH = {"num_layers": 1, "num_single_layers": 1}
# Each has its real widths, on which the converters rely, and one block of each kind. Qwen-Image has diffusers' names.
MODELS = {
    "wan": ("WanTransformer3DModel", {"num_layers": 1}, "wan_transformer"),
    "flux": ("FluxTransformer2DModel", ONE_EACH | {"guidance_embeds": True}, "flux_transformer_checkpoint"),
    "flux2": ("Flux2Transformer2DModel", ONE_EACH, "flux2_transformer_checkpoint"),
    "qwen_image": ("QwenImageTransformer2DModel", {"num_layers": 1}, None),
    "z_image": ("ZImageTransformer2DModel", {"n_layers": 1, "n_refiner_layers": 1}, "z_image_transformer_checkpoint"),
    "hunyuan_video": (
        "HunyuanVideoTransformer3DModel",
        ONE_EACH | {"num_refiner_layers": 1},
        "hunyuan_video_transformer",
    ),
    "ltx2": ("LTX2VideoTransformer3DModel", {"num_layers": 1}, "ltx2_transformer"),
}


class Spelling(NamedTuple):
    has_makers_names: bool
    prefix: str  # after one that ends in an underscore, the layer's name has underscores too
    down: str = "lora_A.weight"
    up: str = "lora_B.weight"
    alpha: float | None = None


KOHYA = "lora_down.weight", "lora_up.weight", 0.5
SPELLINGS = {
    "the makers'": Spelling(True, ""),
    "ComfyUI, ai-toolkit and diffusion-pipe": Spelling(True, "diffusion_model."),
    "ComfyUI's extraction": Spelling(True, "diffusion_model.", *KOHYA),
    "Kohya and musubi": Spelling(True, "lora_unet_", *KOHYA),
    "DiffSynth": Spelling(True, "", "lora_A.default.weight", "lora_B.default.weight"),
    "diffusers and ai-toolkit": Spelling(False, "transformer."),
    "PEFT": Spelling(False, "base_model.model."),
    "OneTrainer": Spelling(False, "lora_transformer_", *KOHYA),
    "OneTrainer with dots": Spelling(False, "transformer.", *KOHYA),
    "SimpleTuner's LyCORIS": Spelling(False, "lycoris_", *KOHYA),
}
# How ComfyUI renames HunyuanVideo's layers as it loads them.
HUNYUAN_IN_COMFYUI = {
    **{f"{layer}.mlp.0": f"{layer}.in_layer" for layer in ("t_embedder", "time_in", "guidance_in")},
    **{f"{layer}.mlp.2": f"{layer}.out_layer" for layer in ("t_embedder", "time_in", "guidance_in")},
    **{"c_embedder.linear_1": "c_embedder.in_layer", "c_embedder.linear_2": "c_embedder.out_layer"},
    **{"_attn_qkv": "_attn.qkv", "_attn_proj": "_attn.proj", "mlp.fc1": "mlp.0", "mlp.fc2": "mlp.2"},
    **{"_mod.linear": "_mod.lin", "modulation.linear": "modulation.lin"},
}


class Lenient(dict):
    """A checkpoint without the norms, which these LoRAs do not change."""

    def pop(self, key, *default):
        return super().pop(key, *default or [torch.zeros(2)])


@functools.cache
def weights_of(family):
    class_name, config, _ = MODELS[family]
    with accelerate.init_empty_weights():
        model = getattr(diffusers, class_name)(**config)
    return {name: x for name, x in model.state_dict().items() if x.ndim > 1 and name.endswith(".weight")}


def shapes_of(family, has_makers_names):
    """Each layer's outputs and inputs. The makers' names are seqpar's, and the converter fails on a wrong one."""
    weights = weights_of(family)
    layers = {(name.removesuffix(".weight"),): name.removesuffix(".weight") for name in weights}
    if has_makers_names and family == "wan":
        layers = {ours: wans_name(name) for ours, name in layers.items()}
    elif has_makers_names:
        for name, target in reversed(layouts.makers_layers(MODELS[family][0], weights).items()):
            layers = {ours: x for ours, x in layers.items() if ours[0] not in target} | {tuple(target): name}
    parts = {name: [weights[f"{x}.weight"] for x in ours] for ours, name in layers.items()}
    return {name: (sum(map(len, each)), each[0][0].numel()) for name, each in parts.items()}


def converted(family, changes):
    """Changes to the makers' layers, as diffusers' converter moves them."""
    tensors = Lenient({f"{name}.weight": x for name, x in changes.items()})
    if family in ("flux", "hunyuan_video"):
        tensors |= {f"{name}.bias": torch.zeros(len(x)) for name, x in changes.items()}
    name = MODELS[family][2]
    return tensors if name is None else getattr(single_file_utils, f"convert_{name}_to_diffusers")(tensors)


def read(family, tensors, folder, parameters=None, weight_of=None):
    checkpoint = types.SimpleNamespace(index={"t": ["diffusers", MODELS[family][0]]}, pipeline_name=None)
    checkpoint.naming = lambda _: KEY_NAMING if family == "wan" else DIFFUSERS_NAMES
    lora = Lora(WeightFiles.locate("lora_path", str(save(folder / "lora.safetensors", tensors))), 1.0, "")
    return reading.read(checkpoint, "t", [lora], parameters or weights_of(family), weight_of=weight_of).edits


@pytest.mark.parametrize("trainer", SPELLINGS)
@pytest.mark.parametrize("family", MODELS)
def test_a_lora_on_every_layer(family, trainer, tmp_path):
    """Each layer's change is compared through its product with one random input."""
    torch.manual_seed(0)
    spelling, tensors, changes, probe = SPELLINGS[trainer], {}, {}, torch.randn(2**16, 1) / 50
    for name, (outputs, inputs) in shapes_of(family, spelling.has_makers_names).items():
        layer = name
        for theirs, comfyuis in HUNYUAN_IN_COMFYUI.items() if trainer == "ComfyUI's extraction" else ():
            layer = layer.replace(theirs, comfyuis) if family == "hunyuan_video" else layer
        stem = spelling.prefix + (layer.replace(".", "_") if spelling.prefix.endswith("_") else layer)
        down, up = torch.randn(2, inputs), torch.randn(outputs, 2)
        tensors |= {f"{stem}.{spelling.down}": down, f"{stem}.{spelling.up}": up}
        tensors |= {} if spelling.alpha is None else {f"{stem}.alpha": torch.tensor(spelling.alpha)}
        changes[name] = up @ (down @ probe[:inputs]) * (1 if spelling.alpha is None else spelling.alpha / 2)
    expected = converted(family, changes) if spelling.has_makers_names else converted("qwen_image", changes)
    found = read(family, tensors, tmp_path)
    assert found.keys() == weights_of(family).keys()
    for name, edit in found.items():
        down, up = edit.low_rank_pair(CPU)
        torch.testing.assert_close(up @ (down @ probe[: down.shape[1]]), expected[name], msg=name)


def _kronecker(rows):
    left, first, second = torch.randn(4, 2), torch.randn(rows // 4, 3), torch.randn(3, 8)
    tensors = {"lokr_w1": left, "lokr_w2_a": first, "lokr_w2_b": second, "alpha": torch.tensor(1.5)}
    return tensors, torch.kron(left, first @ second) / 2


def _hadamard(rows):
    tensors = {
        f"hada_w{n}_{half}": torch.randn(shape) for n in "12" for half, shape in (("a", (rows, 2)), ("b", (2, 16)))
    }
    return tensors, (tensors["hada_w1_a"] @ tensors["hada_w1_b"]) * (tensors["hada_w2_a"] @ tensors["hada_w2_b"])


def _low_rank(rows):
    down, up = torch.randn(2, 16), torch.randn(rows, 2)
    return {"lora_down.weight": down, "lora_up.weight": up}, up @ down


@pytest.mark.parametrize("norm_over", [None, 0, 1])
@pytest.mark.parametrize("adapter", [_low_rank, _kronecker, _hadamard])
def test_each_kind_of_adapter_on_fused_and_swapped_layers(adapter, norm_over, tmp_path):
    torch.manual_seed(0)
    makers = {
        "double_blocks.0.img_attn.qkv": torch.randn(48, 16),
        "final_layer.adaLN_modulation.1": torch.randn(32, 16),
    }
    tensors, changed = {}, {}
    for layer, weight in makers.items():
        own, delta = adapter(len(weight))
        changed[layer] = weight + delta
        if norm_over is not None:
            norms = changed[layer].norm(dim=norm_over, keepdim=True)
            own["dora_scale"] = torch.rand_like(norms) + 1
            changed[layer] *= own["dora_scale"] / norms
        tensors |= {f"diffusion_model.{layer}.{role}": x for role, x in own.items()}
    weights, expected = converted("flux2", makers), converted("flux2", changed)
    found = read("flux2", tensors, tmp_path, weights, weights.get)
    assert len(found) == 4
    for name, edit in found.items():
        torch.testing.assert_close(edits.edited(weights[name], edit, CPU), expected[name], msg=name)
