"""The ways in which real repositories call their layers, operators and attention, none of which gathers."""

import functools
import sys
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import seqpar
from scripts import model_zoo
from scripts.support import oracle
from scripts.support.metering import Meter
from tests.models.test_other_attention import flash_attn
from tests.support import models, other_attention
from tests.support.one_attention import ACTIVATION, TOKENS, OneAttention, assert_gathers_nothing, sdpa, spread, tokens
from tests.support.ranks import mesh_of


def drive(model, second, x):
    for m in (model, second):
        x = m.out(sdpa(*m.qkv(m.embed(x)).unflatten(2, (3, 4, -1)).unbind(2)).flatten(2)).expand(-1, -1, 4)
    return x


def _wrapped_function():
    pairs = [(OneAttention(), OneAttention()) for _ in range(2)]
    handle = models.wrap(pairs[0][0], mesh_of(2, 1))
    wrapped, results = handle.wrap(drive), []
    for function, pair in zip((wrapped, drive), pairs):
        out = function(*pair, x=tokens())
        out.square().mean().backward()
        results.append({"out": out.detach(), **models.grads(torch.nn.ModuleList(pair))})
    models.assert_same_grads(*results)
    assert "linear work: 100% on shards, attention work: 100%" in handle.explain() and len(models.gathers(handle)) == 1
    with pytest.raises(ValueError, match="disagree"):
        wrapped(*pairs[0], tokens(seed=torch.distributed.get_rank()))
    handle.remove()
    with Meter() as meter:
        wrapped(*pairs[0], tokens())
    assert not meter.sent

    (model, reference), inputs = models.twins(), model_zoo.inputs(models.WAN)
    models.assert_same(models.wrap(model, mesh_of(2, 1)).wrap(lambda **given: model(**given)), reference, inputs)
    with pytest.raises(ValueError, match="plan"):
        models.wrap(models.HandWritten(), mesh_of(2, 1), plan=models.PLAN).wrap(drive)


def test_a_wrapped_function_runs_as_a_call_of_the_model(on_ranks):
    on_ranks(2, _wrapped_function)


@seqpar.register_tokenwise
class Turn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, angles, gain):
        assert type(x) is torch.Tensor
        ctx.save_for_backward(x, angles, gain)
        return x * angles * gain

    @staticmethod
    def backward(ctx, grad):
        x, angles, gain = ctx.saved_tensors
        return grad * angles * gain, None, (grad * x * angles).sum_to_size(gain.shape)


@torch.library.custom_op("tests::turn_", mutates_args=["q", "k"])
def turn_(q: torch.Tensor, k: torch.Tensor, matrices: torch.Tensor) -> None:
    for x in (q, k):
        x.copy_((matrices @ x.unflatten(3, (-1, 2, 1))).flatten(3))


@torch.library.custom_op("tests::centre", mutates_args=())
def centre(x: torch.Tensor) -> torch.Tensor:
    return x - x.mean(1, keepdim=True)


class Turned(OneAttention):
    def __init__(self):
        super().__init__()
        self.gain, self.angles = torch.nn.Parameter(torch.randn(8)), torch.randn(TOKENS, 1, 8)
        self.attend = self.turned

    def turned(self, q, k, v):
        return sdpa(Turn.apply(q, self.angles, self.gain), k, v)


def _tokenwise():
    matrices = torch.randn(1, TOKENS, 1, 4, 2, 2, generator=torch.Generator().manual_seed(0))
    seqpar.register_tokenwise(torch.ops.tests.turn_)
    seqpar.register_tokenwise(centre)
    for make, train in ((Turned, True), (lambda: OneAttention(lambda *x: turn_(*x[:2], matrices) or sdpa(*x)), False)):
        spread(make(), tokens(2), train)  # this call checks the claim
        assert_gathers_nothing(make(), tokens(2), train=train)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"tests\.centre is registered as token-wise"):
            spread(OneAttention(lambda q, k, v: sdpa(centre(q), k, v)), train=False)


@pytest.mark.on_each_torch
def test_tokenwise_operators_run_on_shards_and_a_false_claim_raises(on_ranks):
    on_ranks(2, _tokenwise)


@pytest.mark.parametrize("value", [torch.add, torch.ops.aten.add, "tests::centre"])
def test_torchs_own_operators_and_names_cannot_be_registered(value):
    with pytest.raises(ValueError, match="register_tokenwise takes"):
        seqpar.register_tokenwise(value)


sage = held = None


