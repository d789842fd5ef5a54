"""The lossy speed-ups give one result on every mesh and placement, and are named in the log."""

import contextlib
import io
import re
from unittest import mock

import diffusers
import numpy as np
import pytest
import torch

import seqpar
from seqpar.families.base import LoadConfig
from seqpar.families.wan.runner import WanRunner
from seqpar.weights import fp8
from seqpar_kernels.fused.operators import KernelWithFallback
from tests.generate.support import compiling, generate, latents, output
from tests.generate.weight_files import comfy, lora, save, scaled, stock, words
from tests.support import oracle, wan

with_row_scales = pytest.mark.skipif(torch.__version__ < "2.13", reason="2.11's fp8 product has no row scales on CPU")


def _placed(placement, words):
    """CPU ranks ignore the offload flags."""
    with mock.patch.object(LoadConfig, "placement", placement):
        generate(words)


def _as_on_hopper(run, *arguments):
    with mock.patch.object(fp8, "has_fp8_matmul", lambda _: True):
        return run(*arguments)


@pytest.fixture
def adapted(tmp_path):
    """(the flags for fp8 with a LoRA, the exact latents, how far the LoRA moves them)."""
    tensors, deltas = lora(comfy)
    flags = "--quantization=fp8", "--lora-path", save(tmp_path / "x.safetensors", tensors)
    return flags, (exact := stock(deltas)), (stock({}) - exact).norm()


def test_fp8_weights_give_one_result_on_one_rank_and_on_two_sharded_or_streamed(adapted, on_ranks, tmp_path, capsys):
    flags, exact, loras_effect = adapted
    generate(words(tmp_path, *flags))
    assert "lossy: --quantization fp8" in capsys.readouterr().out
    assert 1e-3 * exact.norm() < (latents(tmp_path) - exact).norm() < loras_effect / 2
    for placement, mesh in {
        "resident": "--ring-degree=2",
        "sharded": "--ring-degree=1",
        "streamed": "--tp-size=1",
    }.items():
        on_ranks(2, _placed, placement, words(tmp_path / placement, *flags, mesh))
        assert oracle.max_error(latents(tmp_path / placement), latents(tmp_path)) < 1e-4


@with_row_scales
def test_fp8_products_with_sharded_and_compiled_blocks(on_ranks, tmp_path):
    """Each product is within fp8's error, the LoRA is applied, and sharding and compiling change nothing.

    A last bit, which differs by CPU and by a product's shape, can change an input's fp8 code, and later layers amplify
    that: noise of 1e-6 moves the latents' error between 0.6 and 1.1. So accuracy is checked on each layer's own input,
    only runs of the same shapes are compared, and the LoRA is strong enough to move the latents by 6.
    """
    tensors, deltas = lora(comfy)
    flags = "--quantization=fp8", "--lora-path", save(tmp_path / "x.safetensors", tensors), "--lora-scale=3"
    exact, errors, forward = stock(scaled(deltas, 3)), [], fp8.Fp8Linear.forward

    def measured(layer, x):
        with_exact_inputs = torch.nn.functional.linear(x, layer.qweight.float() * layer.scale, layer.bias)
        errors.append(oracle.relative_l2(found := forward(layer, x), with_exact_inputs))
        return found

    with mock.patch.object(fp8.Fp8Linear, "forward", measured):
        _as_on_hopper(generate, words(tmp_path / "one", *flags))
    assert min(errors) > 1e-4 and max(errors) < 2**-4  # e4m3 rounds a value by at most that share

    on_ranks(2, _as_on_hopper, generate, words(tmp_path / "eager", *flags))
    two = words(tmp_path / "compiled", *flags, "--enable-torch-compile", "--use-fsdp-inference")
    assert all(on_ranks(2, _as_on_hopper, compiling, two))
    assert oracle.max_error(latents(tmp_path / "compiled"), latents(tmp_path / "eager")) < 1e-4
    loras_effect = (stock({}) - exact).norm()
    assert all((latents(tmp_path / run) - exact).norm() < loras_effect / 2 for run in ("one", "compiled"))


@with_row_scales
def test_an_fp8_product_treats_tokens_apart_and_takes_rows_of_zeros():
    torch.manual_seed(0)
    block, x = (
        torch.nn.Sequential(torch.nn.Linear(16, 16)),
        torch.randn(4, 16) * torch.tensor([[0], [1e-3], [1], [1e3]]),
    )
    block[0].weight.data[0] = 0
    exact = block(x)
    fp8.quantise(block)
    for row in range(4):  # among other tokens, in a product of the same shape, a token gives the same bits
        others = 50 * torch.randn(4, 16)
        others[row] = x[row]
        assert torch.equal(block(others)[row], block(x)[row])
    on_shards = torch.cat([block(shard) for shard in x.chunk(2)])  # another shape may sum in another order
    assert ((on_shards - block(x)).norm(dim=1) <= 16 * torch.finfo(torch.float32).eps * exact.norm(dim=1)).all()
    errors = (block(x) - exact).norm(dim=1) / exact.norm(dim=1)
    assert errors[0] == 0 and 0.005 < errors[3] < 0.06


