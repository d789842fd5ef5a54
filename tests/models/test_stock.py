"""A built-in plan is used only while the model is stock throughout. Any change is noticed at the next call."""

import contextlib
import copy
import functools
import io
from unittest import mock

import accelerate
import pytest
import torch
import torch.nn.functional as F
from diffusers.models.transformers import transformer_wan
from diffusers.models.transformers.transformer_wan import WanAttnProcessor, WanTransformerBlock
from torch import nn

import seqpar
from scripts import model_zoo
from tests.support import models
from tests.support.models import WAN
from tests.support.ranks import mesh_of


def centred(function):
    @functools.wraps(function)
    def run(*args, **kwargs):
        y = function(*args, **kwargs)
        return y - y.mean(-2 if function.__name__ == "scaled_dot_product_attention" else 1, keepdim=True)

    return run


class Block(WanTransformerBlock):
    forward = centred(WanTransformerBlock.forward)


class Processor(WanAttnProcessor):
    __call__ = centred(WanAttnProcessor.__call__)


class Centre(accelerate.hooks.ModelHook):
    def post_forward(self, module, output):
        return output - output.mean(1, keepdim=True)


def under_offloading(model):
    model.blocks[0].forward = centred(model.blocks[0].forward)
    accelerate.hooks.add_hook_to_module(model.blocks[0], accelerate.hooks.AlignDevicesHook())


def by_tensor(model):
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, PerTensor, quantize_

    quantize_(model.blocks, Int8DynamicActivationInt8WeightConfig(granularity=PerTensor(), version=2))


# Each changes one model, and gives the words that `explain` must hold.
CHANGES = {
    "is a Block": lambda model: setattr(model.blocks[1], "__class__", Block),
    "has a Processor": lambda model: model.blocks[0].attn1.set_processor(Processor()),
    "is a Softmax": lambda model: setattr(model.blocks[0], "norm2", nn.Softmax(1)),
    "ffn has a forward": lambda model: setattr(model.blocks[0].ffn, "forward", centred(model.blocks[0].ffn.forward)),
    "0 has a forward": under_offloading,
    "ffn has a hook": lambda model: model.blocks[0].ffn.register_forward_hook(lambda _, args, y: y.cumsum(1)),
    "attn2 has a": lambda model: accelerate.hooks.add_hook_to_module(model.blocks[0].attn2, Centre()),
    "is quantised": by_tensor,
}
# Each changes every model.
PATCHES = {
    "has a forward": lambda: mock.patch.object(WanTransformerBlock, "forward", Block.forward),
    "whose code was replaced": lambda: mock.patch.object(WanAttnProcessor, "__call__", Processor.__call__),
    "dispatch_attention_fn has been replaced": lambda: mock.patch.object(
        transformer_wan, "dispatch_attention_fn", centred(transformer_wan.dispatch_attention_fn)
    ),
    "scaled_dot_product_attention has been replaced": lambda: mock.patch.object(
        F, "scaled_dot_product_attention", centred(F.scaled_dot_product_attention)
    ),
}


def _changed(words):
    (model, reference), inputs = models.twins(), model_zoo.inputs(WAN)
    handle = models.wrap(model, mesh_of(2, 1))
    models.assert_same(model, reference, inputs)
    assert models.mode(handle) == "whole-stack", handle.explain()
    for m in (model, reference) if words in CHANGES else ():
        CHANGES[words](m)
    with PATCHES.get(words, contextlib.nullcontext)():
        if words == "is quantised":  # rounding to 8 bits makes much of a last digit
            assert handle.verify(**inputs).max_abs_error < 0.05
        else:
            models.assert_same(model, reference, inputs)
    assert models.mode(handle) == "followed" and words in handle.explain()
    if words in PATCHES:
        models.assert_same(model, reference, inputs)
        assert models.mode(handle) == "whole-stack"


@pytest.mark.parametrize("words", [*CHANGES, *PATCHES])
def test_a_change_after_the_first_call_is_followed(on_ranks, words):
    on_ranks(2, _changed, words)


def _class_assigned(through_the_instance):
    (model, reference), inputs = models.twins(), model_zoo.inputs(WAN)
    handle, cls = models.wrap(model, mesh_of(2, 1)), type(reference)
    stock, before = cls.forward, model(**inputs)[0]
    target = type(model) if through_the_instance else cls
    found = target.forward
    try:
        target.forward = lambda self, **kwargs: (found(self, **kwargs)[0].flip(2),)
        models.assert_same(model, lambda **_: (before.flip(2),), inputs)
        models.assert_same(model.forward, reference, inputs)
        handle.remove()
        models.assert_same(model, lambda **_: (before.flip(2),), inputs)
    finally:
        cls.forward = stock


@pytest.mark.parametrize("through_the_instance", [False, True])
def test_a_forward_assigned_to_the_class_after_wrapping_runs(on_ranks, through_the_instance):
    on_ranks(2, _class_assigned, through_the_instance)


@pytest.mark.parametrize("follow", [None, True])
def test_pickling_a_wrapped_model_says_what_to_do(follow):
    model, inputs = model_zoo.build(WAN), model_zoo.inputs(WAN)
    handle = seqpar.parallelize(model, seqpar.init(device="cpu"), follow=follow)
    model(**inputs)
    with pytest.raises(ValueError, match=r"state_dict\(\), or call remove\(\)"):
        torch.save(model, io.BytesIO())
    models.assert_same(copy.deepcopy(model), model, inputs)
    handle.remove()
    torch.save(model, io.BytesIO())
