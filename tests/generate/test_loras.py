"""LoRAs in every naming equal stock diffusers on merged weights, and what is not understood is refused by name."""

import itertools
import json
import re
import shlex

import peft
import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline

from scripts.support import oracle
from seqpar.cli.main import parse
from seqpar.families.wan.checkpoints import BUILT_IN
from seqpar.weights import edits
from seqpar.weights.loras.unmerged import UnmergedLoras
from tests.generate.support import generate, latents, output
from tests.generate.weight_files import CALL, LAYERS, PARAMETERS, comfy, lora, save, scaled, stock, words
from tests.support import wan

KOHYA = {"down": "lora_down.weight", "up": "lora_up.weight"}
NAMINGS = {
    "diffusers": lambda: lora(lambda ours, _: f"transformer.{ours}"),
    "diffusers, with alpha": lambda: lora(lambda ours, _: f"transformer.{ours}", alpha=1.0),
    "diffusers, bare": lambda: lora(lambda ours, _: ours),
    "Wan, bare": lambda: lora(lambda _, theirs: theirs, **KOHYA),
    "ComfyUI": lambda: lora(comfy, **KOHYA, alpha=8),
    "musubi": lambda: lora(lambda _, theirs: f"lora_unet_{theirs.replace('.', '_')}", **KOHYA, alpha=1.0),
    "Kohya": lambda: lora(lambda ours, _: f"lora_transformer_{ours.replace('.', '_')}", **KOHYA, alpha=2.0),
    "DiffSynth": lambda: lora(lambda _, theirs: f"pipe.dit.{theirs}", "lora_A.default.weight", "lora_B.default.weight"),
}


@pytest.fixture
def equals(on_ranks, tmp_path):
    """On one rank, and on two with sharded weights."""

    def check(expected, *flags):
        generate(words(tmp_path / "one", *flags))
        on_ranks(2, generate, words(tmp_path / "two", *flags, "--use-fsdp-inference"))
        assert max(oracle.max_error(latents(tmp_path / name), expected) for name in ("one", "two")) < 1e-4

    return check


def test_these_loras_matter():
    assert oracle.max_error(stock(lora(comfy, alpha=1.0)[1]), stock({})) > 1e-2


@pytest.mark.parametrize("naming", NAMINGS)
def test_namings(naming, equals, tmp_path):
    tensors, deltas = NAMINGS[naming]()
    equals(stock(deltas), "--lora-path", save(tmp_path / "my lora.safetensors", tensors))


@pytest.mark.parametrize("writer", ["peft", "diffusers"])
def test_alpha_in_a_config(writer, equals, tmp_path):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4, lora_alpha=1, alpha_pattern={"attn1.to_q": 3}, rank_pattern={"to_v": 2}, init_lora_weights=False,
        target_modules=["to_q", "to_v", "proj_out"], use_rslora=writer == "peft", lora_bias=True,
    )  # fmt: skip
    model = peft.get_peft_model(wan.built_in().transformer, config)
    if writer == "peft":
        model.save_pretrained(tmp_path / "lora")
    else:
        layers = {key.removeprefix("base_model.model."): x for key, x in peft.get_peft_model_state_dict(model).items()}
        WanPipeline.save_lora_weights(tmp_path / "lora", layers, transformer_lora_adapter_metadata=config.to_dict())
    merged = model.merge_and_unload().state_dict()
    equals(stock({name: merged[name] - x for name, x in PARAMETERS.items()}), "--lora-path", tmp_path / "lora")


@pytest.mark.parametrize("mode", ["dynamic", "merge"])
def test_lightx2vs_file_with_whole_changes_and_wan21s_layers(mode, equals, tmp_path, capsys):
    tensors, deltas = lora(comfy, **KOHYA)
    for key, name in {
        "blocks.1.diff_m": "blocks.1.scale_shift_table",
        "blocks.2.modulation.diff": "blocks.2.scale_shift_table",
        "head.diff_m": "scale_shift_table",
        "blocks.1.self_attn.norm_q.diff": "blocks.1.attn1.norm_q.weight",
        "blocks.1.norm3.diff": "blocks.1.norm2.weight",
        "blocks.1.norm3.diff_b": "blocks.1.norm2.bias",
        "blocks.0.self_attn.q.diff_b": "blocks.0.attn1.to_q.bias",
        "head.head.diff": "proj_out.weight",
    }.items():
        tensors[f"diffusion_model.{key}"] = change = torch.randn_like(PARAMETERS[name]) / 20
        deltas[name] = deltas.get(name, 0) + change
    for key in (
        "blocks.0.cross_attn.k_img.lora_down.weight",
        "blocks.0.cross_attn.norm_k_img.diff",
        "img_emb.proj.0.diff",
    ):
        tensors[f"diffusion_model.{key}"] = torch.ones(4)
    flags = "--lora-path", save(tmp_path / "x.safetensors", tensors), "--lora-scale=0.5", f"--lora-merge-mode={mode}"
    equals(stock(scaled(deltas, 0.5)), *flags)
    assert "skipped 3 tensors for layers that only Wan2.1 has" in capsys.readouterr().out