@pytest.mark.parametrize("quantise_inputs", [pytest.param(True, marks=with_row_scales), False])
@torch.no_grad()
def test_an_fp8_layer_compiles_into_one_graph(quantise_inputs):
    block, x = torch.nn.Sequential(torch.nn.Linear(16, 32)), torch.randn(1, 5, 16)
    fp8.quantise(block, quantise_inputs)
    assert torch.allclose(torch.compile(block, backend="aot_eager", fullgraph=True)(x), block(x), atol=1e-6)


def _logged(words):
    with contextlib.redirect_stdout(io.StringIO()) as log:
        generate(words)
    return log.getvalue()


def test_the_step_cache_skips_the_same_steps_on_any_mesh_as_stock_diffusers(on_ranks, tmp_path):
    call = {"prompt": wan.PROMPT, "height": 48, "width": 48, "num_frames": 5, "num_inference_steps": 10}
    pipe, passes = wan.built_in(), []
    for expert in (pipe.transformer, pipe.transformer_2):
        expert.enable_cache(diffusers.FirstBlockCacheConfig(0.2))
        expert.register_forward_pre_hook(lambda *_: passes.append("skipped"))
        expert.blocks[-1].ffn.register_forward_hook(lambda *_: passes.__setitem__(-1, "computed"))
    expected = pipe(**call, guidance_scale=3, generator=torch.manual_seed(7), output_type="latent").frames
    skipped = [[step for step, x in enumerate(passes[half::2], 1) if x == "skipped"] for half in (0, 1)]
    assert all(2 <= len(steps) <= 7 for steps in skipped)

    words = ["generate", *wan.flags(call), *output(tmp_path), "--step-cache=0.2"]
    for mesh in (None, ["--use-fsdp-inference"], ["--enable-cfg-parallel", "--use-fsdp-inference"]):
        log = _logged(words) if mesh is None else on_ranks(2, _logged, [*words, *mesh])[0]
        assert re.findall(r"step cache: skipped (\d+) of 10 .*(\[.*\])", log) == [
            (str(len(x)), str(x)) for x in skipped
        ]
        assert "lossy: --step-cache 0.2" in log and oracle.max_error(latents(tmp_path), expected) < 1e-4


def _fused_launches(words):
    with mock.patch.object(
        KernelWithFallback, "_kernel", autospec=True, side_effect=KernelWithFallback._kernel
    ) as launch:
        generate(words)
    return sum(call.args[0].module == "norms" for call in launch.call_args_list)


def test_fused_blocks_take_a_lora_fp8_and_the_step_cache(adapted, on_ranks, tmp_path):
    pytest.importorskip("triton")
    flags = *adapted[0], "--step-cache=0.2", "--use-fsdp-inference", "--height=32", "--width=32", "--num-frames=1"
    for fuse in ("false", "true"):
        launches = on_ranks(2, _fused_launches, words(tmp_path / fuse, *flags, "--fuse-norms", fuse))
        assert [count > 0 for count in launches] == [fuse == "true"] * 2
    assert oracle.max_error(latents(tmp_path / "true"), latents(tmp_path / "false")) < 1e-4


def test_sparse_attention_gives_one_result_on_any_mesh_and_logs_each_videos_loss(on_ranks, tmp_path):
    call = {"prompt": wan.PROMPT, "height": 160, "width": 160, "num_frames": 25, "num_inference_steps": 2}
    words = ["generate", *wan.flags(call | {"guidance_scale": 1}), *output(tmp_path), "--sparse-attention=0.25"]
    call |= {"guidance_scale": 1, "output_type": "latent"}
    dense = (pipe := wan.built_in())(**call, generator=torch.manual_seed(7)).frames
    seqpar.parallelize(pipe, seqpar.init(device="cpu"), sparse=seqpar.Sparse(0.25))
    expected = pipe(**call, generator=torch.manual_seed(7)).frames
    assert oracle.max_error(expected, dense) > 1e-2

    with mock.patch.object(WanRunner, "decode", lambda *_: np.zeros((25, 160, 160, 3), np.uint8)):  # it is slow
        logs = [_logged([*words, "--warmup"])]
        assert oracle.max_error(latents(tmp_path), expected) < 1e-4
    logs.append(on_ranks(2, _logged, [*words, "--ring-degree=2"])[0])
    assert oracle.max_error(latents(tmp_path), expected) < 1e-4
    losses = {re.search(r"sparse attention kept .* of 1 attention\)", log)[0] for log in logs}
    assert len(losses) == 1 and "lossy: --sparse-attention 0.25" in logs[0]
    assert "never applied" in _logged([*words, "--num-inference-steps=1", "--num-frames=1"])


@pytest.mark.parametrize("tokens", [7, 8, 20])
def test_an_fp8_layer_takes_its_tokens_in_chunks_and_keeps_their_order(tokens, monkeypatch):
    seen = []
    monkeypatch.setattr(fp8, "FP8_CHUNK_TOKENS", 8)
    monkeypatch.setattr(fp8, "_linear", lambda x, *_: seen.append(x.shape[1]) or 2 * x)
    x = torch.randn(2, tokens, 16)
    assert torch.equal(fp8.Fp8Linear(torch.nn.Linear(16, 16), quantise_inputs=True)(x), 2 * x) and max(seen) <= 8
