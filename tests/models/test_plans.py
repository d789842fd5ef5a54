"""Every built-in plan at 2 x 2 on real processes, with a batch of 2 and awkward token counts."""

from unittest import mock

import pytest
import torch
from diffusers.models.modeling_utils import no_init_weights
from torch import randn

import seqpar
from scripts import model_zoo
from scripts.model_zoo import TEXT, WIDTH, B, C, F, H, W, tokens
from scripts.support import oracle
from seqpar.models.modes.builtin_plans import PLANS
from tests.support import models
from tests.support.ranks import mesh_of

ALL = F * H * W


def residuals(count, length):
    return [tokens(length, WIDTH) for _ in range(count)]


# name: (model, config, inputs, how it runs)
VARIANTS = {
    "Wan TI2V": ("Wan3D", {}, lambda: {"timestep": torch.rand(B, ALL) * 999}, "whole-stack"),
    "Wan 2.1 I2V": (
        "Wan3D",
        {"image_dim": TEXT, "added_kv_proj_dim": WIDTH},
        lambda: {"encoder_hidden_states": tokens(512, TEXT), "encoder_hidden_states_image": tokens(257, TEXT)},
        "whole-stack",
    ),
    "Wan, 3 tokens": ("Wan3D", {}, lambda: {"hidden_states": randn(B, C, 3, 2, 2)}, "followed"),
    "VACE, short control": ("WanVACE3D", {}, lambda: {"control_hidden_states": randn(B, 6, 1, 10, 14)}, "whole-stack"),
    "Flux ControlNet": (
        "Flux2D",
        {},
        lambda: {"controlnet_block_samples": residuals(2, 35), "controlnet_single_block_samples": residuals(1, 35)},
        "whole-stack",
    ),
    "Flux, masked": (
        "Flux2D",
        {},
        lambda: {"joint_attention_kwargs": {"attention_mask": randn(42, 42)}},
        "followed",
    ),
    "Qwen edit, ControlNet": (
        "QwenImage2D",
        {"zero_cond_t": True},
        lambda: {"img_shapes": [[(1, 3, 7), (1, 2, 7)]] * B, "controlnet_block_samples": residuals(2, 35)},
        "whole-stack",
    ),
    "Qwen, short prompt": (
        "QwenImage2D",
        {},
        lambda: {"encoder_hidden_states": tokens(3, TEXT), "encoder_hidden_states_mask": None},
        "followed",
    ),
    "Hunyuan token replace": ("HunyuanVideo3D", {"image_condition_type": "token_replace"}, dict, "followed"),
    "CogVideoX, no RoPE": ("CogVideoX3D", {}, lambda: {"image_rotary_emb": None}, "whole-stack"),
    "LTX I2V": ("LTXVideo3D", {}, lambda: {"timestep": torch.rand(B, ALL) * 999}, "whole-stack"),
    "LTX, one timestep": ("LTXVideo3D", {}, lambda: {"timestep": torch.rand(B, 1) * 999}, "whole-stack"),
    "SD3 skips block 0": (
        "SD32D",
        {},
        lambda: {"skip_layers": [0], "block_controlnet_hidden_states": residuals(2, 35)},
        "whole-stack",
    ),
    "Cosmos per frame": ("Cosmos3D", {}, lambda: {"timestep": torch.rand(B, 1, F, 1, 1)}, "followed"),
    "Cosmos ControlNet": ("Cosmos3D", {}, lambda: {"block_controlnet_hidden_states": residuals(2, ALL)}, "followed"),
    "LTX, a mask for each token": ("LTXVideo3D", {}, lambda: {"encoder_attention_mask": randn(B, ALL, 7)}, "followed"),
    "PixArt, no text": (
        "PixArt2D",
        {"caption_channels": None},
        lambda: {"encoder_hidden_states": None, "encoder_attention_mask": None},
        "followed",
    ),
    "PixArt, masked": ("PixArt2D", {}, lambda: {"attention_mask": torch.rand(B, 35) < 0.8}, "followed"),
}


