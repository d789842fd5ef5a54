"""The lossy speed-ups give one result on every mesh and placement, and are named in the log."""

import contextlib
import io
import re
from unittest import mock

import diffusers
import pytest
import torch

import seqpar
from scripts.support import oracle
from seqpar.families.generic.runner import Runner
from seqpar_kernels.fused.operators import KernelWithFallback
from tests.generate.support import generate, latents, output
from tests.generate.weight_files import comfy, lora, save, words
from tests.support import wan


@pytest.fixture
def adapted(tmp_path):
    """The flags for fp8 with a LoRA."""
    return "--quantization=fp8", "--lora-path", save(tmp_path / "x.safetensors", lora(comfy)[0])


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


@pytest.mark.exhaustive
def test_fused_blocks_take_a_lora_fp8_and_the_step_cache(adapted, on_ranks, tmp_path):
    pytest.importorskip("triton")
    flags = *adapted, "--step-cache=0.2", "--use-fsdp-inference", "--height=32", "--width=32", "--num-frames=1"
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

    def blank(self, latents, sink):
        sink.start((25, 160, 160, 3))
        sink.add(torch.zeros(25, 160, 160, 3, dtype=torch.uint8))

    with mock.patch.object(Runner, "decode", blank):  # the real one is slow
        logs = [_logged([*words, "--warmup"])]
        assert oracle.max_error(latents(tmp_path), expected) < 1e-4
    logs.append(on_ranks(2, _logged, [*words, "--ring-degree=2"])[0])
    assert oracle.max_error(latents(tmp_path), expected) < 1e-4
    losses = {re.search(r"sparse attention kept .* of 1 attention\)", log)[0] for log in logs}
    assert len(losses) == 1 and "lossy: --sparse-attention 0.25" in logs[0]
    assert "never applied" in _logged([*words, "--num-inference-steps=1", "--num-frames=1"])
