"""The node against a stand-in of ComfyUI's hooks, with its threads on the CPU."""

import gc
import itertools
import sys
import threading
import weakref

import pytest
import torch
from torch import nn

from scripts.support import oracle
from tests.comfyui import standin
from tests.comfyui.standin import Patcher, sample, with_lora, with_options

SHARED_BY_THE_THREADS = itertools.count(1)


@pytest.fixture
def node(monkeypatch):
    return standin.install(monkeypatch)


@pytest.fixture
def model():
    return Patcher("cpu")


def assert_close(found, expected):
    assert oracle.relative_l2(found, expected) < 1e-5


@pytest.mark.parametrize("gpus", ["all", "0, 1, 2"])
def test_loras_before_and_after_the_node_reach_every_copy_and_no_other_branch(node, model, gpus):
    plain, loads = sample(model), Patcher.loads
    for seed in (1, 3):
        found = sample(with_lora(node(with_lora(model, 0), gpus), seed))
        assert_close(found, sample(with_lora(with_lora(model, 0), seed)))
        assert oracle.relative_l2(found, plain) > 0.01
    ranks = 2 if gpus == "all" else 3
    assert Patcher.loads == loads + ranks - 1 and torch.equal(sample(model), plain)
    assert f"Denoiser ran followed on {ranks} ranks" in node.shown[-1] and "100% on shards" in node.shown[-1]
    assert "its first call was within" in node.shown[-1]


def test_a_step_cache_runs_once_on_whole_tensors_even_if_it_is_added_during_the_run(node, model):
    def cached(patcher):
        results = []

        def cache(executor, x, options):
            assert type(x) is torch.Tensor and threading.current_thread() is threading.main_thread()
            results.append(results[-1] if len(results) % 2 else executor(x, options))
            return results[-1]

        def add_cache(executor, noise):
            standin.add_wrapper(standin.INNER, "cache", cache, executor.class_obj.model_options, True)
            return executor(noise)

        patcher = patcher.clone()
        patcher.add_wrapper_with_key(standin.OUTER, "cache", add_cache)
        found = sample(patcher, steps=4)
        assert len(results) == 4
        return found

    assert_close(cached(node(model)), cached(model))


def counting_closure():
    calls = 0

    def scale(x):
        nonlocal calls
        calls += 1
        return x * (1 + calls / 10)

    return scale


class CountingObject:
    def __init__(self):
        self.shift = torch.zeros(standin.WIDTH)

    def add(self, x):
        self.shift = self.shift + 0.1
        return x + self.shift


@pytest.mark.parametrize("make", [counting_closure, lambda: CountingObject().add])
def test_a_patchs_state_advances_as_on_one_card(node, model, make):
    assert_close(*(sample(with_options(x, after_block=make()), steps=3) for x in (node(model), model)))


def test_an_attention_patch_is_kept(node, model):
    def sharper(attention, q, k, v):
        return attention(q * 9, k, v)

    found, expected = (sample(with_options(x, optimized_attention_override=sharper)) for x in (node(model), model))
    assert_close(found, expected)
    assert oracle.relative_l2(found, sample(model)) > 1e-3


@pytest.mark.parametrize("on_the_main_thread", [True, False])
def test_cancel_on_any_thread_and_then_another_prompt(node, model, on_the_main_thread):
    def cancel(x):
        if (threading.current_thread() is threading.main_thread()) == on_the_main_thread:
            raise InterruptedError
        return x

    with pytest.raises(InterruptedError):
        sample(with_options(node(with_lora(model, 0)), after_block=cancel))
    assert_close(sample(node(model)), sample(model))


def keeps_an_activation():
    kept = []
    return lambda x: kept.append(x) or x


def holds_a_model():
    layer = nn.Identity()
    return lambda x: layer(x)


def first_block(patcher):
    return patcher.model.diffusion_model.blocks[0]


