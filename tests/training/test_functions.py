"""The work inside an `autograd.Function` is counted, and the Functions of known libraries stay on shards."""

import copy
import logging
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import seqpar
from scripts import model_zoo
from tests.support import models
from tests.support.one_attention import TOKENS, WIDTH, OneAttention, assert_gathers_nothing, sdpa, spread, tokens
from tests.support.ranks import mesh_of


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, block, x):
        return block(x)


class Deep(models.HandWritten):
    """The first `whole` of its ten blocks run inside a Function."""

    def __init__(self, whole):
        super().__init__(heads=4, kv_heads=4)
        self.whole = whole

    def forward(self, x):
        x = self.embed(x)
        for index in range(10):
            x = Recompute.apply(self.layers[0], x) if index < self.whole else self.layers[0](x)
        return (self.head(x),)


def explained(model):
    """Return the lines of `explain()` after one call, and the warnings that were logged."""
    handle = models.wrap(model, mesh_of(2, 1))
    with mock.patch.object(logging.getLogger("seqpar"), "warning") as warning:
        model(tokens())
    return handle.explain().splitlines(), [call.args[-1] for call in warning.call_args_list]


def _whole_blocks(whole, linear, attention):
    lines, warnings = explained(Deep(whole))
    assert lines[1] == f"  linear work: {linear}% on shards, attention work: {attention}% on shards"
    assert ("inside the autograd.Function Recompute" in lines[2]) == (whole > 0)
    assert len(warnings) == (whole > 0 == dist.get_rank()) and all(f"ran {whole} block" in x for x in warnings)


@pytest.mark.on_each_torch
@pytest.mark.parametrize(("whole", "linear", "attention"), [(0, 100, 100), (1, 90, 90), (10, 1, 0)])
def test_blocks_inside_a_function_count_as_whole_and_warn(on_ranks, whole, linear, attention):
    on_ranks(2, _whole_blocks, whole, linear, attention)


class Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return F.linear(x, torch.ones(128, 8)) @ torch.ones(128, 8)


@seqpar.register_tokenwise
class TokenwiseProject(Project):
    pass


def _linear_inside(function, share):
    lines, _ = explained(OneAttention(lambda q, k, v: sdpa(function.apply(q), k, v)))
    assert lines[1].startswith(f"  linear work: {share}% on shards") and "warning" not in lines[2]


@pytest.mark.parametrize(("function", "share"), [(Project, 28), (TokenwiseProject, 100)])
def test_products_inside_a_function_count_where_they_ran(on_ranks, function, share):
    on_ranks(2, _linear_inside, function, share)


def assert_stays_on_shards(model):
    """The first call is checked on full tensors, and the second gathers nothing but the output."""
    spread(copy.deepcopy(model))
    assert_gathers_nothing(model)


class Normed(OneAttention):
    def __init__(self, norm):
        super().__init__()
        self.embed = torch.nn.Sequential(self.embed, norm)
        model_zoo.randomise(self)


def _liger(name):
    import triton.language as tl
    from liger_kernel import transformers as liger
    from liger_kernel.ops import layer_norm, rms_norm

    layer_norm.rsqrt = rms_norm.rsqrt = lambda x: tl.rsqrt(x)  # Triton's interpreter has no libdevice
    assert_stays_on_shards(Normed(getattr(liger, name)(WIDTH)))


@pytest.mark.parametrize("name", ["LigerRMSNorm", "LigerLayerNorm"])
def test_ligers_norms_stay_on_shards(on_ranks, name):
    pytest.importorskip("triton")
    on_ranks(2, _liger, name)


class ApplyRotaryEmb(torch.autograd.Function):
    """It has the name and the arguments of flash-attn's, which pip cannot install without a GPU's compiler."""

    __module__ = "flash_attn.layers.rotary"

    @staticmethod
    def forward(ctx, x, cos, sin, interleaved=False, inplace=False, seqlen_offsets=0, cu_seqlens=None, max_seqlen=None):
        assert type(x) is torch.Tensor and seqlen_offsets + x.shape[1] <= len(cos)
        ctx.turn = torch.complex(cos, sin)[seqlen_offsets:][: x.shape[1], None]
        turned = torch.view_as_real(torch.complex(x[..., ::2], x[..., 1::2]) * ctx.turn).flatten(3)
        if inplace:
            x.data.copy_(turned)
        return x if inplace else turned.clone()

    @staticmethod
    def backward(ctx, grad):
        turned = torch.complex(grad[..., ::2], grad[..., 1::2]) * ctx.turn.conj()
        return torch.view_as_real(turned).flatten(3), *[None] * 7


def _rotary(rows, offset, inplace):
    angles = torch.randn(rows, 4, generator=torch.Generator().manual_seed(0))

    def attend(q, k, v):
        turned = [
            ApplyRotaryEmb.apply(x, angles.cos(), angles.sin(), True, inplace, offset, None, None) for x in (q, k)
        ]
        return sdpa(*turned, v) + q.detach()  # which shows whether q was written to

    assert_stays_on_shards(OneAttention(attend))


@pytest.mark.on_each_torch
@pytest.mark.parametrize(("rows", "offset", "inplace"), [(TOKENS, 0, False), (512, 7, False), (512, 0, True)])
def test_flash_attns_rotary_embedding_stays_on_shards(on_ranks, rows, offset, inplace):
    on_ranks(2, _rotary, rows, offset, inplace)
