"""Quantised files and each kind of LoRA on GPUs, with everything offloaded, against the same files on CPU."""

import pytest
import torch
from safetensors.torch import load_file

import seqpar
from scripts.support import oracle
from tests.generate.packed_files import save_comfy, save_gguf
from tests.generate.weight_files import CALL, PARAMETERS, save, wans_name
from tests.support import wan

OFFLOADED = {"dit_layerwise_offload": True, "text_encoder_cpu_offload": True}


def mixed_lora(path):
    torch.manual_seed(0)
    outputs, inputs = wan.built_in().text_encoder.encoder.block[0].layer[0].SelfAttention.v.weight.shape
    shapes = {
        "blocks.0.self_attn.q": {"lokr_w1": (4, 4), "lokr_w2": (16, 16)},
        "blocks.1.self_attn.o": {f"hada_w{n}_{half}": x for n in "12" for half, x in (("a", (64, 2)), ("b", (2, 64)))},
        "blocks.2.cross_attn.v": {"lora_down.weight": (2, 64), "lora_up.weight": (64, 2), "dora_scale": (64, 1)},
        "lora_te_encoder_block_0_layer_0_SelfAttention_v": {"lora_A": (2, inputs), "lora_B": (outputs, 2)},
    }
    return save(path, {f"{key}.{role}": torch.rand(x) / 2 for key, each in shapes.items() for role, x in each.items()})


@pytest.mark.parametrize("format", ["GGUF", "int8_tensorwise", "nvfp4"])
def test_a_quantised_expert_and_encoder_with_loras_that_change(format, tmp_path):
    paths = [tmp_path / f"{name}.{'gguf' if format == 'GGUF' else 'safetensors'}" for name in ("expert", "encoder")]
    encoder = {name: x.detach() for name, x in wan.built_in().text_encoder.named_parameters()}
    for path, tensors in zip(paths, ({wans_name(name): x for name, x in PARAMETERS.items()}, encoder)):
        save_gguf(path, tensors) if format == "GGUF" else save_comfy(path, tensors, format)
    files = {"transformer_weights_path": paths[0], "text_encoder_path": paths[1], "output_path": tmp_path}
    results = []
    for options in ({"device": "cpu"}, OFFLOADED):
        with seqpar.Generator(**files, **options) as model:
            for lora in ([], mixed_lora(tmp_path / "lora.safetensors")):
                path = model.generate(**CALL, seed=7, save_latents=True, lora_path=lora).path
                results.append(load_file(path.with_suffix(".latents.safetensors"))["latents"])
    plain, adapted, *on_the_gpu = results
    assert all(
        oracle.relative_l2(found, expected) < oracle.relative_l2(plain, adapted) / 3
        for found, expected in zip(on_the_gpu, (plain, adapted))
    )
