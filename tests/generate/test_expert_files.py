"""Experts in one file, and the rule for every weights file: each tensor is applied, or the run stops and names it."""

import re
import shutil

import diffusers
import numpy as np
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers, convert_wan_vae_to_diffusers
from safetensors.torch import load_file

from scripts.support import oracle
from seqpar import diffusers_private
from seqpar.families import registry
from seqpar.families.wan.checkpoints import BUILT_IN
from seqpar.families.wan.names import vae_naming
from seqpar.weights import components
from tests.generate.support import generate, latents
from tests.generate.weight_files import PARAMETERS, comfy, lora, save, stock, wans_name, words
from tests.support import wan


def sixteen_bits(dtype):
    return lambda key, weight: ({key: weight.to(dtype)}, weight.to(dtype).float())


def fp8(scale_name, dims, extra):
    def store(key, weight):
        if weight.ndim != 2:
            return {key: weight}, weight
        scale, layer = weight.abs().amax(dims, keepdim=dims == (1,)) / 448, key.removesuffix(".weight")
        data = (weight / scale).to(torch.float8_e4m3fn)
        others = {f"{layer}.{name}": x.clone() for name, x in extra.items()}
        return {key: data, f"{layer}.{scale_name}": scale} | others, data.float() * scale

    return store


# (a parameter's key, what is stored for it and what that means, the file's markers)
LAYOUTS = {
    "diffusers' names, bf16": (str, sixteen_bits(torch.bfloat16), {}),
    "Wan's names, fp16": (wans_name, sixteen_bits(torch.float16), {}),
    "ComfyUI's scaled fp8": (
        lambda name: f"model.diffusion_model.{wans_name(name)}",
        fp8("scale_weight", (0, 1), {"scale_input": torch.ones(())}),
        {"model.diffusion_model.scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)},
    ),
    "ComfyUI's newer fp8": (wans_name, fp8("weight_scale", (0, 1), {"comfy_quant": torch.ones(9).byte()}), {}),
    "fp8 by row, diffusers' names": (str, fp8("weight_scale", (1,), {}), {}),
}


def expert_file(layout, base=PARAMETERS, seed=0):
    """(the tensors of a changed copy of `base`, what they differ from it by)."""
    torch.manual_seed(seed)
    key, store, markers = LAYOUTS[layout]
    tensors, deltas = dict(markers), {}
    for name, weight in base.items():
        stored, meant = store(key(name), weight + torch.randn_like(weight) / 50)
        tensors, deltas[name] = tensors | stored, meant - weight
    return tensors, deltas


def test_the_tests_own_names_are_wans():
    converted = convert_wan_transformer_to_diffusers({wans_name(name): x for name, x in PARAMETERS.items()})
    assert converted.keys() == PARAMETERS.keys() and all(converted[name] is x for name, x in PARAMETERS.items())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_with_a_lora_on_one_rank_and_sharded_on_two(layout, on_ranks, tmp_path):
    (high, first), (tensors, adapted) = expert_file(layout), lora(comfy)
    low, second = expert_file(layout, wan.built_in().transformer_2.state_dict(), seed=1)
    flags = [
        *("--transformer-weights-path", save(tmp_path / "high.safetensors", high)),
        *("--transformer-weights-path-2", save(tmp_path / "low.safetensors", low)),
        *("--lora-path", save(tmp_path / "lora.safetensors", tensors)),
    ]
    generate(words(tmp_path / "one", *flags))
    on_ranks(2, generate, words(tmp_path / "two", *flags, "--use-fsdp-inference"))
    expected = stock(*({name: x + adapted.get(name, 0) for name, x in own.items()} for own in (first, second)))
    assert max(oracle.max_error(latents(tmp_path / name), expected) for name in ("one", "two")) < 1e-4


def test_an_expert_that_is_replaced_is_not_downloaded(hub, tmp_path):
    hub.repositories["some/model"] = BUILT_IN
    tensors, deltas = expert_file("Wan's names, fp16")
    path = save(tmp_path / "high.safetensors", tensors)
    generate(words(tmp_path, "--model-path=some/model", "--transformer-weights-path", path))
    assert {name.split("/")[0] for name in hub.weights} == {"transformer_2", "text_encoder", "vae"}
    assert oracle.max_error(latents(tmp_path), stock(deltas, {})) < 1e-4


Q = "blocks.0.self_attn.q"


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        (f"{Q}.bias", None, "blocks.0.attn1.to_q.bias is missing"),
        (f"{Q}.weight_scale", None, f"{Q}.weight is in fp8, but lacks its scale"),
        (f"{Q}.weight_scale", torch.ones(2, 2), f"{Q}.weight_scale is (2, 2)"),
        (f"{Q}.weight_scale_2", torch.ones(()), f"{Q}.weight_scale_2 has no place"),
        (f"{Q}.weight", torch.ones(64, 32).byte(), f"{Q}.weight is quantised"),
        ("blocks.0.attn1.to_q.bias", torch.ones(64), "same place"),
        ("blocks.0.cross_attn.k_img.weight", torch.ones(64, 64), "k_img.weight has no place"),
        ("patch_embedding.weight", torch.ones(64, 36, 1, 2, 2), "patch_embedding.weight is (64, 36, 1, 2, 2)"),
    ],
)
def test_an_experts_tensor_that_cannot_be_applied_is_named(key, tensor, message, tmp_path):
    tensors = {name: x for name, x in (expert_file("ComfyUI's newer fp8")[0] | {key: tensor}).items() if x is not None}
    with pytest.raises(ValueError, match=re.escape(message)):
        generate(words(tmp_path, "--transformer-weights-path", save(tmp_path / "x.safetensors", tensors)))


