"""`follow=False`: attention alone is spread."""

import logging

import pytest
import torch
from torch import nn

import seqpar
from scripts import model_zoo
from scripts.support import oracle
from tests.support import models


def _any_mask_or_bias(heads, kv_heads, tokens):
    torch.manual_seed(0)
    x = torch.randn(2, tokens, 4)
    calls = [
        {},
        {"scale": 0.9, "checkpointed": True},
        {"is_causal": True},
        {"attn_mask": torch.rand(2, 1, 1, tokens) < 0.7},
        {"attn_mask": torch.rand(tokens, tokens) < 0.7},
        {"attn_mask": torch.randn(2, heads, tokens, tokens).requires_grad_()},
        {"attn_mask": torch.randn(heads, 1, tokens).requires_grad_()},
    ]
    for call in calls:
        results = []
        for follow in (False, True, "unwrapped"):
            model, bias = models.HandWritten(heads=heads, kv_heads=kv_heads), call.get("attn_mask")
            if follow != "unwrapped":
                models.wrap(model, follow=follow)
            grads = models.backward(model, {"x": x, "enable_gqa": True, **call}) | models.grads(model)
            if bias is not None and bias.requires_grad:
                grads["bias"], bias.grad = bias.grad, None
            results.append(grads)
        for found in results[:2]:
            models.assert_same_grads(found, results[2])


@pytest.mark.parametrize("sizes", [(3, 3, 13), (8, 2, 13), (6, 2, 16), (2, 1, 3), (3, 3, 1)], ids=str)
def test_any_mask_or_bias_forward_and_backward_and_followed_too(on_ranks, sizes):
    on_ranks(4, _any_mask_or_bias, *sizes)


def _torch_layers_and_autocast():
    layer = model_zoo.randomise(nn.TransformerEncoderLayer(24, 3, 32, dropout=0.0, batch_first=True))
    x = torch.randn(2, 11, 24, generator=torch.Generator().manual_seed(0))
    if hasattr(torch.overrides, "redispatch_function"):
        assert models.wrap(layer, follow=False).verify(x).ok
    with torch.autocast("cpu", torch.bfloat16):
        assert models.wrap(models.HandWritten(), follow=False).verify(x[..., :4]).ok


def test_torchs_own_layers_and_autocast(on_ranks):
    on_ranks(4, _torch_layers_and_autocast)


def _compiled_layers():
    model, reference, x = models.HandWritten(), models.HandWritten(), model_zoo.inputs(models.FLUX)["hidden_states"]
    models.wrap(model, follow=False)
    for layer in model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    assert oracle.max_error(model(x)[0], reference(x)[0]) < 1e-4
    models.assert_same_grads(*(models.backward(m, {"x": x}) | models.grads(m) for m in (model, reference)))


def test_compiled_layers(on_ranks):
    on_ranks(4, _compiled_layers)


def test_one_log_line_says_so(caplog):
    model = models.HandWritten()
    with caplog.at_level(logging.INFO, "seqpar"):
        seqpar.parallelize(model, seqpar.init(), follow=False)
        for _ in range(2):
            model(torch.ones(1, 3, 4))
    assert ["attention-only" in message for message in caplog.messages] == [True]


def test_what_cannot_be_split_is_refused_by_name():
    mesh, model, linear = seqpar.init(), models.HandWritten(), nn.Linear(4, 4)
    for module in (model, linear):
        seqpar.parallelize(module, mesh, follow=False)
    with pytest.raises(ValueError, match="dropout_p"):
        model(torch.ones(1, 3, 4), dropout_p=0.1)
    with pytest.raises(ValueError, match="Linear cannot be split"):
        linear(torch.ones(4))
    for name, value in {
        "mesh": None,
        "plan": {},
        "backend": "fa9",
        "wire": "int4",
        "follow": 1,
        "pipeline_or_module": 3,
    }.items():
        with pytest.raises(ValueError, match=name):
            seqpar.parallelize(**{"pipeline_or_module": models.HandWritten(), "mesh": mesh, name: value})
