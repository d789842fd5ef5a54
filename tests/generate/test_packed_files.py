"""GGUF, int8, nvfp4 and mxfp8 files give the result of the values that their own libraries read, and stay quantised."""

import functools
import http.server
import json
import re
import threading
from unittest import mock

import accelerate
import comfy_kitchen
import diffusers
import gguf
import pytest
import torch
import transformers
from diffusers.loaders import single_file_utils
from safetensors.torch import load_file

from scripts.support import oracle
from seqpar.cli.main import main
from seqpar.families import registry
from seqpar.families.base import LoadConfig
from seqpar.options.declarations import LoadOptions
from seqpar.weights import components, fingerprints, state_dicts
from seqpar.weights.files import WeightFiles
from seqpar.weights.naming import DIFFUSERS_NAMES
from seqpar.weights.quantization import packed, packings, reading
from seqpar_kernels.fused import operators
from tests.generate import families
from tests.generate.packed_files import Type, marker, random_blocks, save_comfy, save_gguf, write
from tests.generate.support import compiling, generate, latents
from tests.generate.weight_files import CALL, PARAMETERS, comfy, lora, save, stock, wans_name, words
from tests.support import wan

FORMATS = {
    "GGUF": save_gguf,
    "int8": functools.partial(save_comfy, format="int8_tensorwise"),
    "turned int8": functools.partial(save_comfy, format="int8_tensorwise", convrot=True, convrot_groupsize=16),
    "nvfp4": functools.partial(save_comfy, format="nvfp4", in_header=True),
    "mxfp8": functools.partial(save_comfy, format="mxfp8"),
}
Q = "blocks.0.self_attn.q"


def path_for(format, folder):
    return folder / ("x.gguf" if format == "GGUF" else "x.safetensors")


def expert(format, folder):
    """(A file of the first expert under Wan's names, what its values differ from the expert's own by)."""
    held = FORMATS[format](path := path_for(format, folder), {wans_name(name): x for name, x in PARAMETERS.items()})
    return path, {name: held[wans_name(name)] - x for name, x in PARAMETERS.items()}


def _run_placed(placement, run, words):
    """How many times a layer was expanded as it ran. CPU ranks ignore the offload flags."""
    expand = packed.PackedLinear.expanded_weight
    with (
        mock.patch.object(LoadConfig, "placement", placement),
        mock.patch.object(packed.PackedLinear, "expanded_weight", autospec=True, side_effect=expand) as spy,
    ):
        run(words)
    return spy.call_count


@pytest.mark.parametrize("format", FORMATS)
def test_an_expert_stays_quantised_under_every_placement_and_with_a_lora(format, on_ranks, tmp_path):
    (path, rounding), (tensors, adapted) = expert(format, tmp_path), lora(comfy)
    flags = "--transformer-weights-path", path, "--lora-path", save(tmp_path / "lora.safetensors", tensors)
    expected = stock({name: x + adapted.get(name, 0) for name, x in rounding.items()}, adapted)
    assert oracle.max_error(stock(adapted), expected) > 1e-3
    assert _run_placed("resident", generate, words(tmp_path, *flags, "--lora-merge-mode=merge")) == 40
    assert oracle.max_error(latents(tmp_path), expected) < 1e-4
    for placement in ("sharded", "parked", "streamed"):
        assert on_ranks(2, _run_placed, placement, generate, words(tmp_path / placement, *flags)) == [40, 40]
        assert oracle.max_error(latents(tmp_path / placement), expected) < 1e-4


@pytest.mark.slow
def test_gguf_compiles_and_is_rounded_again_only_if_asked(tmp_path, capsys):
    path, rounding = expert("GGUF", tmp_path)
    expected = stock(rounding, {})
    assert compiling(
        words(tmp_path, "--transformer-weights-path", path, "--enable-torch-compile", "--quantization=none")
    )
    assert oracle.max_error(latents(tmp_path), expected) < 1e-4
    assert "its blocks stay in Q4_0 and Q5_1 and Q8_0" in (log := capsys.readouterr().out) and "lossy" not in log
    assert not _run_placed(
        "resident", generate, words(tmp_path, "--transformer-weights-path", path, "--quantization=int8")
    )
    assert 1e-4 < oracle.relative_l2(latents(tmp_path), expected) < oracle.relative_l2(stock({}), expected)