def test_loras_stack_each_at_its_scale_and_each_expert_has_its_list(equals, tmp_path):
    (a, first), (b, second) = lora(comfy), lora(comfy, seed=1)
    a, b = save(tmp_path / "a.safetensors", a), save(tmp_path / "b.safetensors", b)
    both = {name: 0.5 * first[name] - second[name] for name in first}
    stack = "--lora-path", a, "--lora-scale=0.5", "--lora-path", b, "--lora-scale=-1"
    equals(stock(both, scaled(second, 2)), *stack, "--lora-path-2", b, "--lora-scale-2=2")
    generate(words(tmp_path, "--lora-path-2", b, "--lora-scale=2"))
    assert oracle.max_error(latents(tmp_path), stock({}, scaled(second, 2))) < 1e-4
    with pytest.raises(ValueError, match="one for each"):
        generate(words(tmp_path, *stack, "--lora-scale=3"))


def test_apart_from_16_bit_weights_a_small_change_survives_and_merged_it_is_rounded():
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(256, 256, bias=False).bfloat16(), torch.randn(64, 256)
    weight, down, up = layer.weight.detach().float(), torch.randn(4, 256), torch.randn(256, 4)
    change = edits.LowRankDelta(down, up, 0.01 * weight.std() / (up @ down).std())
    errors = []
    for merge in (False, True):
        model, changes = torch.nn.Sequential(layer), {"0.weight": edits.ParameterEdit(low_rank=[change])}
        model._no_split_modules = model._keep_in_fp32_modules = None
        if merge:
            edits.merge(model, changes, torch.device("cpu"))
            model.bfloat16()
        else:
            UnmergedLoras({model: changes}, "resident", torch.device("cpu"), False)
        expected = x @ (up @ down * change.factor).T
        errors.append(((model.float()(x) - x @ weight.T - expected).norm() / expected.norm()).item())
        layer.bfloat16()
    assert errors[0] < 0.01 and errors[1] > 0.1


def test_only_the_named_files_of_a_repository_are_fetched(hub, tmp_path):
    hub.repositories["some/loras"] = folder = tmp_path / "repository"
    deltas = {}
    for seed, name in enumerate(("v1/high", "v1/low", "v2/high")):
        tensors, deltas[name] = lora(comfy, seed=seed)
        save(folder / f"{name}.safetensors", tensors)
    with pytest.raises(ValueError, match=r"holds 3 weights files.*v1/high.safetensors"):
        generate(words(tmp_path, "--lora-path=some/loras"))
    assert not hub.fetched
    named = "--lora-path=some/loras", "--lora-weight-name=v1/high.safetensors"
    generate(words(tmp_path, *named, "--lora-path-2=some/loras/v1/low.safetensors"))
    assert sorted(hub.fetched) == ["v1/high.safetensors", "v1/low.safetensors"]
    assert oracle.max_error(latents(tmp_path), stock(deltas["v1/high"], deltas["v1/low"])) < 1e-4


Q = f"diffusion_model.{LAYERS['blocks.0.attn1.to_q']}"


@pytest.mark.parametrize(
    ("key", "tensor", "reason"),
    [
        (f"{Q}.dora_scale", torch.ones(63), "does not fit"),
        (f"{Q}.lora_mid.weight", torch.ones(2, 2), "no part of a LoRA"),
        (f"{Q}.lokr_w1", torch.ones(2, 2), "two kinds"),
        ("diffusion_model.blocks.2.self_attn.q.lokr_w1", torch.ones(2, 2), "other half"),
        ("diffusion_model.blocks.2.self_attn.q.hada_w2_a", torch.ones(64, 2), "other half"),
        ("diffusion_model.blocks.2.self_attn.q.dora_scale", torch.ones(64), "no low-rank pair"),
        (f"{Q}.weight", torch.ones(64, 64), "--transformer-weights-path"),
        (f"{Q}.lora_B.weight", None, "other half"),
        (f"{Q}.lora_B.weight", torch.ones(64, 7), "do not fit"),
        (f"{Q}.lora_B.weight", torch.ones(64, 2, dtype=torch.int8), "quantised"),
        (f"{Q}.lora_B.other.weight", torch.ones(64, 2), "same place"),
        (f"{Q}.alpha", torch.ones(2), "one number"),
        (f"{Q}.diff", torch.ones(64, 32), "blocks.0.attn1.to_q.weight is"),
        ("diffusion_model.blocks.2.self_attn.q.alpha", torch.ones(()), "no low-rank pair"),
        ("diffusion_model.blocks.4.self_attn.q.diff_b", torch.ones(64), "lacks"),
        ("lora_te_encoder_block_9_layer_0_SelfAttention_q.lora_down.weight", torch.ones(2, 32), "model lacks"),
        ("lora_te_encoder_block_0_layer_0_SelfAttention_q.lora_down.weight", torch.ones(2, 32), "other half"),
    ],
)
def test_a_tensor_that_cannot_be_applied_is_named_before_the_download(key, tensor, reason, hub, tmp_path):
    hub.repositories["some/lora"] = tmp_path / "repository"
    tensors = {name: x for name, x in (lora(comfy)[0] | {key: tensor}).items() if x is not None}
    save(tmp_path / "repository/x.safetensors", tensors)
    with pytest.raises(ValueError, match=re.escape(reason)) as refusal:
        generate(words(tmp_path, "--lora-path=some/lora"))
    assert key.removesuffix(".lora_B.weight") in str(refusal.value) and not hub.fetched


