"""What seqpar patches is restored, and a private name that torch has moved fails only the feature that needs it."""

import copy
import ctypes
import functools
import sys
import types
import weakref

import pytest
import torch
from torch.nn.attention import flex_attention

import seqpar
from scripts import model_zoo
from seqpar.models.adapters import patch_attention
from seqpar.torch_private import patches
from tests.support import models, wan
from tests.support.models import WAN
from tests.support.ranks import mesh_of

pytestmark = pytest.mark.on_each_torch


def torch_state():
    frame, base = torch.utils.checkpoint._CheckpointFrame, torch.autograd.function._SingleLevelFunction
    return vars(frame)["__init__"], vars(base).get("apply"), vars(torch.autograd.Function)["apply"]


@pytest.mark.parametrize("options", [{"plan": models.PLAN}, {"follow": True}, {"follow": False}], ids=list)
def test_torch_is_unpatched_between_calls_even_after_an_error(options):
    before, model, x = torch_state(), models.HandWritten(), torch.randn(1, 9, 4)
    mesh = seqpar.init()
    sharding = mesh.sharding
    seqpar.parallelize(model, mesh, **options)
    loss = model(x, checkpointed=True)[0].sum()
    assert torch_state() == before
    loss.backward()
    assert torch_state() == before
    with pytest.raises(ValueError, match="dropout_p"):
        model(x, dropout_p=0.5)
    assert torch_state() == before and mesh.sharding is sharding


def test_inference_by_a_plan_patches_nothing():
    model, seen, flex = models.HandWritten(), [], flex_attention.flex_attention
    model.layers[0].register_forward_hook(lambda *_: seen.append((torch_state(), flex_attention.flex_attention)))
    seqpar.parallelize(model, seqpar.init(), models.PLAN)
    with torch.no_grad():
        model(torch.randn(1, 9, 4))
    assert seen == [(torch_state(), flex)]


def test_the_last_remove_restores_other_libraries_functions(monkeypatch):
    def flash_attn_func(q, k, v):
        return q

    monkeypatch.setattr(patch_attention, "_patchers", weakref.WeakSet())  # ignore models that other tests left wrapped
    library, late_importer = types.ModuleType("flash_attn"), types.ModuleType("late_importer")
    library.flash_attn_func = flash_attn_func
    monkeypatch.setitem(sys.modules, "flash_attn", library)
    monkeypatch.setitem(sys.modules, "late_importer", late_importer)
    first, second, x = models.HandWritten(), models.HandWritten(), torch.randn(1, 9, 4)
    first.kernel = flash_attn_func
    handles = [seqpar.parallelize(model, seqpar.init()) for model in (first, second)]
    first(x), second(x)
    late_importer.kernel = library.flash_attn_func
    assert flash_attn_func not in (library.flash_attn_func, first.kernel)

    handles[0].remove()
    assert first.kernel is flash_attn_func and library.flash_attn_func is not flash_attn_func
    twin = copy.deepcopy(second)
    handles[1].remove()
    assert library.flash_attn_func is late_importer.kernel is flash_attn_func
    assert not hasattr(flex_attention.flex_attention, "seqpar_original")

    twin(x)  # the copy is still wrapped, so it needs the patches again
    assert library.flash_attn_func is not flash_attn_func


def test_remove_restores_diffusers_registry_of_blocks():
    from diffusers.hooks._helpers import TransformerBlockRegistry

    name = "CogVideoXTransformer3DModel"
    model = model_zoo.build(name)
    original = type(model.transformer_blocks[0])
    entry = TransformerBlockRegistry.get(original)
    handle = seqpar.parallelize(model, seqpar.init())
    model(**model_zoo.inputs(name))
    swapped = type(model.transformer_blocks[0])
    assert swapped is not original and TransformerBlockRegistry.get(swapped)
    handle.remove()
    assert swapped not in TransformerBlockRegistry._registry and entry._cls is original


def test_no_call_stays_current_after_two_share_a_backward_pass():
    model = model_zoo.build(WAN)
    handle = seqpar.parallelize(model, seqpar.init())
    wide, narrow = (model_zoo.inputs(WAN, hidden_states=torch.randn(2, 4, 3, 10, width)) for width in (14, 6))
    (model(**wide)[0].sum() + model(**narrow)[0].sum()).backward()
    assert handle.verify(**wide).ok


