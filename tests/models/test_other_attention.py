"""Models that call flash-attn or FlexAttention run unedited, with gradients."""

import contextlib
import sys
from unittest import mock

import pytest
import torch
from torch.nn.attention import flex_attention

import seqpar
from scripts import model_matrix
from scripts.support import oracle
from tests.support import models, other_attention
from tests.support.other_attention import HEADS, WORK, CausalStyle, HunyuanStyle, Projections, WanStyle
from tests.support.ranks import mesh_of


def inputs():
    generator = torch.Generator().manual_seed(0)
    return {"x": torch.randn(2, 4, 3, 10, 14, generator=generator), "text": torch.randn(2, 7, 6, generator=generator)}


@contextlib.contextmanager
def flash_attn(with_lse=False):
    name = other_attention.install_flash_attn(with_lse)
    try:
        yield
    finally:
        del sys.modules[name]


def assert_same_in_half_precision(found, expected):
    """The kernels take float16, so a last digit of float32 before them can become one of theirs."""
    assert found.keys() == expected.keys()
    largest = max(x.norm() for x in expected.values())
    for name, x in expected.items():
        assert (found[name] - x).norm() < 2e-3 * max(x.norm(), 1e-2 * largest), name


def step(model, **more):
    WORK.clear()
    x = inputs()["x"].requires_grad_()
    out = model(**inputs() | {"x": x} | more)[0]
    out.square().sum().backward()
    return {"out": out.detach(), "x": x.grad, **models.grads(model)}


def _flash(style, with_lse, degrees, by_heads):
    mesh = mesh_of(*degrees)
    with flash_attn(with_lse):
        expected, alone = step(style()), sum(WORK)
        handle = models.wrap(model := style(), mesh)
        with mock.patch("seqpar.models.adapters.heads.is_head_split_enough", return_value=by_heads):  # as on a GPU
            assert_same_in_half_precision(step(model), expected)
    assert sum(WORK) <= 1.25 * alone / mesh.size
    assert "attention work: 100% on shards" in handle.explain() and len(models.gathers(handle)) == 1


@pytest.mark.parametrize(
    ("style", "with_lse", "degrees", "by_heads"),
    [
        (WanStyle, False, (2, 2), False),
        (WanStyle, True, (2, 1), False),
        (HunyuanStyle, False, (2, 2), False),
        (HunyuanStyle, False, (4, 1), True),
    ],
)
def test_varlen(on_ranks, style, with_lse, degrees, by_heads):
    on_ranks(degrees[0] * degrees[1], _flash, style, with_lse, degrees, by_heads)


def _rollout():
    results = []
    with flash_attn():
        for wrapped in (True, False):
            model = CausalStyle()
            handle = wrapped and models.wrap(model)
            cache = [
                {name: torch.zeros(2, 210, HEADS, 8) for name in "kv"} | {"end": torch.tensor(0)} for _ in range(2)
            ]
            first = step(model, cache=cache)["out"]
            results.append(step(model, cache=cache) | {"first": first, "cache": cache[1]["k"]})
            assert not handle or "attention work: 100% on shards" in handle.explain()
    assert_same_in_half_precision(*results)


def test_dense_over_a_kv_cache(on_ranks):
    on_ranks(4, _rollout)


def _flex():
    model, reference = CausalStyle(), CausalStyle()
    handle = models.wrap(model, mesh_of(2, 1))
    models.assert_same(model, reference, inputs())
    with mock.patch("seqpar.models.adapters.flex._has_kernels", return_value=True):
        models.assert_same(model, reference, inputs())
    assert "attention work: 100% on shards" in handle.explain() and len(models.gathers(handle)) == 1
    # On a GPU torch has this backward pass; here it is there, behind a check of the device.
    with mock.patch.object(flex_attention, "_validate_device"):
        expected = step(reference)
        with mock.patch("seqpar.models.adapters.flex._has_kernels", return_value=True):
            models.assert_same_grads(step(model), expected)
    model.zero_grad()
    models.assert_same_grads(step(model), expected)