def test_a_lora_that_changes_nothing_or_assumes_other_weights_is_refused(tmp_path):
    path = save(tmp_path / "x.safetensors", {"img_emb.proj.0.diff": torch.ones(4)})
    with pytest.raises(ValueError, match="none of its tensors"):
        generate(words(tmp_path, "--lora-path", path))
    save(path, lora(comfy)[0], lora_adapter_metadata=json.dumps({"init_lora_weights": "pissa"}))
    with pytest.raises(ValueError, match="pissa"):
        generate(words(tmp_path, "--lora-path", path))


def test_the_manuals_four_step_command_equals_stock_diffusers_with_that_schedule(hub, tmp_path):
    block = (wan.ROOT / "docs/generate.md").read_text().split("## Four steps")[1].split("```")[1]
    given = shlex.split(block.replace("\\\n", " "))[3:]
    flags = dict(zip(given[::2], given[1::2]))
    recipe = parse(["generate", *given])
    hub.repositories["lightx2v/Wan2.2-Distill-Loras"] = tmp_path / "repository"
    pipe = wan.built_in(boundary_ratio=0.9, scheduler=FlowMatchEulerDiscreteScheduler(shift=5.0))
    for seed, (path, expert) in enumerate(
        {recipe.base_lora_path[0]: pipe.transformer, recipe.base_lora_path_2[0]: pipe.transformer_2}.items()
    ):
        tensors, deltas = lora(comfy, **KOHYA, seed=seed)
        save(tmp_path / "repository" / path.rpartition("/")[2], tensors)
        for name, delta in deltas.items():
            expert.get_parameter(name).data = expert.get_parameter(name) + delta
    set_timesteps = pipe.scheduler.set_timesteps
    pipe.scheduler.set_timesteps = lambda _, device: set_timesteps(sigmas=[1, 0.75, 0.5, 0.25], device=device)
    call = CALL | {"prompt": flags["--prompt"], "num_inference_steps": 4}
    expected = pipe(**call, generator=torch.manual_seed(7), output_type="latent").frames
    assert pipe.scheduler.timesteps.tolist() == pytest.approx([1000, 937.5, 833.33, 625], abs=0.01)

    for of_the_real_model in ("--num-gpus", "--image-path"):
        del flags[of_the_real_model]
    sizes = "--height=48", "--width=48", "--num-frames=5", "--seed=7"
    generate(["generate", *itertools.chain(*flags.items()), f"--model-path={BUILT_IN}", *sizes, *output(tmp_path)])
    assert oracle.max_error(latents(tmp_path), expected) < 1e-4


def test_a_lora_that_holds_nan_is_refused_before_any_step(tmp_path, monkeypatch):
    tensors, _ = lora(comfy)
    tensors[key := min(tensors)][0] = torch.nan
    monkeypatch.setattr("seqpar.generate.batches.running.run_all", None)
    with pytest.raises(ValueError, match=f"{key} holds NaN"):
        generate(words(tmp_path, "--lora-path", save(tmp_path / "a.safetensors", tensors)))


def renamed_peft_folder(folder, config):
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return save(folder / "my style.safetensors", lora(lambda ours, _: f"base_model.model.{ours}")[0])


def test_a_renamed_peft_file_keeps_its_config_and_numbers_may_be_text(equals, tmp_path):
    path = renamed_peft_folder(tmp_path, {"lora_alpha": "8", "use_rslora": "false"})
    equals(stock(lora(comfy, alpha=8.0)[1]), "--lora-path", path)


@pytest.mark.parametrize("config", [{"lora_alpha": None}, {"lora_alpha": torch.nan}, {"alpha_pattern": {"*.to_q": 4}}])
def test_a_peft_config_that_makes_no_sense_is_refused_by_its_key(config, tmp_path):
    with pytest.raises(ValueError, match=f"PEFT config has .* in {next(iter(config))}"):
        generate(words(tmp_path, "--lora-path", renamed_peft_folder(tmp_path, config)))
