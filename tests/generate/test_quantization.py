"""Linear layers in 8 bits: each layer, the fused block around them, and `generate` on any mesh and placement."""

import sys
from unittest import mock

import pytest
import torch
from diffusers import WanTransformer3DModel

import seqpar
from scripts import bench_block, bench_linear_error
from scripts.model_zoo import randomise
from scripts.support import oracle
from seqpar.families.base import LoadConfig
from seqpar.weights import quantization
from seqpar.weights.loras.layers import LoraLayer
from seqpar.weights.quantization import QUANTIZATIONS, Fp8Linear, Int8Linear
from seqpar_kernels.fused import linear as linear_ops
from seqpar_kernels.fused import operators
from tests.generate.support import compiling, generate, latents
from tests.generate.weight_files import comfy, lora, save, scaled, stock, words
from tests.gpu.inside.recording import Launches
from tests.support import models
from tests.support.ranks import mesh_of

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="2.11's fp8 product has no row scales on CPU")
each_format = pytest.mark.parametrize("name", QUANTIZATIONS)


def quantized(name, layer, uses_matmul=True):
    return QUANTIZATIONS[name](layer.weight, layer.bias, torch.float32, uses_matmul)


def _placed(placement, words):
    """CPU ranks ignore the offload flags."""
    with mock.patch.object(LoadConfig, "placement", placement):
        generate(words)


def _with_matmuls(has_them, run, *arguments):
    """The inputs are rounded by the plain operations, since Triton's interpreter would take minutes."""
    with (
        mock.patch.object(quantization.RoundedLinear, "matmul_works", lambda *_: has_them),
        mock.patch.object(linear_ops, "fused_round_to_fp8", linear_ops.round_to_fp8),
    ):
        return run(*arguments)


@each_format
def test_rounded_weights_give_one_result_on_one_rank_and_on_two_sharded_or_streamed(name, on_ranks, tmp_path, capsys):
    tensors, deltas = lora(comfy)
    flags = f"--quantization={name}", "--lora-path", save(tmp_path / "x.safetensors", tensors)
    exact = stock(deltas)
    _with_matmuls(False, generate, words(tmp_path, *flags))
    log = capsys.readouterr().out
    assert f"lossy: --quantization {name}" in log and f"no working {name} matmul" in log
    assert 1e-3 * exact.norm() < (latents(tmp_path) - exact).norm() < (stock({}) - exact).norm() / 2
    for placement, mesh in {"resident": "--ring-degree=2", "sharded": "--tp-size=1", "streamed": "--tp-size=1"}.items():
        on_ranks(2, _with_matmuls, False, _placed, placement, words(tmp_path / placement, *flags, mesh))
        assert oracle.max_error(latents(tmp_path / placement), latents(tmp_path)) < 1e-4


@each_format
def test_products_with_sharded_streamed_and_compiled_blocks(name, on_ranks, tmp_path):
    """Each product is within the format's error, the LoRA is applied, and placing and compiling change nothing.

    A last bit, which differs by CPU and by a product's shape, can change an input's code, and later layers amplify
    that: noise of 1e-6 moves the latents' error between 0.6 and 1.1. So accuracy is checked on each layer's own input,
    only runs of the same shapes are compared, and the LoRA is strong enough to move the latents by 6.
    """
    tensors, deltas = lora(comfy)
    flags = f"--quantization={name}", "--lora-path", save(tmp_path / "x.safetensors", tensors), "--lora-scale=3"
    exact, errors, matmul = stock(scaled(deltas, 3)), [], QUANTIZATIONS[name].matmul

    def measured(layer, x, gelu):
        with_exact_inputs = torch.nn.functional.linear(x, layer.expanded_weight(), layer.bias)
        errors.append(oracle.relative_l2(found := matmul(layer, x, gelu), with_exact_inputs))
        return found

    with mock.patch.object(QUANTIZATIONS[name], "matmul", measured):
        _with_matmuls(True, generate, words(tmp_path / "one", *flags))
    assert min(errors) > 1e-4 and max(errors) < {"fp8": 2**-4, "int8": 2**-6}[name]

    on_ranks(2, _with_matmuls, True, generate, words(tmp_path / "eager", *flags))
    on_ranks(2, _with_matmuls, True, _placed, "streamed", words(tmp_path / "streamed", *flags))
    two = words(tmp_path / "compiled", *flags, "--enable-torch-compile", "--use-fsdp-inference")
    assert all(on_ranks(2, _with_matmuls, True, compiling, two))
    for run in ("streamed", "compiled"):
        assert oracle.max_error(latents(tmp_path / run), latents(tmp_path / "eager")) < 1e-4
    loras_effect = (stock({}) - exact).norm()
    assert all((latents(tmp_path / run) - exact).norm() < loras_effect / 2 for run in ("one", "compiled"))


@each_format
@torch.no_grad()
def test_a_product_treats_tokens_apart_and_takes_rows_of_zeros_and_empty_shards(name):
    torch.manual_seed(0)
    linear, x = torch.nn.Linear(16, 16), torch.randn(4, 16) * torch.tensor([[0], [1e-3], [1], [1e3]])
    linear.weight[0] = 0
    exact, layer = linear(x), quantized(name, linear)
    for row in range(4):  # among other tokens, in a product of the same shape, a token gives the same bits
        others = 50 * torch.randn(4, 16)
        others[row] = x[row]
        assert torch.equal(layer(others)[row], layer(x)[row])
    on_shards = torch.cat([layer(shard) for shard in x.split([2, 0, 2])])  # another shape may sum in another order
    assert ((on_shards - layer(x)).norm(dim=1) <= 16 * torch.finfo(torch.float32).eps * exact.norm(dim=1)).all()
    errors = (layer(x) - exact).norm(dim=1) / exact.norm(dim=1)
    least, most = {"fp8": (0.005, 0.06), "int8": (0.001, 0.015)}[name]
    assert errors[0] == 0 and least < errors[3] < most