def test_flex_attention(on_ranks):
    on_ranks(2, _flex)


class Direct(Projections):
    def __init__(self, attend):
        torch.manual_seed(0)
        super().__init__()
        self.attend = attend

    def forward(self, x):
        q, k, v = super().forward(x)
        return (self.attend(q, k[:, :, :2], v[:, :, :2]),)


def _options():
    def causal(q, k, v, **more):
        out, lse = other_attention.flash.flash_attn_func(q.half(), k.half(), v.half(), causal=True, **more)
        return out + lse.mT[..., None]

    def scored(q, k, v):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out, aux = flex_attention.flex_attention(
            q,
            k,
            v,
            lambda s, b, h, i, j: s + h * (i - j) / 9,
            enable_gqa=True,
            return_aux=flex_attention.AuxRequest(lse=True),
        )
        return out + aux.lse[..., None]

    x = torch.randn(2, 35, 32, generator=torch.Generator().manual_seed(0))
    with flash_attn(with_lse=True), torch.no_grad():
        for attend in (causal, scored):
            handle = models.wrap(model := Direct(attend), mesh_of(2, 1))
            assert oracle.relative_l2(model(x)[0], Direct(attend)(x)[0]) < 1e-3
            assert len(models.gathers(handle)) == 1
        models.wrap(model := Direct(lambda *qkv: causal(*qkv, dropout_p=0.1)), mesh_of(2, 1))
        with pytest.raises(ValueError, match="dropout_p"):
            model(x)


def test_causal_grouped_heads_lse_and_score_mod(on_ranks):
    on_ranks(2, _options)


TOKENS = 512
ENDS = torch.tensor([0, 100, 100, 256, 400, 512], dtype=torch.int32)


def flex(rule, size):
    mask = flex_attention.create_block_mask(rule, None, None, TOKENS, TOKENS, "cpu", BLOCK_SIZE=size)
    return lambda *qkv: flex_attention.flex_attention(
        *(x.transpose(1, 2) for x in qkv), block_mask=mask, enable_gqa=True
    ).transpose(1, 2)


def windowed(q, k, v):
    return other_attention.flash.flash_attn_func(q.half(), k.half(), v.half(), window_size=(40, 8)).float()


def packed(q, k, v):
    return other_attention.imported_varlen(*(x[0].half() for x in (q, k, v)), ENDS, ENDS, 156, 156, causal=True).float()


# How each is called, and the pattern that it reaches.
SPARSE = {
    "window": (lambda: windowed, "window"),
    "packed": (lambda: packed, "packed"),
    "whole tiles": (lambda: flex(lambda b, h, i, j: (i // 64 - j // 64).abs() <= 1, 64), "tiles"),
    "partial tiles": (lambda: flex(lambda b, h, i, j: (j // 50 <= i // 50) & (i - j < 100), 32), None),
}


def _saving(name):
    mesh, (make, kind) = mesh_of(2, 2), SPARSE[name]
    x, results = torch.randn(1, TOKENS, 32, generator=torch.Generator().manual_seed(0)), []
    with flash_attn(), mock.patch.object(flex_attention, "_validate_device"):
        for wrapped in (False, True):
            model = Direct(make())
            handle = wrapped and models.wrap(model, mesh)
            with mock.patch("seqpar.schedulers.attention", wraps=seqpar.schedulers.attention) as spy:
                results.append(models.backward(model, {"x": x}, weight=1e3) | models.grads(model))
        with torch.no_grad(), model_matrix.CountWork() as work:
            results[1]["out"] = model(x)[0]
        results[0]["out"] = Direct(make())(x)[0]
    assert_same_in_half_precision(results[1], results[0])
    assert [call.kwargs["pattern"].kind for call in spy.call_args_list] == ([kind] if kind else [])
    assert len(models.gathers(handle)) == 1
    return work.attention / (2 * TOKENS**2 * 32)


@pytest.mark.parametrize("name", SPARSE)
def test_windows_packed_sequences_and_block_masks_keep_their_saving(on_ranks, name):
    assert 0 < sum(on_ranks(4, _saving, name)) < 0.6
