"""LoKr, LoHa and DoRA as their own libraries train them, and a LoRA's parts for text encoders and connectors."""

import json
import logging

import diffusers
import lycoris
import peft
import pytest
import torch
from torch import nn

from scripts import pipeline_matrix, pipeline_zoo
from scripts.support import oracle
from seqpar.weights import edits
from seqpar.weights.loras.unmerged import UnmergedLoras
from tests.generate.support import generate, latents, output
from tests.generate.weight_files import CALL, PARAMETERS, save, scaled, stock, words
from tests.support import wan

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")
LYCORIS = {
    "LoKr": {"algo": "lokr", "factor": 4, "full_matrix": True},
    "LoKr of low rank": {"algo": "lokr", "factor": 8, "decompose_both": True},
    "LoHa": {"algo": "loha"},
    "DoRA": {"algo": "lora", "dora_wd": True},
    "DoRA by columns": {"algo": "lora", "dora_wd": True, "wd_on_output": False},
    "LoKr with DoRA": {"algo": "lokr", "factor": 4, "dora_wd": True},
    "LoHa with DoRA": {"algo": "loha", "dora_wd": True, "wd_on_output": False},
}
PEFT = {
    "LoKr": lambda **common: peft.LoKrConfig(r=8, alpha=3, rank_pattern={"to_v": 2}, **common),
    "LoHa": lambda **common: peft.LoHaConfig(r=2, alpha=3, alpha_pattern={"to_v": 1}, **common),
    "DoRA": lambda **common: peft.LoraConfig(r=2, lora_alpha=3, use_dora=True, **common),
}


def train(parameters):
    torch.manual_seed(0)
    for parameter in parameters:
        parameter.data += torch.randn_like(parameter) / 10


def changes_of(model):
    return {name: x - PARAMETERS[name] for name, x in model.state_dict().items()}


def first_expert_only(path, folder):
    """A DoRA's change depends on the weights that it is given to, and the two experts' differ."""
    nothing = save(folder / "nothing.safetensors", {"head.head.diff_b": torch.zeros_like(PARAMETERS["proj_out.bias"])})
    return "--lora-path", path, "--lora-path-2", nothing


@pytest.mark.parametrize("kind", LYCORIS)
def test_lycoris_files_merged_and_beside_sharded_weights(kind, on_ranks, tmp_path):
    """The oracle is the network as it runs in training. LyCORIS's own merging applies alpha twice to LoHa and LoKr."""
    logging.getLogger("LyCORIS").setLevel(logging.ERROR)
    pipe = wan.built_in(boundary_ratio=0.9)
    network = lycoris.create_lycoris(pipe.transformer, linear_dim=2, linear_alpha=1, **LYCORIS[kind])
    network.apply_to()
    train(network.parameters())
    expected = pipe(**CALL, generator=torch.manual_seed(7), output_type="latent").frames
    assert len(network.loras) > 40 and oracle.max_error(expected, stock({})) > 1e-2
    flags = first_expert_only(save(tmp_path / "x.safetensors", network.state_dict()), tmp_path)
    generate(words(tmp_path / "merged", *flags, "--lora-merge-mode=merge"))
    on_ranks(2, generate, words(tmp_path / "beside", *flags, "--use-fsdp-inference"))
    assert max(oracle.max_error(latents(tmp_path / name), expected) for name in ("merged", "beside")) < 1e-4


@pytest.mark.parametrize("kind", PEFT)
def test_peft_folders_at_half_strength(kind, tmp_path):
    model = peft.get_peft_model(wan.built_in().transformer, PEFT[kind](target_modules=["to_q", "to_v", "proj_out"]))
    train(x for x in model.parameters() if x.requires_grad)
    model.save_pretrained(tmp_path / "adapter")
    expected = stock(scaled(changes_of(model.merge_and_unload()), 0.5), {})
    generate(words(tmp_path, *first_expert_only(tmp_path / "adapter", tmp_path), "--lora-scale=0.5"))
    assert oracle.max_error(latents(tmp_path), expected) < 1e-4 < 1e-3 < oracle.max_error(expected, stock({}))


@pytest.mark.parametrize("layer", [nn.Linear(6, 4), nn.Conv1d(3, 4, 2)])
@torch.no_grad()
def test_all_kinds_of_change_add_up_on_one_layer(layer):
    torch.manual_seed(0)
    pair = edits.LowRankDelta(torch.randn(2, 6), torch.randn(4, 2), 0.5)
    kronecker = edits.KroneckerDelta(torch.randn(2, 2), (torch.randn(3, 3),), 2.0, range(1, 5), torch.randn(1, 6))
    edit = edits.ParameterEdit(
        dense=[edits.DenseDelta(torch.randn_like(layer.weight), 0.5)],
        low_rank=[pair],
        factored=[kronecker, edits.HadamardDelta(pair, pair._replace(factor=1.0))],
        gains=[torch.randn(4, 1), torch.randn(1, 6), torch.randn(4, 1)],
    )
    model, x = nn.Sequential(layer), torch.randn(2, 3, 6)
    model._no_split_modules, before = None, model(x)
    expected = torch.func.functional_call(layer, {"weight": edits.edited(layer.weight, edit, CPU)}, x)
    loras = UnmergedLoras({model: {"0.weight": edit}}, "resident", CPU, False)
    torch.testing.assert_close(model(x), expected)
    loras.remove()
    assert torch.equal(model(x), before)


