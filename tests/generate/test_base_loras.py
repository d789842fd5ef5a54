"""A recipe's LoRAs are part of the model: others add to them, and they are merged where that loses nothing."""

import json
import shutil
from unittest import mock

import pytest
import torch
import yaml

from scripts.support import oracle
from seqpar.cli import flags
from seqpar.cli.main import parse
from seqpar.generate import prepare
from seqpar.options.declarations import LoadOptions
from seqpar.weights.denoisers import Denoisers
from seqpar.weights.loras.layers import LoraLayer
from tests.generate.support import generate, latents
from tests.generate.test_expert_files import expert_file
from tests.generate.weight_files import PARAMETERS, comfy, lora, save, stock, words
from tests.support.wan import PROMPT

NAMES = ("high", "low", "style")


@pytest.fixture
def changes(tmp_path, monkeypatch):
    """A recipe and three LoRAs in the working folder. Returns a function from their strengths to what they add."""
    monkeypatch.chdir(tmp_path)
    deltas = {}
    for seed, name in enumerate(NAMES):
        tensors, deltas[name] = lora(comfy, seed=seed)
        save(tmp_path / f"{name}.safetensors", tensors)
    shutil.copy("high.safetensors", "copy.safetensors")
    recipe = {"base_lora_path": "high.safetensors", "base_lora_path_2": "low.safetensors"}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return lambda **scales: {key: sum(x * deltas[name][key] for name, x in scales.items()) for key in deltas["high"]}


def paths(option, *names):
    return [f"--{option}={name}.safetensors" for name in names]


@pytest.mark.parametrize("mode", ["auto", "merge"])
@pytest.mark.parametrize(
    ("added", "first", "second"),
    [
        ([], {"high": 1}, {"low": 1}),
        ([*paths("lora-path", "style"), "--lora-scale=0.5"], {"high": 1, "style": 0.5}, {"low": 1, "style": 0.5}),
        (paths("lora-path-2", "style"), {"high": 1}, {"low": 1, "style": 1}),
        (paths("lora-path", "copy", "style"), {"high": 1, "style": 1}, {"low": 1, "style": 1}),
        (
            [*paths("lora-path", "high", "style"), *paths("lora-path-2", "low", "style")],
            {"high": 1, "style": 1},
            {"low": 1, "style": 1},
        ),
        ([*paths("lora-path", "high"), "--lora-scale=1.5"], {"high": 1.5}, {"low": 1}),
        (paths("lora-path-2", "high"), {"high": 1}, {"low": 1, "high": 1}),
    ],
)
def test_added_loras_stack_on_a_recipes_and_one_named_again_counts_once(changes, added, first, second, mode, tmp_path):
    generate(words(tmp_path, "--config=recipe.yaml", *added, f"--lora-merge-mode={mode}"))
    assert oracle.max_error(latents(tmp_path), stock(changes(**first), changes(**second))) < 1e-4


@pytest.mark.parametrize("mode", ["auto", "merge"])
def test_a_requests_loras_replace_and_scale_only_the_added_ones(changes, mode, tmp_path):
    lines = [({"lora_path": []}, 1, 0), ({"lora_path": "style.safetensors"}, 1, 1)]
    lines += [({"lora_path": "high.safetensors", "lora_scale": 2}, 2, 0)]
    lines += [({}, 1, 1), ({"lora_scale": 0.5}, 1, 0.5)] if mode == "auto" else [({}, 1, 0)]
    requests = (line | {"prompt": PROMPT, "output_file_name": f"{n}.mp4"} for n, (line, *_) in enumerate(lines))
    (tmp_path / "lines.jsonl").write_text("\n".join(map(json.dumps, requests)))
    command = [word for word in words(tmp_path) if not word.startswith(("--prompt=", "--output-file-name"))]
    command += paths("lora-path", "high", "style") if mode == "auto" else ["--lora-merge-mode=merge"]
    generate([*command, "--config=recipe.yaml", "--prompt-path=lines.jsonl"])
    for number, (_, high, style) in enumerate(lines):
        expected = stock(changes(high=high, style=style), changes(low=1, style=style))
        assert oracle.max_error(latents(tmp_path, number), expected) < 1e-4


