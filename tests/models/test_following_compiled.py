"""A followed model under torch.compile."""

import pytest
import torch

from scripts import model_zoo
from tests.models.test_following import Middle, tokens
from tests.support import models
from tests.support.models import FLUX, WAN
from tests.support.ranks import mesh_of


def _blocks(name, backend, before):
    torch._dynamo.reset()
    model, reference = models.twins(name)
    if before:
        model.compile_repeated_blocks(fullgraph=True, backend=backend)
    handle = models.wrap(model, mesh_of(2, 1), follow=True)
    if not before:
        model.compile_repeated_blocks(fullgraph=True, backend=backend)
    inputs = model_zoo.inputs(name)
    models.assert_same(model, reference, inputs)
    with torch.compiler.set_stance("fail_on_recompile"):
        models.assert_same(model, reference, inputs | {"timestep": inputs["timestep"] / 2})
    assert len(models.gathers(handle)) == 1 and "attention work: 100% on shards" in handle.explain()
    if name == WAN:  # another resolution
        models.assert_same(model, reference, inputs | {"hidden_states": inputs["hidden_states"][..., :6]})


@pytest.mark.parametrize(("name", "backend", "before"), [(WAN, "aot_eager", False), (FLUX, "aot_eager", True)])
def test_blocks_compile_whole_and_once(on_ranks, name, backend, before):
    on_ranks(2, _blocks, name, backend, before)


def mixing(model, x):
    x = x - x.mean(1, keepdim=True) + x.roll(1, 1)
    x[:, 0] = 0
    return x


def _training(how):
    torch._dynamo.reset()
    model, reference, inputs = Middle(mixing), Middle(mixing), {"x": tokens()}
    handle, runner = models.wrap(model, mesh_of(2, 1)), model
    if how.startswith("whole"):
        runner = torch.compile(model, backend=how.split()[1])
    else:
        for m in (model, reference):
            m.layers[0].out.register_forward_hook(lambda _, args, out: out - out.mean(1, keepdim=True))
        for layer in model.layers:
            layer.compile(fullgraph=True, backend="aot_eager")
    models.assert_same(runner, reference, inputs)
    models.assert_same_grads(
        models.backward(runner, inputs) | models.grads(model),
        models.backward(reference, inputs) | models.grads(reference),
    )
    assert any("roll" in place for place in models.gathers(handle))


@pytest.mark.parametrize("how", ["whole aot_eager", "whole eager", "layers with a hook"])
def test_code_that_mixes_tokens_forward_and_backward(on_ranks, how):
    on_ranks(2, _training, how)
