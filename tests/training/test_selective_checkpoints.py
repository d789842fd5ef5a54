"""A selective checkpoint sees attention as one operator, and no policy changes the gradient."""

import functools
import zlib

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import seqpar
from seqpar.mesh import CountingComm
from tests.support import models
from tests.support.one_attention import tokens
from tests.support.ranks import mesh_of

pytestmark = pytest.mark.on_each_torch
WAYS = {"followed": {}, "attention-only": {"follow": False}, "own plan": {"plan": models.PLAN}}


class Selective(models.HandWritten):
    """`saves(name)` is the policy, or None for no checkpoint. `between` follows each layer, in its checkpoint."""

    def __init__(self, saves=None, between=lambda x: x):
        super().__init__(heads=4, kv_heads=4)
        self.saves, self.between, self.seen = saves, between, set()

    def policy(self, _, operator, *args, **kwargs):
        self.seen.add(str(operator))
        return CheckpointPolicy.MUST_SAVE if self.saves(str(operator)) else CheckpointPolicy.PREFER_RECOMPUTE

    def forward(self, x):
        x, contexts = self.embed(x), functools.partial(create_selective_checkpoint_contexts, self.policy)
        for layer in self.layers:

            def block(x, layer=layer):
                return self.between(layer(x)).tanh()

            x = checkpoint(block, x, use_reentrant=False, context_fn=contexts) if self.saves else block(x)
        return (self.head(x),)


def backward_bytes(model, degrees, **options):
    """Check the gradients against one device's, and return what the backward pass sent."""
    reference = Selective(between=model.between)
    models.wrap(model, mesh_of(*degrees), **options)
    loss, before = model(tokens())[0].square().mean(), CountingComm.bytes_sent
    loss.backward()
    reference(tokens())[0].square().mean().backward()
    models.assert_same_grads(models.grads(model), models.grads(reference))
    return CountingComm.bytes_sent - before


def _saving_attention(degrees, way):
    saved = Selective(lambda name: "attention" in name)
    sent = [backward_bytes(m, degrees, **WAYS[way]) for m in (Selective(), saved, Selective(lambda name: False))]
    assert sent[0] <= sent[1] < 1.01 * sent[0] < sent[2], sent
    (operator,) = (name for name in saved.seen if "attention" in name or "c10d" in name)
    return operator


@pytest.mark.parametrize("way", ["followed", "own plan"])
@pytest.mark.parametrize(("degrees", "name"), [((2, 1), "ulysses_attention"), ((1, 2), "attention")], ids=str)
def test_saving_attention_skips_its_exchange(on_ranks, degrees, name, way):
    assert on_ranks(2, _saving_attention, degrees, way) == [f"seqpar.{name}.default"] * 2


@seqpar.register_tokenwise
class Sine(torch.autograd.Function):
    """Its first call is checked, which runs operators that the recomputation does not."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


def _any_policy(way):
    def mix(x):
        whole = mesh_of(2, 1).gather(Sine.apply(x)) if type(x) is not torch.Tensor else Sine.apply(x)
        return x + whole.roll(1, 1) + x.mean(1, keepdim=True)

    policies = [lambda name: True, lambda name: "copy" in name or "c10d" in name, lambda name: "empty" in name]
    policies += [lambda name, seed=seed: zlib.crc32(name.encode()) >> seed & 1 for seed in range(4)]
    for saves in policies:
        model = Selective(saves) if way == "own plan" else Selective(saves, mix)
        backward_bytes(model, (2, 1), **WAYS[way])
        assert not any("c10d" in name for name in model.seen)


@pytest.mark.parametrize("way", WAYS)
def test_any_policy_is_exact(on_ranks, way):
    on_ranks(2, _any_policy, way)


def _whole_model():
    model, reference = Selective(), Selective()
    models.wrap(model, mesh_of(2, 1))
    contexts = functools.partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE)
    checkpoint(model, tokens(), use_reentrant=False, context_fn=contexts)[0].square().mean().backward()
    reference(tokens())[0].square().mean().backward()
    models.assert_same_grads(models.grads(model), models.grads(reference))


def test_a_selective_checkpoint_around_the_whole_call(on_ranks):
    on_ranks(2, _whole_model)