def _forward_and_backward(name):
    model, reference = models.twins(name)
    model.enable_gradient_checkpointing()
    handle = models.wrap(model)
    models.assert_same(model, reference, model_zoo.inputs(name))
    found, expected = (models.backward(m, model_zoo.inputs(name)) | models.grads(m) for m in (model, reference))
    models.assert_same_grads(found, expected)
    assert models.mode(handle) == "whole-stack"


@pytest.mark.parametrize("name", PLANS)
def test_outputs_and_gradients_equal_one_device(on_ranks, name):
    on_ranks(4, _forward_and_backward, name)


def _variant(key):
    short, config, inputs, expected_mode = VARIANTS[key]
    name = f"{short[:-2]}Transformer{short[-2:]}Model"
    model, reference = models.twins(name, **config)
    handle = models.wrap(model)
    models.assert_same(model, reference, model_zoo.inputs(name, **inputs()))
    assert models.mode(handle) == expected_mode
    assert len(models.gathers(handle)) == 1 or not key.startswith(("Cosmos", "Hunyuan")), models.gathers(handle)


@pytest.mark.parametrize("key", VARIANTS)
def test_variants(on_ranks, key):
    on_ranks(4, _variant, key)


def _own_plan(options, expected_mode):
    model, reference = models.HandWritten(), models.HandWritten()
    handle = models.wrap(model, plan=models.PLAN)
    inputs = {"x": model_zoo.inputs(models.FLUX)["hidden_states"], **options}
    models.assert_same(model, reference, inputs)
    models.assert_same_grads(*(models.backward(m, inputs) | models.grads(m) for m in (model, reference)))
    assert models.mode(handle) == expected_mode


@pytest.mark.parametrize(
    ("options", "expected_mode"),
    [
        ({}, "whole-stack"),
        ({"is_causal": True, "checkpointed": True}, "whole-stack"),
        ({"attn_mask": torch.ones(1, 1)}, "attention-only"),
    ],
)
def test_a_plan_of_the_users_own(on_ranks, options, expected_mode):
    on_ranks(4, _own_plan, options, expected_mode)


@torch.no_grad()
def _int8_wire():
    model, x = models.HandWritten(), model_zoo.inputs(models.FLUX)["hidden_states"]
    expected = model(x)[0]
    models.wrap(model, plan=models.PLAN, wire="int8")
    assert 1e-4 < oracle.relative_l2(model(x)[0], expected) < 0.1
    with mock.patch("seqpar.models.wrapped.log") as log:
        assert oracle.max_error(model(x, attn_mask=torch.ones(1, 1))[0], expected) < 1e-4
    return [call.args[0] % call.args[1:] for call in log.warning.call_args_list]


def test_the_int8_wire_is_used_or_named_as_unused(on_ranks):
    (message,), *others = on_ranks(4, _int8_wire)
    assert "attention-only" in message and "wire='int8' not applied" in message and not any(others)


def test_a_plan_that_does_not_fit_is_refused():
    keys, joins = models.PLAN.keys, models.PLAN.joins
    with pytest.raises(ValueError, match="'tokens', which no Cut makes"):
        seqpar.Plan(cuts=[seqpar.Cut("embed", "other")], keys=keys, joins=joins)
    with pytest.raises(ValueError, match=r"embedding.*matches no module"):
        plan = seqpar.Plan(cuts=[seqpar.Cut("embedding", "tokens")], keys=keys, joins=joins)
        seqpar.parallelize(models.HandWritten(), seqpar.init(), plan)


def _real_width():
    with no_init_weights():  # `build` draws them all itself
        model = model_zoo.build(models.WAN, num_attention_heads=40, attention_head_dim=128, ffn_dim=13824)
    inputs = model_zoo.inputs(
        models.WAN, hidden_states=randn(1, C, 2, 32, 32, generator=torch.Generator().manual_seed(0))
    )
    inputs |= {"timestep": inputs["timestep"][:1], "encoder_hidden_states": inputs["encoder_hidden_states"][:1]}
    return models.wrap(model, mesh_of(2, 1)).verify(**inputs)


@pytest.mark.exhaustive
def test_two_blocks_of_the_real_width(on_ranks):
    assert all(report.ok and report.max_abs_error < 1e-4 for report in on_ranks(2, _real_width))