@pytest.mark.slow
def test_a_moved_private_name_fails_only_the_feature_that_needs_it():
    script = """
import pytest, torch, torch.utils.checkpoint
moved = [
    (torch._C, "_are_functorch_transforms_active"),
    (torch._C, "_set_throw_on_mutable_data_ptr"),
    (torch._C, "_disabled_torch_function_impl"),
    (torch._library.effects, "EffectType"),
    (torch.utils.checkpoint, "_CheckpointFrame"),
    (torch.utils._python_dispatch, "_disable_current_modes"),
]
values = [getattr(owner, name) for owner, name in moved]
for owner, name in moved:
    delattr(owner, name)
import seqpar
for (owner, name), value in zip(moved, values):  # torch's own code still uses the old names
    setattr(owner, name, value)
mesh, q = seqpar.init(), torch.ones(1, 3, 2, 8)
assert torch.allclose(seqpar.attention(q, q, q, mesh=mesh), q)
seqpar.parallelize(model := torch.nn.Linear(8, 8), mesh)
with pytest.raises(RuntimeError, match="seqpar.parallelize needs torch._C._are_functorch_transforms_active"):
    model(q)
with pytest.raises(RuntimeError, match="following .* needs torch._C._set_throw_on_mutable_data_ptr"):
    seqpar.torch_private.wrapper()
print("checked")
"""
    assert "checked" in wan.run("-c", script, cwd=wan.ROOT)


class CopyByAddress(torch.autograd.Function):
    """Reads its input's memory, as a compiled extension does."""

    @staticmethod
    def forward(ctx, x):
        x = x.contiguous()
        copied = torch.zeros(x.shape)
        ctypes.memmove(copied.data_ptr(), x.data_ptr(), x.nbytes)
        return copied

    backward = staticmethod(lambda ctx, grad: grad)


bound_at_import = CopyByAddress.apply


def _functions_bound_early():
    in_a_closure = CopyByAddress.apply

    class Model(torch.nn.Linear):
        of_the_class = CopyByAddress.apply
        static = staticmethod(CopyByAddress.apply)

        def forward(self, x):
            x = super().forward(x)
            for apply in (bound_at_import, in_a_closure, self.of_the_class, self.static, self.own, self.partial):
                x = apply(x.sin())
            return CopyByAddress.apply(x.sin())

    torch.manual_seed(0)
    model, x = Model(4, 4), torch.randn(1, 64, 4)
    model.own, model.partial = CopyByAddress.apply, functools.partial(CopyByAddress.apply)
    expected = model(x)
    (expected_gradient,) = torch.autograd.grad(expected.sum(), model.weight)
    handle = seqpar.parallelize(model, mesh_of(), follow=True)
    (found := model(x)).sum().backward()
    assert any("CopyByAddress" in gather for gather in models.gathers(handle))
    torch.testing.assert_close((found, model.weight.grad), (expected, expected_gradient))
    handle.remove()
    torch.testing.assert_close(model(x), expected)


def test_a_function_gets_full_tensors_wherever_its_apply_was_bound(on_ranks):
    on_ranks(2, _functions_bound_early)


@pytest.mark.parametrize("broken", ["checkpoint", "Function"])
def test_a_patch_that_torch_no_longer_reaches_is_refused_by_name(broken, monkeypatch):
    for name in ("_function_class_to_patch", "_checkpoint_patch_works"):
        monkeypatch.setattr(patches, name, functools.cache(getattr(patches, name).__wrapped__))
    if broken == "checkpoint":
        monkeypatch.setattr(torch.utils.checkpoint, "checkpoint", lambda function, x, **_: function(x))
    else:
        monkeypatch.setattr(patches._Negate, "apply", staticmethod(torch.neg))
    before, model = torch_state(), models.HandWritten()
    seqpar.parallelize(model, seqpar.init(), follow=True)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"following.* needs .*{broken}"):
            model(torch.randn(1, 9, 4))
    assert torch_state() == before
