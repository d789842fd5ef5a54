"""Inputs that differ between the ranks are refused wherever they are, and `explain()` tells the truth."""

import collections
import dataclasses
import logging
import re
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import seqpar
from scripts import model_zoo
from scripts.support.metering import Meter
from seqpar.models import fingerprint
from tests.support import models
from tests.support.one_attention import ACTIVATION, OneAttention, sdpa, spread, tokens
from tests.support.ranks import mesh_of


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    value: object


class Plain:
    def __init__(self, value):
        self.value, self.itself, self.log, self.mesh = value, self, logging.getLogger("any"), mesh_of(2, 1)
        self.device = f"cuda:{dist.get_rank()}"


class Subclass(torch.Tensor):
    pass


def _objects():
    model = OneAttention(lambda q, k, v, _: sdpa(q, k, v))
    models.wrap(model, mesh_of(2, 1))
    holders = Slotted, Plain, lambda x: types.SimpleNamespace(a=[Slotted(collections.UserDict(b=x))])
    values = [
        lambda n: torch.full((3,), n),
        lambda n: torch.full((3,), n).as_subclass(Subclass),
        lambda n: torch.full((3,), n).numpy(),
        lambda n: torch.Generator().manual_seed(n),
        lambda n: torch.nn.Embedding.from_pretrained(torch.full((2, 2), float(n))),
        float,
    ]
    for hold in holders:
        for make in values:
            model(tokens(), hold(make(0)))
            with pytest.raises(ValueError, match="the ranks disagree"):
                model(tokens(), hold(make(dist.get_rank())))


def test_values_inside_any_object_are_compared(on_ranks):
    on_ranks(2, _objects)


@torch.no_grad()
def _large_inputs():
    def write(q, k, v, cache):
        cache[: q.shape[1]] = k.flatten(2)[0]
        return sdpa(q, k, v)

    def values_read(cache):
        with mock.patch.object(fingerprint, "checksums", wraps=fingerprint.checksums) as spy:
            model(tokens(), cache)
        return sum(x.numel() for call in spy.call_args_list for x in call.args[0])

    model, cache, first = OneAttention(write), torch.zeros(4000, 32), dist.get_rank() == 0
    models.wrap(model, mesh_of(2, 1))
    assert values_read(cache) > cache.numel() > 10 * values_read(cache)
    for edit in (cache.zero_, lambda: cache[-1, 5].add_(1), lambda: cache.data.add_(1)):
        before = cache.clone()
        if first:
            edit()
        with pytest.raises(ValueError, match="argument 1 is"):
            model(tokens(), cache)
        cache.copy_(before)
        model(tokens(), cache)
    if first:
        cache.add_(0)  # only this rank must read it again, and the ranks still agree
    assert values_read(cache) > cache.numel() > 10 * values_read(cache)
    with torch.inference_mode():
        assert values_read(cache) < cache.numel() / 10
        cache = cache.clone()
        assert min(values_read(cache), values_read(cache)) > cache.numel()


def test_a_large_input_is_read_again_only_after_a_change_outside_the_calls(on_ranks):
    on_ranks(2, _large_inputs)


class TakesAnObject(models.HandWritten):
    def forward(self, given):
        return super().forward(given.value)


def _hidden_gradient():
    model, reference, grads = TakesAnObject(), TakesAnObject(), []
    models.wrap(model, mesh_of(2, 1), plan=models.PLAN)
    for m in (model, reference):
        m(Slotted(x := tokens().requires_grad_()))[0].square().mean().backward()
        grads.append({"x": x.grad})
    models.assert_same_grads(*grads)


def test_under_a_plan_an_input_inside_an_object_gets_its_whole_gradient(on_ranks):
    on_ranks(2, _hidden_gradient)


@torch.no_grad()
def _exact_after_sparse():
    torch._dynamo.reset()
    model, reference = models.twins(num_layers=1)
    latents = torch.randn(1, 4, 10, 20, 24, generator=torch.Generator().manual_seed(0))
    inputs = {
        "hidden_states": latents,
        "timestep": torch.ones(1),
        "encoder_hidden_states": torch.ones(1, 5, model_zoo.TEXT),
    }
    model.blocks[0].compile(backend="aot_eager")
    handle = models.wrap(model, mesh_of(2, 1), follow=True, sparse=seqpar.Sparse(0.3, dense_layers=0))
    model(**inputs)
    assert handle.sparse_loss().mass_kept < 0.9
    handle.remove()
    models.wrap(model, mesh_of(2, 1), follow=True)
    models.assert_same(model, reference, inputs)


@pytest.mark.slow
def test_blocks_that_were_compiled_sparse_are_exact_when_wrapped_again(on_ranks):
    on_ranks(2, _exact_after_sparse)


def _passes():
    def attend(q, k, v):
        return checkpoint(lambda *qkv: sdpa(*qkv).roll(1, 1).sin(), q, k, v, use_reentrant=False)

    model = OneAttention(attend).requires_grad_(False)
    handle, x = models.wrap(model, mesh_of(2, 1)), tokens().requires_grad_()
    with Meter() as forward:
        loss = model(x).sum()
    shares = handle.explain().splitlines()[1]
    with Meter() as backward:
        loss.backward()
    text = handle.explain()
    found = re.findall(r"(\w+): this rank sent (\d+) bytes, where plain Ulysses' attention sends (\d+)", text)
    assert [(name, int(ulysses)) for name, _, ulysses in found] == [
        ("forward", ACTIVATION),
        ("backward", 2 * ACTIVATION),
    ]
    for (_, sent, _), meter in zip(found, (forward, backward)):
        assert int(sent) == pytest.approx(meter.sent.total(), abs=64)
    assert text.splitlines()[1] == shares and text.count("roll") >= 2 and "gathered at the backward pass" in text


def test_explain_gives_the_bytes_of_each_pass(on_ranks):
    on_ranks(2, _passes)


class AroundSdpa(torch.autograd.Function):
    forward = staticmethod(lambda ctx, q, k, v: sdpa(q, k, v))


def _shares():
    with mock.patch("seqpar.models.wrapped.log") as log:
        handle, _ = spread(OneAttention(lambda *qkv: sdpa(*qkv, is_causal=True), heads=1))
    assert "attention work: 0% on shards" in handle.explain() and log.warning.call_count == 1 - dist.get_rank()
    handle, _ = spread(OneAttention(lambda *qkv: AroundSdpa.apply(*qkv)), train=False, follow=False)
    assert "attention work: 100% on shards" in handle.explain()


def test_attention_is_counted_once_and_not_as_spread_if_one_rank_does_it(on_ranks):
    on_ranks(2, _shares)


def _bypassed():
    model = OneAttention()
    handle = models.wrap(model, mesh_of(2, 1))
    with mock.patch("seqpar.models.checks.bypass.log") as log:
        for _ in range(2):
            model.qkv(model.embed(tokens()))
    assert log.warning.call_count == 1 and "outside its forward" in handle.explain()
    handle.remove()
    assert not model.qkv._forward_pre_hooks


def test_layers_that_run_without_the_model_warn_once(on_ranks):
    on_ranks(2, _bypassed)