def test_a_result_names_its_base_loras_and_is_made_again_from_them(changes, tmp_path):
    generate(words(tmp_path, "--config=recipe.yaml", "--quantization=int8", *paths("lora-path", "style")))
    again = ["generate", "--device=cpu", "--config=out.mp4", "--save-latents", "--output-path=again"]
    again += ["--output-file-name=out.mp4", *paths("lora-path", "style")]
    with pytest.raises(ValueError, match=r"--base-lora-path \('high.safetensors'\), --base-lora-path-2"):
        generate(again)
    generate([*again, *paths("base-lora-path", "high"), *paths("base-lora-path-2", "low")])
    assert torch.equal(latents(tmp_path / "again"), latents(tmp_path))


def test_a_batch_that_had_the_recipes_files_as_plain_loras_resumes(changes, tmp_path, capsys, monkeypatch):
    command = words(tmp_path, "--resume")
    generate([*command, *paths("lora-path", "high"), *paths("lora-path-2", "low")])
    generate([*command, "--config=recipe.yaml"])
    assert "1 of 1 results are there already" in capsys.readouterr().out


def loaded(*arguments):
    """The first expert, as a GPU would hold it, in bfloat16."""
    options = flags.read(parse(["generate", "--device=cpu", *arguments]), LoadOptions)
    config, cpu = prepare.configure(options), torch.device("cpu")
    denoisers = Denoisers(config.checkpoint, options, config.loras, "resident", cpu, torch.bfloat16, mock.Mock())
    denoisers.update(None, "resident")
    return denoisers.models["transformer"]


@pytest.mark.parametrize("name", ["fp8", "int8"])
@pytest.mark.parametrize(
    "given", [paths("base-lora-path", "small"), [*paths("lora-path", "small"), "--lora-merge-mode=merge"]]
)
def test_a_merge_rounds_the_float32_sum_once(name, given, changes, tmp_path):
    key, (tensors, _) = "blocks.3.ffn.net.2", expert_file("diffusers' names, bf16")
    weight = tensors[f"{key}.weight"].float()
    change = 1e-3 * weight.std() * torch.randn(weight.shape)
    save(tmp_path / "small.safetensors", {f"{key}.diff": change})
    expert = f"--transformer-weights-path={save(tmp_path / 'expert.safetensors', tensors)}"
    layer = loaded(f"--quantization={name}", expert, *given).get_submodule(key)
    assert torch.equal(layer.qweight.float(), layer.quantize(weight + change)[0].float())
    assert not torch.equal(layer.qweight.float(), layer.quantize((weight + change).bfloat16().float())[0].float())


@pytest.mark.parametrize(
    ("arguments", "is_merged"),
    [
        ([], False),
        (["--quantization=fp8"], True),
        (["--quantization=fp8", "--lora-merge-mode=dynamic"], False),
        (["--quantization=fp8", "--transformer-weights-path=fp8.safetensors"], False),
        (["--quantization=fp8", "--transformer-weights-path=fp8.safetensors", "--lora-merge-mode=merge"], False),
    ],
)
def test_a_recipes_lora_is_merged_only_into_weights_that_seqpar_rounds_itself(arguments, is_merged, changes, tmp_path):
    save(tmp_path / "fp8.safetensors", expert_file("ComfyUI's scaled fp8", PARAMETERS)[0])
    expert = loaded("--config=recipe.yaml", *arguments)
    assert any(isinstance(module, LoraLayer) for module in expert.modules()) != is_merged


@pytest.mark.parametrize("task", ["i2v", "t2v"])
def test_a_shipped_recipe_keeps_both_its_loras_beside_a_style(task):
    options = flags.read(parse(["generate", f"--config=wan2.2-{task}-4-steps", "--lora-path=style"]), LoadOptions)
    (high,), (low,) = options.base_lora_path, options.base_lora_path_2
    assert f"{task}_A14b_high" in high and f"{task}_A14b_low" in low and task.upper() in options.model_path
    assert options.lora_path == ("style",)