@each_format
@pytest.mark.parametrize("uses_matmul", [True, False])
@torch.no_grad()
def test_a_layer_compiles_into_one_graph(name, uses_matmul):
    torch._dynamo.reset()
    layer, x = quantized(name, torch.nn.Linear(16, 32), uses_matmul), torch.randn(1, 5, 16)
    assert torch.allclose(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x), atol=1e-6)


@pytest.mark.parametrize("fault", [None, "raises", "turns otherwise"])
def test_a_matmul_that_fails_its_check_is_not_used(fault, monkeypatch, caplog):
    import comfy_kitchen

    monkeypatch.setattr(operators, "_passed", set())
    monkeypatch.setattr(operators, "_failed", set())
    right = comfy_kitchen.int8_linear
    if fault == "raises":
        monkeypatch.setattr(comfy_kitchen, "int8_linear", mock.Mock(side_effect=RuntimeError("the driver is too old")))
    elif fault is not None:
        monkeypatch.setattr(
            comfy_kitchen, "int8_linear", lambda *args, **rest: right(*args, **rest | {"convrot": False})
        )
    assert Int8Linear.matmul_works(torch.device("cpu"), torch.float32) == (fault is None)
    assert ("int8 matmul kernel failed its check" in caplog.text) == (fault is not None)


def test_int8_without_its_extra_is_refused_by_name(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "comfy_kitchen", None)
    with pytest.raises(ValueError, match="`int8` extra"):
        generate(words(tmp_path, "--quantization=int8"))


def small_wan(name, with_lora):
    """Returns the model and its inputs."""
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "text_dim": 8, "ffn_dim": 48, "num_layers": 1}
    model = randomise(WanTransformer3DModel(in_channels=2, out_channels=2, **sizes)).eval().requires_grad_(False)
    torch.manual_seed(0)
    for path, linear in quantization.eligible_layers(model.blocks).items():
        layer = quantized(name, linear)
        if with_lora:
            layer = LoraLayer(layer, torch.randn(2, linear.in_features) / 9, torch.randn(linear.out_features, 2) / 9)
        model.blocks.set_submodule(path, layer)
    return model, (torch.randn(2, 2, 1, 6, 10), torch.tensor([500.0, 300.0]), torch.randn(2, 3, 8))


@pytest.mark.parametrize(
    ("change", "roundings"),
    [
        (None, {"round_to_fp8": 4, "layer_norm_modulate_fp8": 1, "residual_norm_fp8": 2}),
        ("a LoRA", {"round_to_fp8": 7}),
        ("a hook on the attention", {"round_to_fp8": 5, "residual_norm_fp8": 2}),
        ("a hook on k", {"round_to_fp8": 6, "residual_norm_fp8": 2}),
    ],
)
@pytest.mark.exhaustive
@pytest.mark.core
@torch.no_grad()
def test_the_fused_block_rounds_each_of_its_seven_inputs_once(change, roundings):
    model, inputs = small_wan("fp8", with_lora=change == "a LoRA")
    model.to(device := "cuda" if torch.cuda.is_available() else "cpu")
    inputs, attention = [x.to(device) for x in inputs], model.blocks[0].attn1
    if change is not None and "hook" in change:
        hooked = attention.to_k if change.endswith("k") else attention
        hooked.register_forward_pre_hook(lambda _, args: (2 * args[0], *args[1:]))
    expected = model(*inputs).sample
    seqpar.parallelize(model, seqpar.init(), fuse_norms=True)
    with Launches(device) as launches:
        found = model(*inputs).sample
    names = [name for name, _ in launches.seen if name.endswith("_fp8")]
    assert {name: names.count(name) for name in names} == roundings
    assert oracle.relative_l2(found, expected) < Fp8Linear.matmul_error / 4  # a last bit can change a code


@torch.no_grad()
def _followed(name, with_lora, fuse_norms):
    model, inputs = small_wan(name, with_lora)
    expected = model(*inputs).sample
    handle = seqpar.parallelize(model, mesh_of(), follow=True, fuse_norms=fuse_norms)
    assert oracle.relative_l2(model(*inputs).sample, expected) < QUANTIZATIONS[name].matmul_error / 4
    return models.gathers(handle)


@each_format
@pytest.mark.parametrize(("with_lora", "fuse_norms"), [(False, True), (True, False)])
def test_a_followed_model_keeps_its_layers_on_shards(name, with_lora, fuse_norms, on_ranks):
    for gathers in on_ranks(2, _followed, name, with_lora, fuse_norms):
        assert [gather.partition(":")[0] for gather in gathers] == ["the model"]  # as it unpatchifies its output


@pytest.mark.slow
def test_the_real_size_block_with_fp8_and_the_recipes_lora_is_within_its_counts():
    count = bench_block.count("fp8", "recipe")
    assert count.launches["fp8_linear"] == 10 and count.launches.total() <= 45 and count.moved_bytes <= 4.5e9


@pytest.mark.slow
def test_on_pretrained_weights_int8_errs_by_a_hundredth_and_a_small_change_survives_a_merge():
    try:
        errors = bench_linear_error.measure("int8", bench_linear_error.picture(None))
    except OSError as error:
        pytest.skip(f"DINOv2 cannot be downloaded: {error}")
    assert errors.layer <= 0.01 and errors.surviving >= 0.98