REFUSED = {
    "its loader does not say": lambda x: setattr(x, "cached_patcher_init", None),
    "injection 'bypass'": lambda x: x.injections.update(bypass=[object()]),
    "hook LoRA": lambda x: x.hook_patches.update(hook={}),
    "wrapper around head": lambda x: x.weight_wrapper_patches.update(head=[]),
    "CFG Split": lambda x: x.additional_models.update(multigpu=[x]),
    "TorchCompileModel": lambda x: x.add_wrapper_with_key(standin.APPLY, "torch.compile", None),
    "diffusion_model.head is replaced": lambda x: x.object_patches.update({"diffusion_model.head": nn.Identity()}),
    "moved it to meta": lambda x: setattr(x, "load_device", torch.device("meta")),
    "blocks.0.out has been replaced by a Identity": lambda x: setattr(first_block(x), "out", nn.Identity()),
    "blocks.0 has a module hook": lambda x: first_block(x).register_forward_hook(lambda *_: None),
    "the forward of blocks.0 has been replaced": lambda x: setattr(first_block(x), "forward", lambda x, _: x),
    "its forward pass has been replaced": lambda x: setattr(x.model.diffusion_model, "_forward", lambda x, _: x),
    "differs from one card's": lambda x: first_block(x).out.weight.data.mul_(2),
    "after_block.*layer holds a model": lambda x: x.model_options["transformer_options"].update(
        after_block=holds_a_model()
    ),
    "after_block.*keeps an activation": lambda x: x.model_options["transformer_options"].update(
        after_block=keeps_an_activation()
    ),
    "draws from the CPU's random generator": lambda x: x.model_options["transformer_options"].update(
        after_block=lambda x: x + torch.rand(())
    ),
    "which cannot be copied": lambda x: x.model_options["transformer_options"].update(lock=threading.Lock()),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_would_reach_only_one_copy_is_refused_by_name(node, model, reason):
    REFUSED[reason](spread := node(model))
    with pytest.raises(ValueError, match=reason):
        sample(spread)
    assert_close(sample(node(Patcher("cpu"))), sample(Patcher("cpu")))


def test_a_later_setting_or_patch_is_compared_again_and_a_lora_is_not(node, model, caplog):
    caplog.set_level("INFO", "seqpar")
    sample(node(model))
    sample(node(with_lora(model, 0)))
    assert caplog.text.count("its first call") == 1
    with pytest.raises(ValueError, match="two equal calls differ"):
        sample(with_options(node(model), after_block=lambda x: x * next(SHARED_BY_THE_THREADS)))
    model.model.diffusion_model.gain = 2.0
    with pytest.raises(ValueError, match="differs from one card's"):
        sample(node(model))


def test_the_patcher_that_loaded_a_copy_outlives_the_run(node, model, monkeypatch):
    """ComfyUI offloads a model through a weak reference to that patcher, and takes the LoRAs from it."""
    loaded = []

    def load(patchers, **_):
        loaded.extend(map(weakref.ref, patchers))

    monkeypatch.setattr(sys.modules["comfy.model_management"], "load_models_gpu", load)
    for seed in (0, 1):
        sample(node(with_lora(model, seed)))
    gc.collect()
    assert loaded[0]() is None and loaded[1]().patches.keys() == with_lora(model, 1).patches.keys()


def test_a_model_without_the_hook_is_refused(node):
    class Unhooked(standin.Denoiser):
        forward = standin.Denoiser._forward

    with pytest.raises(ValueError, match="Unhooked has no DIFFUSION_MODEL hook"):
        sample(node(Patcher("cpu", Unhooked)))


def test_a_comfyui_that_lacks_a_hook_is_refused(node, model, monkeypatch):
    monkeypatch.delattr(sys.modules["comfy.sampler_helpers"], "estimate_memory")
    with pytest.raises(ValueError, match=r"has no comfy\.sampler_helpers\.estimate_memory"):
        node(model)


def test_a_comparison_that_does_not_fit_one_card_is_skipped_and_said(node):
    class Large(standin.Denoiser):
        def _forward(self, x, options):
            if type(self.embed(x)) is torch.Tensor and "optimized_attention_override" in options:
                raise torch.OutOfMemoryError
            return super()._forward(x, options)

    model = Patcher("cpu", Large)
    assert_close(sample(node(model)), sample(model))
    assert "not compared with one card's" in node.shown[-1]


@pytest.mark.parametrize("gpus", ["", "0", "0,0", "both", "0,-1"])
def test_bad_gpus_are_refused(node, model, gpus):
    with pytest.raises(ValueError, match="gpus must"):
        node(model, gpus)
