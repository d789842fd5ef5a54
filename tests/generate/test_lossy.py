"""The lossy speed-ups give one result on every mesh and placement, and are named in the log."""

import contextlib
import io
import re
from unittest import mock

import diffusers
import torch

from seqpar.generate import fp8, model
from tests.generate.support import compiling, generate, latents, output
from tests.generate.weight_files import comfy, lora, save, stock, words
from tests.support import oracle, wan


def _placed(placement, words):
    """CPU ranks ignore the offload flags."""
    with mock.patch.object(model.Model, "placement", placement):
        generate(words)


def test_fp8_with_a_lora_is_alike_on_one_rank_and_two_sharded_streamed_or_compiled(on_ranks, tmp_path, capsys):
    tensors, deltas = lora(comfy)
    flags = "--quantization=fp8", "--lora-path", save(tmp_path / "x.safetensors", tensors)
    generate(words(tmp_path, *flags))
    assert "lossy: --quantization fp8" in capsys.readouterr().out
    exact, one = stock(deltas), latents(tmp_path)
    assert 1e-3 * exact.norm() < (one - exact).norm() < (stock({}) - exact).norm() / 2
    for placement in ("resident", "sharded", "streamed"):
        on_ranks(2, _placed, placement, words(tmp_path / placement, *flags))
        assert oracle.max_error(latents(tmp_path / placement), one) < 1e-4
    assert all(on_ranks(2, compiling, words(tmp_path / "compiled", *flags, "--enable-torch-compile")))
    assert oracle.max_error(latents(tmp_path / "compiled"), one) < 1e-4


def test_fp8_takes_rows_of_zeros():
    block = torch.nn.Sequential(torch.nn.Linear(16, 16))
    block[0].weight.data[0] = 0
    fp8.quantise(block)
    assert torch.equal(block(torch.zeros(2, 16)), block[0].bias.expand(2, 16))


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