@torch.library.custom_op("tests::flash", mutates_args=())
def flash_operator(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return other_attention.flash.flash_attn_func(q, k, v)


@torch.library.custom_op("tests::sage", mutates_args=())
def sage_operator(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return sage.sageattn(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)


def sageattn(q, k, v, tensor_layout="HND", is_causal=False):
    assert {type(x) for x in (q, k, v)} == {torch.Tensor}
    return (sdpa if tensor_layout == "NHD" else F.scaled_dot_product_attention)(q, k, v, is_causal=is_causal)


def flash_attn_func(q, k, v, causal=False):
    return sageattn(q, k, v, "NHD", causal).contiguous()


def _indirect_calls():
    global sage, held
    sage, flash = types.ModuleType("sageattention"), types.ModuleType("flash_attn")
    sage.sageattn, flash.flash_attn_func = sageattn, flash_attn_func
    with (
        mock.patch.dict(sys.modules, sageattention=sage, flash_attn=flash),
        mock.patch.object(other_attention, "flash", flash),
    ):
        held = functools.partial(sageattn, tensor_layout="NHD", is_causal=True)
        text = torch.ones(1, 7, 4, 8).cumsum(1).sin()
        for attend in (
            lambda *qkv: flash_operator(*qkv),
            lambda *qkv: sage_operator(*qkv),
            lambda *qkv: held(*qkv),
            lambda q, k, v: sage_operator(q, text, text),
        ):
            assert_gathers_nothing(OneAttention(attend), train=False)
        model = OneAttention(partial := functools.partial(flash_attn_func, causal=True))
        handle, sent = spread(model)
        handle.remove()
        assert sent["all-gather"] < 0.1 and model.attend is partial


def test_flash_attn_and_sage_behind_an_operator_or_a_partial(on_ranks):
    on_ranks(2, _indirect_calls)


class IndexFirstAxis(torch.autograd.Function):
    __module__ = "flash_attn.bert_padding"
    forward = staticmethod(lambda ctx, x, index: torch.from_numpy(x.numpy()[index]))


class IndexPutFirstAxis(torch.autograd.Function):
    __module__ = "flash_attn.bert_padding"
    forward = staticmethod(lambda ctx, x, index, rows: torch.zeros(rows, *x.shape[1:]).index_copy(0, index, x))


class Select(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, index: x[index])


def _padding():
    index = torch.cat([torch.arange(3, 100), torch.arange(120, 230)])

    def place(x, index, rows):
        return x.new_zeros(rows, *x.shape[1:]).index_put([index], x)

    def attend(select, place, *qkv):
        q, k, v = (select(x.flatten(0, 1), index) for x in qkv)
        out = torch.cat([sdpa(*(x[None, a:b] for x in (q, k, v)))[0] for a, b in ((0, 97), (97, 207))])
        return place(out, index, 2 * TOKENS).unflatten(0, (2, -1))

    for select, put, train in (
        (IndexFirstAxis.apply, IndexPutFirstAxis.apply, False),
        (Select.apply, place, False),
        (torch.Tensor.__getitem__, place, True),
    ):
        assert_gathers_nothing(OneAttention(functools.partial(attend, select, put)), tokens(2), train=train)


@pytest.mark.on_each_torch
def test_removing_and_restoring_padding(on_ranks):
    on_ranks(2, _padding)


def _key_masks():
    hidden = torch.arange(TOKENS) >= torch.tensor([100, 50]).view(2, 1, 1, 1)
    for value, gathers in ((-torch.inf, False), (torch.finfo().min, False), (-2.0, True)):
        mask = torch.zeros(hidden.shape).masked_fill(hidden, value)
        _, sent = spread(OneAttention(functools.partial(sdpa, mask=mask.expand(2, 4, -1, -1))), tokens(2))
        assert (sent["all-gather"] > 0.1) == gathers
    spread(OneAttention(functools.partial(sdpa, mask=torch.full((1, 1, 1, TOKENS), torch.finfo().min))), train=False)


def test_a_float_mask_that_only_hides_keys(on_ranks):
    on_ranks(2, _key_masks)


@torch.no_grad()
def _equal_sequences():
    with flash_attn():
        model, x = OneAttention(other_attention.packed_attention), tokens(2)
        expected = model(x)
        models.wrap(model, mesh_of(2, 1))
        with Meter() as meter:
            assert oracle.relative_l2(model(x), expected) < 2e-3
    assert meter.sent.total() < 1.1 * ACTIVATION  # two samples, in half precision


def test_equal_sequences_through_varlen_are_exchanged_once(on_ranks):
    on_ranks(2, _equal_sequences)


class Packed(torch.Tensor):
    pass


@torch.no_grad()
def _subclass():
    model = OneAttention()
    expected = model(tokens())
    for layer in (model.embed, model.qkv, model.out):
        weight = layer.weight.data.as_subclass(Packed)
        del layer.weight
        layer.weight = weight
    handle = models.wrap(model, mesh_of(2, 1))
    for x in (tokens(), tokens().as_subclass(Packed)):
        assert oracle.max_error(model(x), expected) < 1e-4 and len(models.gathers(handle)) == 1


def test_weights_of_a_tensor_subclass(on_ranks):
    on_ranks(2, _subclass)