READ = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS"


@pytest.mark.parametrize("kind", [*READ.split(), "IQ2_XS"])
def test_each_type_of_gguf_has_the_values_that_its_package_reads(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(packings, "_CHUNK_VALUES", 768)
    writer = gguf.GGUFWriter(tmp_path / "x.gguf", "any")
    writer.add_tensor("weight", data := random_blocks(Type[kind], 4, 512), raw_dtype=Type[kind])
    writer.add_array("comfy.gguf.orig_shape.weight", [16, 128])  # its blocks may span rows
    write(writer)
    files, layer = WeightFiles.locate("vae_path", str(tmp_path)), torch.nn.Linear(128, 16, bias=False)
    layer._keys_to_ignore_on_load_unexpected = None
    if kind not in READ:
        with pytest.raises(ValueError, match=f"weight is in {kind}, which is not read"):
            state_dicts.match(files, files.meta_tensors(), layer, DIFFUSERS_NAMES)
        return
    weight = state_dicts.match(files, files.map_tensors(), layer, DIFFUSERS_NAMES).packed["weight"]
    expected = torch.from_numpy(gguf.dequantize(data, Type[kind])).view(16, 128)
    assert torch.equal(weight.expand((16, 128), torch.float32), expected)


@pytest.mark.parametrize("format", FORMATS)
def test_the_makers_fused_and_swapped_rows_are_taken_apart_without_expanding(format, tmp_path):
    torch.manual_seed(0)
    with accelerate.init_empty_weights():
        sizes = {"num_attention_heads": 3, "attention_head_dim": 32, "axes_dims_rope": (8,) * 4}
        model = diffusers.Flux2Transformer2DModel(num_layers=1, num_single_layers=1, joint_attention_dim=32, **sizes)
    tensors = {
        "double_blocks.0.img_attn.qkv.weight": torch.randn(3 * 96, 96),
        "final_layer.adaLN_modulation.1.weight": torch.randn(2 * 96, 96),
        "single_blocks.0.linear2.weight": torch.randn(96, 384),
    }
    held = FORMATS[format](path := path_for(format, tmp_path), tensors)
    expected = single_file_utils.convert_flux2_transformer_checkpoint_to_diffusers(held)
    files = WeightFiles.locate("vae_path", str(path))
    state, weights = state_dicts.match(files, files.map_tensors(), model, DIFFUSERS_NAMES)
    assert state.keys() == expected.keys() and len(weights) >= 4
    for name, weight in weights.items():
        torch.testing.assert_close(weight.expand(state[name].shape, torch.float32), expected[name], msg=name)


@pytest.fixture
def on_blackwell(monkeypatch):
    """comfy-kitchen's own rounding runs. Its two matmuls need a GPU, so here they multiply the expanded codes."""

    def nvfp4(a, b, scale_a, scale_b, blocks_a, blocks_b, bias, dtype):
        expand = comfy_kitchen.dequantize_nvfp4
        return torch.nn.functional.linear(
            expand(a, scale_a, blocks_a, dtype), expand(b, scale_b, blocks_b, dtype), bias
        )

    def mxfp8(a, b, blocks_a, blocks_b, bias, dtype):
        expand = comfy_kitchen.dequantize_mxfp8
        return torch.nn.functional.linear(expand(a, blocks_a, dtype), expand(b, blocks_b, dtype), bias)

    monkeypatch.setattr(comfy_kitchen, "scaled_mm_nvfp4", nvfp4)
    monkeypatch.setattr(comfy_kitchen, "scaled_mm_mxfp8", mxfp8)
    monkeypatch.setattr(packed, "arch_of", lambda _: 120)
    monkeypatch.setattr(operators, "_passed", set())
    monkeypatch.setattr(operators, "_failed", set())


@pytest.mark.parametrize("format", [*FORMATS][1:])
def test_a_card_that_has_the_matmul_uses_it_unless_told_not_to(format, on_blackwell, tmp_path, capsys):
    path, rounding = expert(format, tmp_path)
    exact = stock(rounding, {})
    errors, matmul = [], packed.PackedLinear.matmul

    def measured(layer, x, gelu):
        error = oracle.relative_l2(found := matmul(layer, x, gelu), layer.with_expanded_weight(x, gelu))
        errors.append(error / layer.packing.matmul_error)
        return found

    with mock.patch.object(packed.PackedLinear, "matmul", measured):
        generate(words(tmp_path, "--transformer-weights-path", path))
    assert "matmuls, which is lossy" in capsys.readouterr().out
    assert len(errors) >= 40 and min(errors) > 0.01 and max(errors) < 1.5
    generate(words(tmp_path, "--transformer-weights-path", path, "--quantization=none"))
    assert oracle.max_error(latents(tmp_path), exact) < 1e-4


@pytest.mark.parametrize(
    "packing", [packings.ScaledInt8(), packings.ScaledInt8(16), packings.Mxfp8(), packings.Nvfp4()]
)
def test_a_matmul_treats_tokens_apart_and_takes_zeros_and_empty_shards(packing, on_blackwell):
    torch.manual_seed(0)
    parts = packing.pack(torch.randn(32, 64))
    parts |= {"pre_quant_scale": torch.rand(64) + 0.5} if packing.name == "nvfp4" else {}
    layer = packed.PackedLinear(packed.PackedWeight(packing, (32, 64), parts), torch.zeros(32), torch.float32, True)
    x = torch.randn(4, 64) * torch.tensor([[0], [1e-3], [1], [1e3]])
    exact = layer.with_expanded_weight(x, gelu=False)
    on_shards = torch.cat([layer(shard) for shard in x.split([2, 0, 2])])
    assert ((on_shards - layer(x)).norm(dim=1) <= 1e-5 * exact.norm(dim=1)).all()
    assert ((layer(x) - exact).norm(dim=1) <= 1.5 * packing.matmul_error * exact.norm(dim=1)).all()


@pytest.mark.parametrize(
    ("format", "key", "tensor", "message"),
    [
        ("int8", f"{Q}.comfy_quant", marker({"format": "convrot_w4a4"}), "is in convrot_w4a4, which is not read"),
        ("int8", f"{Q}.comfy_quant", marker({"convrot": True, "convrot_groupsize": 7}), "convrot_groupsize of 7"),
        ("int8", f"{Q}.comfy_quant", marker([1]), f"the settings of {Q}.weight are damaged"),
        ("int8", f"{Q}.weight_scale", None, "to_q.weight is quantised"),
        ("int8", f"{Q}.pre_quant_scale", torch.ones(64), f"{Q}.pre_quant_scale has no place"),
        ("mxfp8", f"{Q}.weight_scale", torch.ones(64, 2).byte(), "mxfp8 needs (128, 4) bytes"),
        ("nvfp4", f"{Q}.weight_scale_2", torch.ones(2), "must be ()"),
    ],
)
def test_a_tensor_that_cannot_be_applied_is_named(format, key, tensor, message, tmp_path):
    tensors = load_file(expert(format, tmp_path)[0]) | {key: tensor}
    path = save(tmp_path / "changed.safetensors", {name: x for name, x in tensors.items() if x is not None})
    with pytest.raises(ValueError, match=re.escape(message)):
        generate(words(tmp_path, "--transformer-weights-path", path))


def test_a_gguf_file_that_is_cut_short_is_refused_and_another_has_another_fingerprint(tmp_path):
    path, _ = expert("GGUF", tmp_path)
    save_gguf(tmp_path / "other.gguf", {wans_name(name): 2 * x for name, x in PARAMETERS.items()})
    found = {fingerprints.of_weights(WeightFiles.locate("vae_path", str(x))) for x in tmp_path.glob("*.gguf")}
    assert len(found - {"unreadable"}) == 2
    for size in (path.stat().st_size - 100, 200, 0):
        path.write_bytes(path.read_bytes()[:size])
        with pytest.raises(ValueError, match=r"x\.gguf is damaged"):
            generate(words(tmp_path, "--transformer-weights-path", path))


def test_a_gguf_file_on_the_hub_is_checked_from_its_start_before_the_download(hub, tmp_path, monkeypatch):
    hub.repositories["some/gguf"] = tmp_path / "repository"
    tensors = {wans_name(name): x for name, x in PARAMETERS.items()}
    held = save_gguf(tmp_path / "repository/good.gguf", tensors)
    save_gguf(tmp_path / "repository/bad.gguf", tensors | {"stray": torch.ones(3)})

    class Ranges(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            data = (tmp_path / "repository" / self.path[1:]).read_bytes()
            last = int(self.headers["range"].partition("-")[2])
            assert last < len(data) / 2
            self.send_response(206)
            self.send_header("content-range", f"bytes 0-{last}/{len(data)}")
            self.end_headers()
            self.wfile.write(data[: last + 1])

    with http.server.HTTPServer(("127.0.0.1", 0), Ranges) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(
            "huggingface_hub.hf_hub_url", lambda _, name, revision: f"http://127.0.0.1:{server.server_port}/{name}"
        )
        monkeypatch.setattr("seqpar.weights.sources._GGUF_HEADER_BYTES", 20_000)
        with pytest.raises(ValueError, match="stray has no place"):
            generate(words(tmp_path, "--transformer-weights-path=some/gguf/bad.gguf"))
        assert not hub.fetched
        generate(words(tmp_path, "--transformer-weights-path=some/gguf/good.gguf"))
        server.shutdown()
    expected = stock({name: held[wans_name(name)] - x for name, x in PARAMETERS.items()}, {})
    assert oracle.max_error(latents(tmp_path), expected) < 1e-4


def test_the_plan_counts_a_files_own_size(tmp_path, capsys):
    save_gguf(path := tmp_path / "x.gguf", {wans_name(name): x for name, x in PARAMETERS.items()}, kinds=[Type.Q4_0])
    assert reading.cost_of(WeightFiles.locate("vae_path", str(path))).bytes_per_value == pytest.approx(
        18 / 32, abs=0.01
    )
    plan = ["plan", "--num-gpus=1", "--gpu=rtx4080", "--json", "--fast"]
    assert main([*plan, f"--transformer-weights-path={path}", f"--transformer-weights-path-2={path}"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["quantization"] is None and "--quantization" not in found["best"]
    assert 15e9 < found["meshes"][0]["host_memory"] < 20e9


# llama.cpp's names, written apart from the table in the `gguf` package. They are applied in order.
T5_NAMES = {
    **{"shared": "token_embd", "encoder.block": "enc.blk", "encoder.final_layer_norm": "enc.output_norm"},
    **{"layer.0.SelfAttention.relative_attention_bias": "attn_rel_b", "layer.0.SelfAttention.": "attn_"},
    **{"layer.0.layer_norm": "attn_norm", "layer.1.layer_norm": "ffn_norm", "layer.1.DenseReluDense.": "ffn_"},
    **{"wi_0": "gate", "wi_1": "up", "wo": "down"},
}
LLAMA_NAMES = {
    **{"model.": "", "language_": "", "embed_tokens": "token_embd", "layers": "blk", "lm_head": "output"},
    **{"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm", "self_attn.o_proj": "attn_output"},
    **{"self_attn.": "attn_", "mlp.": "ffn_", "_proj": ""},
}
GEMMA_NAMES = {
    **LLAMA_NAMES,
    **{"post_attention_layernorm": "post_attention_norm", "pre_feedforward_layernorm": "ffn_norm"},
    "post_feedforward_layernorm": "post_ffw_norm",
}


def renamed(name, table):
    for ours, theirs in table.items():
        name = name.replace(ours, theirs)
    return "output_norm.weight" if name == "norm.weight" else name


@pytest.mark.parametrize("format", ["GGUF", "nvfp4"])
def test_wans_text_encoder(format, tmp_path):
    pipe = wan.built_in(boundary_ratio=0.9)
    own = dict(pipe.text_encoder.named_parameters())
    keys = {name: renamed(name, T5_NAMES) if format == "GGUF" else name for name in own}
    options = {"architecture": "t5encoder", "vocabulary": 2000} if format == "GGUF" else {}
    held = FORMATS[format](path := path_for(format, tmp_path), {keys[n]: x.detach() for n, x in own.items()}, **options)
    for name, parameter in own.items():
        parameter.data = held[keys[name]]
    expected = pipe(**CALL, generator=torch.manual_seed(7), output_type="latent").frames
    assert _run_placed("resident", generate, words(tmp_path, "--text-encoder-path", path)) >= 6
    assert oracle.max_error(latents(tmp_path), expected) < 1e-4 < oracle.max_error(stock({}), expected)


def _language_model(architecture):
    text = families.LANGUAGE | families.TOKENS | {"hidden_size": 32, "num_hidden_layers": 2, "num_key_value_heads": 1}
    if architecture == "qwen2vl":
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 4]}
        sight = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
        config = transformers.Qwen2_5_VLConfig(text_config=text | {"rope_parameters": rope}, vision_config=sight)
        return transformers.Qwen2_5_VLForConditionalGeneration(config)
    kind = {"llama": "Llama", "qwen3": "Qwen3", "gemma2": "Gemma2"}[architecture]
    return getattr(transformers, f"{kind}Model")(getattr(transformers, f"{kind}Config")(**text, head_dim=16))


def _with_encoder(model, folder, path):
    """The encoder that seqpar loads from `path`, in a checkpoint whose own is `model`."""
    model.save_pretrained(folder / "text_encoder")
    index = {"text_encoder": ["transformers", type(model).__name__], "transformer": ["diffusers", "Any"]}
    (folder / "transformer").mkdir()
    (folder / "transformer/config.json").write_text("{}")
    (folder / "model_index.json").write_text(json.dumps(index))
    checkpoint = registry.locate(str(folder))[0].with_single_files(LoadOptions(text_encoder_path=str(path)))
    components.check(checkpoint, "text_encoder")
    return components.load(checkpoint, "text_encoder")


def _last_state(model):
    return model(torch.arange(2, 11)[None], output_hidden_states=True).hidden_states[-1]


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "qwen2vl", "gemma2"])
@torch.no_grad()
def test_a_language_model_as_llama_cpp_converts_it(architecture, tmp_path):
    torch.manual_seed(0)
    model = _language_model(architecture).eval()
    own = {name: x.normal_(0, 0.3) for name, x in model.named_parameters() if "visual" not in name}
    keys = {name: renamed(name, GEMMA_NAMES if architecture == "gemma2" else LLAMA_NAMES) for name in own}
    shifts = {name: int(architecture == "gemma2" and name.endswith("norm.weight")) for name in own}
    orders = {name: torch.arange(len(x)) for name, x in own.items()}
    for name in own:
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            orders[name] = orders[name].view(-1, 2, 8).transpose(1, 2).flatten()
    tensors = {keys[name]: x[orders[name]] + shifts[name] for name, x in own.items()}
    held = save_gguf(path := tmp_path / "x.gguf", {"output.weight": torch.ones(64, 32)} | tensors, architecture)
    for name, x in own.items():
        x[orders[name]] = held[keys[name]] - shifts[name]

    loaded = _with_encoder(model, tmp_path / "model", path)
    assert sum(isinstance(x, packed.PackedLinear) for x in loaded.modules()) >= 12
    torch.testing.assert_close(_last_state(loaded), _last_state(model))
    if architecture == "qwen2vl":
        with pytest.raises(ValueError, match=r"needs the encoder's model\.visual, which is not in the file"):
            loaded(torch.ones(1, 4).long(), pixel_values=torch.ones(4, 1176), image_grid_thw=torch.tensor([[1, 2, 2]]))


@torch.no_grad()
def test_qwens_encoder_under_its_published_names(tmp_path):
    model = _language_model("qwen2vl").eval()
    names = {"model.language_model.": "model.", "model.visual.": "visual."}
    path = save(tmp_path / "x.safetensors", {renamed(name, names): x for name, x in model.state_dict().items()})
    torch.testing.assert_close(_last_state(_with_encoder(model, tmp_path / "model", path)), _last_state(model))