@pytest.mark.parametrize("fault", ["missing", "extra", "reshaped", "cut short", "absent"])
@pytest.mark.parametrize("component", ["text_encoder", "vae", "transformer_2"])
def test_a_fault_in_any_component_is_named_before_the_download(component, fault, hub, tmp_path):
    hub.repositories["some/model"] = shutil.copytree(BUILT_IN, tmp_path / "repository")
    (path,) = (tmp_path / "repository" / component).glob("*.safetensors")
    tensors = {key: x.clone() for key, x in load_file(path).items()}
    key = sorted(tensors)[3]
    if fault in ("missing", "extra", "reshaped"):
        moved = tensors.pop(key) if fault != "extra" else torch.ones(1)
        key = "stray.weight" if fault == "extra" else key
        save(path, tensors | ({} if fault == "missing" else {key: moved.flatten()[:1]}))
    else:
        key = path.name
        path.unlink() if fault == "absent" else path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=re.escape(key)) as refusal:
        generate(words(tmp_path, "--model-path=some/model"))
    assert component in str(refusal.value) and not hub.weights


@pytest.mark.parametrize("file", ["tokenizer/tokenizer.json", "scheduler/scheduler_config.json"])
def test_a_small_file_that_is_missing_is_named_before_the_download(file, hub, tmp_path):
    hub.repositories["some/model"] = shutil.copytree(BUILT_IN, tmp_path / "repository")
    (tmp_path / "repository" / file).unlink()
    with pytest.raises(ValueError, match=file.partition("/")[2]):
        generate(words(tmp_path, "--model-path=some/model"))
    assert not hub.weights


def test_tied_copies_and_keys_that_the_class_ignores_are_allowed(tmp_path):
    folder = shutil.copytree(BUILT_IN, tmp_path / "model")
    for component, key, like in (
        ("text_encoder", "encoder.embed_tokens.weight", "shared.weight"),
        ("transformer", "blocks.0.attn2.norm_added_q.weight", "blocks.0.attn2.norm_q.weight"),
    ):
        (path,) = (folder / component).glob("*.safetensors")
        tensors = {key: x.clone() for key, x in load_file(path).items()}
        save(path, tensors | {key: tensors[like].clone()}, format="pt")
    generate(words(tmp_path, "--model-path", folder))
    assert oracle.max_error(latents(tmp_path), stock({})) < 1e-4


def test_the_built_in_model_is_whole_though_a_run_does_not_check_it():
    checkpoint = registry.locate(None)[0]
    assert all(components.check(checkpoint, name) for name in filter(checkpoint.has_weights, checkpoint.components))


def test_an_early_releases_names_for_a_vaes_attention_are_known():
    tensors = {"encoder.mid_block.attentions.0.query.weight": torch.ones(1)}
    diffusers_private.rename_old_keys(diffusers.AutoencoderKL(), tensors)
    assert list(tensors) == ["encoder.mid_block.attentions.0.to_q.weight"]


@pytest.mark.parametrize(
    ("flag", "given", "files", "advice"),
    [
        ("--model-path", "", ["high_noise_model/config.json"], "A14B-Diffusers"),
        ("--model-path", "", ["Wan2.2_VAE.pth"], "A14B-Diffusers"),
        ("--model-path", "x.safetensors", ["x.safetensors"], "--transformer-weights-path"),
        ("--model-path", "x.gguf", ["x.gguf"], "--transformer-weights-path"),
        ("--model-path", "", ["HighNoise/x.gguf"], "GGUF file goes in --transformer-weights-path"),
        ("--transformer-weights-path", "x.gguf", ["x.gguf"], "is not a GGUF file"),
        ("--transformer-weights-path", "", ["HighNoise/x.gguf"], "HighNoise/x.gguf is damaged"),
    ],
)
def test_other_layouts_are_told_what_to_pass(flag, given, files, advice, tmp_path):
    for name in files:
        (tmp_path / "model" / name).parent.mkdir(parents=True)
        (tmp_path / "model" / name).write_text("{}")
    with pytest.raises(ValueError, match=advice):
        generate(words(tmp_path, flag, tmp_path / "model" / given))


def test_the_makers_names_for_the_vae_are_those_that_diffusers_converts():
    with torch.device("meta"):
        vae = diffusers.AutoencoderKLWan()
    ours, rename = vae.state_dict(), vae_naming(vae.config).original_name
    converted = convert_wan_vae_to_diffusers({rename(name): x for name, x in ours.items()})
    assert converted.keys() == ours.keys() and all(converted[name] is x for name, x in ours.items())


def test_with_comfyuis_files_for_every_part_no_weights_are_downloaded(hub, tmp_path):
    hub.repositories["some/model"], pipe = BUILT_IN, wan.built_in()
    rename, encoder = vae_naming(pipe.vae.config).original_name, pipe.text_encoder.state_dict()
    del encoder["encoder.embed_tokens.weight"]
    files = {
        "transformer-weights-path": {wans_name(name): x for name, x in pipe.transformer.state_dict().items()},
        "transformer-weights-path-2": {wans_name(name): x for name, x in pipe.transformer_2.state_dict().items()},
        "vae-path": {rename(name): x for name, x in pipe.vae.state_dict().items()},
        "text-encoder-path": encoder | {"spiece_model": torch.ones(9).byte()},
    }
    flags = [f"--{flag}={save(tmp_path / f'{flag}.safetensors', tensors)}" for flag, tensors in files.items()]
    generate(words(tmp_path / "given", "--model-path=some/model", *flags))
    generate(words(tmp_path / "plain"))
    assert not [name for name in hub.fetched if name.endswith(".safetensors")]
    assert np.array_equal(*(wan.frames(tmp_path / name / "out.mp4") for name in ("given", "plain")))
