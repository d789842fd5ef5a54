"""The lossy speed-ups give one result on every mesh and placement, and are named in the log."""

from unittest import mock

import torch

from seqpar.generate import fp8, model
from tests.generate.support import compiling, generate, latents
from tests.generate.weight_files import comfy, lora, save, stock, words
from tests.support import oracle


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
    assert 1e-3 < oracle.max_error(one, exact) < oracle.max_error(stock({}), exact) / 2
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
