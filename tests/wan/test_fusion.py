"""The fused block against the stock one, in Triton's interpreter or on a GPU."""

import copy
import inspect
import textwrap
from unittest import mock

import pytest
import torch
from diffusers import FirstBlockCacheConfig, WanTransformer3DModel
from diffusers.hooks import apply_first_block_cache

import seqpar
from scripts.model_zoo import randomise
from scripts.support import oracle
from seqpar.wan import block
from seqpar.wan.extension import WanExtension
from seqpar_kernels.fused import operators

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def twins(**config):
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "text_dim": 8, "ffn_dim": 24, "num_layers": 2}
    model = randomise(WanTransformer3DModel(in_channels=2, out_channels=2, **sizes | config)).to(DEVICE).eval()
    return model, copy.deepcopy(model)


@torch.no_grad()
def run(model, timestep=(2,)):
    generator = torch.Generator().manual_seed(1)
    x, t, text = (torch.randn(s, generator=generator).to(DEVICE) for s in ((2, 2, 1, 4, 6), timestep, (2, 3, 8)))
    return model(x, 500 + 100 * t, text).sample


def fused_calls(model, reference, **inputs):
    with (
        mock.patch.object(block, "block", wraps=block.block) as blocks,
        mock.patch.object(block, "attention", wraps=block.attention) as attentions,
    ):
        assert oracle.max_error(run(model, **inputs), run(reference, **inputs)) < 1e-5
    assert not operators._failed
    return blocks.call_count, attentions.call_count


@pytest.mark.parametrize("form", ["stock", "a timestep for each token", "fused projections"])
def test_it_equals_the_stock_block_and_comes_off_again(form):
    model, reference = twins()
    if form == "fused projections":
        model.fuse_qkv_projections()
    handle = seqpar.parallelize(model, seqpar.init(), fuse_norms=True)
    assert fused_calls(model, reference, timestep=(2, 6) if "token" in form else (2,)) == (2, 4)
    handle.remove()
    assert fused_calls(model, reference) == (0, 0) and not any("forward" in vars(x) for x in model.modules())


def double(module, args, output):
    return 2 * output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "calls"),
    [
        (lambda x: x.norm1.register_forward_hook(double), (1, 4)),
        (lambda x: x.attn1.norm_k.register_forward_hook(double), (2, 3)),
        (lambda x: x.ffn.net[0].proj.register_forward_hook(double), (2, 4)),
        (lambda x: x.attn2.to_v.register_forward_hook(double), (2, 4)),
        (lambda x: setattr(x, "norm2", torch.nn.Identity()), (1, 4)),
        (lambda x: setattr(x.norm3, "forward", torch.tanh), (1, 4)),
        (lambda x: setattr(x.ffn.net[0], "approximate", "none"), (2, 4)),
    ],
)
def test_a_layer_that_is_changed_after_wrapping_still_counts(change, calls):
    model, reference = twins()
    seqpar.parallelize(model, seqpar.init(), fuse_norms=True)
    change(model.blocks[1])
    change(reference.blocks[1])
    assert fused_calls(model, reference) == calls


@pytest.mark.parametrize("first", ["cache", "fusion"])
def test_it_runs_beneath_diffusers_hooks(first):
    model, reference = twins()
    steps = [
        lambda: apply_first_block_cache(model, FirstBlockCacheConfig(threshold=0.0)),
        lambda: seqpar.parallelize(model, seqpar.init(), fuse_norms=True),
    ]
    handle = next(filter(None, [step() for step in steps[:: 1 if first == "cache" else -1]]))
    with model.cache_context("cond"):
        assert fused_calls(model, reference) == (2, 4)
        handle.remove()
        assert fused_calls(model, reference) == (0, 0)


def test_a_release_of_diffusers_that_changes_the_block_is_not_fused(monkeypatch, caplog):
    from diffusers.models.transformers import transformer_wan

    monkeypatch.setattr(operators, "_passed", set())
    monkeypatch.setattr(operators, "_failed", set())
    source = textwrap.dedent(inspect.getsource(transformer_wan.WanTransformerBlock.forward))
    assert source.count("(1 + c_scale_msa)") == 1
    exec(
        compile(source.replace("(1 + c_scale_msa)", "c_scale_msa"), transformer_wan.__file__, "exec"),
        vars(transformer_wan),
        new := {},
    )
    monkeypatch.setattr(transformer_wan.WanTransformerBlock, "forward", new["forward"])
    model, _ = twins()
    with mock.patch("seqpar_kernels.contract.device_and_arch", lambda _: ("cuda", 90)):
        assert not WanExtension().fuses_by_default(model, torch.device("cuda"))
    assert "fused Wan block kernel failed its check" in caplog.text
    with pytest.raises(ValueError, match="fuse_norms cannot be used"):
        seqpar.parallelize(model, seqpar.init(), fuse_norms=True)