def adapted(pipe, layers, scale=1.0):
    """Add a LoRA to the pipeline's weights, and return its tensors. `layers` maps a key's start to a layer's path."""
    torch.manual_seed(1)
    tensors = {}
    for key, path in layers.items():
        part, _, inside = path.partition(".")
        weight = getattr(pipe, part).get_submodule(inside).weight
        down, up = torch.randn(2, weight.shape[1]) / 2, torch.randn(len(weight), 2) / 2
        weight.data = weight + scale * up @ down / 2
        tensors |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up, f"{key}.alpha": torch.tensor(1.0)}
    return tensors


def batch_of(lines, folder, kind="mp4"):
    text = (json.dumps(x | {"prompt": wan.PROMPT, "output_file_name": f"{n}.{kind}"}) for n, x in enumerate(lines))
    (folder / "lines.jsonl").write_text("\n".join(text))
    return f"--prompt-path={folder / 'lines.jsonl'}"


def test_wans_text_encoder_has_each_requests_own_lora(on_ranks, tmp_path):
    layers = {"lora_te_encoder_block_0_layer_0_SelfAttention_v": "text_encoder.encoder.block.0.layer.0.SelfAttention.v"}
    expected = []
    for scale in (1, 0, 0.5):
        tensors = adapted(pipe := wan.built_in(boundary_ratio=0.9), layers, scale)
        expected.append(pipe(**CALL, generator=torch.manual_seed(7), output_type="latent").frames)
    flags = [word for word in words(tmp_path / "out") if not word.startswith(("--prompt=", "--output-file-name"))]
    batch = batch_of([{}, {"lora_path": []}, {"lora_scale": 0.5}], tmp_path)
    on_ranks(2, generate, [*flags, batch, f"--lora-path={save(tmp_path / 'x.safetensors', tensors)}"])
    assert oracle.max_error(expected[0], expected[1]) > 1e-2
    assert all(oracle.max_error(latents(tmp_path / "out", n), x) < 1e-4 for n, x in enumerate(expected))


T5_LAYER = "encoder.block.0.layer.1.DenseReluDense.wo"
OTHER_PARTS = {
    "FluxPipeline": {
        "lora_te1_text_model_encoder_layers_0_mlp_fc2": "text_encoder.encoder.layers.0.mlp.fc2",
        "text_encoder.text_model.encoder.layers.0.self_attn.v_proj": "text_encoder.encoder.layers.0.self_attn.v_proj",
        "text_encoders.clip_l.transformer.text_model.encoder.layers.0.mlp.fc1": "text_encoder.encoder.layers.0.mlp.fc1",
        f"lora_te3_{T5_LAYER.replace('.', '_')}": f"text_encoder_2.{T5_LAYER}",
        "lora_unet_final_layer_linear": "transformer.proj_out",
    },
    "StableDiffusion3Pipeline": {  # its first two encoders have the same layers
        "lora_te2_text_model_encoder_layers_0_mlp_fc2": "text_encoder_2.text_model.encoder.layers.0.mlp.fc2",
        "lora_te1_text_projection": "text_encoder.text_projection",
    },
    "LTX2Pipeline": {
        "text_embedding_projection.aggregate_embed": "connectors.text_proj_in",
        "diffusion_model.video_embeddings_connector.transformer_1d_blocks.0.attn1.to_v": (
            "connectors.video_connector.transformer_blocks.0.attn1.to_v"
        ),
        "diffusion_model.patchify_proj": "transformer.proj_in",
    },
}


@pytest.mark.parametrize("name", OTHER_PARTS)
def test_a_lora_with_other_parts_equals_the_changed_model_and_leaves_no_trace(name, tmp_path):
    model = pipeline_zoo.save(name, tmp_path / "model")
    pipe = diffusers.DiffusionPipeline.from_pretrained(model)
    path = save(tmp_path / "x.safetensors", adapted(pipe, OTHER_PARTS[name]))
    pipe.save_pretrained(tmp_path / "changed")
    call = {key: x for key, x in pipeline_zoo.SETUPS[name].call.items() if key != "prompt"}
    kind = "mp4" if "LTX" in name else "png"

    def run(model, folder, *lines):
        flags = [word for word in output(tmp_path / folder) if "file-name" not in word]
        flags += [f"--model-path={model}", batch_of(lines, tmp_path, kind), "--seed=1"]
        generate(["generate", *flags, *pipeline_matrix.flags_for(call, tmp_path)])
        return [latents(tmp_path / folder, n) for n in range(len(lines))]

    before, found, after = run(model, "batch", {}, {"lora_path": str(path)}, {})
    (expected,) = run(tmp_path / "changed", "expected", {})
    assert torch.equal(before, after) and oracle.max_error(found, expected) < 1e-4 < oracle.max_error(before, expected)
