"""The node in a real ComfyUI server, on CPU. Set SEQPAR_COMFYUI to a checkout, as docs/comfyui.md describes."""

import json
import re

import pytest

from scripts.support import oracle
from tests.comfyui import real_server
from tests.comfyui.real_server import Node
from tests.support import wan

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not real_server.CHECKOUT, reason="SEQPAR_COMFYUI names no checkout")]
# The width of each model's text, and the shapes of its latents.
INPUTS = {
    "wan": (4096, "1 16 5 30 34"),
    "qwen": (3584, "1 16 1 14 18"),
    "ltx2": (128, "1 128 3 5 7, 1 8 9 16"),
    "h3": (64, "1 24 5 30 34, 1 32 2 9"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with real_server.serving(tmp_path_factory.mktemp("comfyui")) as running:
        yield running


def load(name):
    return Node("UNETLoader", unet_name=f"{name}.safetensors", weight_dtype="default")


def with_lora(model, name, strength=1.0, kind="LoraLoaderModelOnly"):
    return Node(kind, model=model, lora_name=f"{name}.safetensors", strength_model=strength)


def spread(model, gpus="0,1"):
    return Node("SeqparSequenceParallel", model=model, gpus=gpus, attention="exact")


def sampled(model, family="wan", latents=None, steps=2, span=(0, 99), cfg=1.0, seed=1):
    width, shapes = INPUTS[family]
    positive, negative = (Node("TestConditioning", width=width, seed=n) for n in (1, 2))
    return Node(
        "KSamplerAdvanced", model=model, positive=positive, negative=negative, cfg=cfg, noise_seed=seed, steps=steps,
        latent_image=latents or Node("TestLatents", shapes=shapes), add_noise="disable" if latents else "enable",
        sampler_name="euler", scheduler="simple", start_at_step=span[0], end_at_step=span[1],
        return_with_leftover_noise="enable",
    )  # fmt: skip


def compare(server, build, tolerance=1e-5):
    """`build(node)` makes the graph. The plain run comes last, so it also shows that the model is left as it was."""
    found, expected = server.run(build(spread)), server.run(build(lambda model: model))
    assert found.latents is not None and expected.latents is not None, found.log + expected.log
    assert oracle.relative_l2(found.latents, expected.latents) < tolerance
    assert "ran followed on 2 ranks" in found.log and "seqpar" not in expected.log
    return found


def test_two_experts_with_three_loras_and_then_with_another_strength(server):
    def build(node, strength=1.0):
        high = with_lora(node(with_lora(load("wan_high"), "a")), "b", strength)
        low = node(Node("ModelSamplingSD3", model=with_lora(load("wan_low"), "c"), shift=5.0))
        return sampled(low, latents=sampled(high, steps=4, span=(0, 2), cfg=3.0), steps=4, span=(2, 99))

    first, second = compare(server, build), compare(server, lambda node: build(node, -1.0))
    assert oracle.relative_l2(first.latents, second.latents) > 1e-2
    assert all(first.log.count(x) == 2 and x not in second.log for x in ("Creating deepclone", "its first call"))


def test_the_manuals_workflow_with_small_files(server):
    graph = json.loads((wan.ROOT / "examples/comfyui_wan2.2_t2v.json").read_text())
    small = {"1": {"unet_name": "wan_high.safetensors"}, "2": {"lora_name": "a.safetensors"}}
    small |= {"5": {"unet_name": "wan_low.safetensors"}, "6": {"lora_name": "b.safetensors"}}
    small |= {"12": {"width": 128, "height": 96, "length": 9}}

    def build(node, key="14"):
        kind, given = graph[key]["class_type"], graph[key]["inputs"]
        if kind == "CLIPTextEncode":
            return Node("TestConditioning", width=4096, seed=1)
        inputs = {name: build(node, x[0]) if isinstance(x, list) else x for name, x in given.items()}
        return node(inputs["model"]) if kind.startswith("Seqpar") else Node(kind, **inputs | small.get(key, {}))

    compare(server, build)


@pytest.mark.parametrize("family", ["qwen", "ltx2", "h3"])
def test_other_models(server, family):
    log = compare(server, lambda node: sampled(node(load(family)), family)).log
    assert all(int(share) > 90 for share in re.findall(r"work: (\d+)% on shards", log))


@pytest.mark.parametrize("format", ["int8", "fp8"])
@pytest.mark.parametrize(("name", "family"), [("wan_high", "wan"), ("h3", "h3")])
def test_quantised_models_send_little_more_than_ulysses(server, name, family, format):
    """An input's rounding amplifies the last bit of what comes before it, so the results agree less closely."""
    model = Node("TestWithMatmuls", model=load(f"{name}_{format}"))
    log = compare(server, lambda node: sampled(node(model), family), tolerance=1e-2).log
    sent, ulysses = map(int, re.search(r"sent (\d+) bytes, where plain Ulysses' attention sends (\d+)", log).groups())
    print(f"{name} in {format}: {sent / ulysses:.3f} times Ulysses' bytes", re.search("linear work.*", log)[0])
    assert sent <= 1.1 * ulysses and "gathered at model.blocks" not in log


@pytest.mark.parametrize("format", ["int8", "fp8", "nvfp4"])
def test_a_lora_on_quantised_weights(server, format):
    """ComfyUI rounds the merged weights at random, so each copy must draw the same numbers."""
    compare(server, lambda node: sampled(node(with_lora(load(f"wan_high_{format}"), "a"))), tolerance=1e-3)


EVERY_STEP = {"start_percent": 0, "end_percent": 1}
AROUND = {
    "a step cache": ("EasyCache", {"reuse_threshold": 3.0, "verbose": False, **EVERY_STEP}),
    "skip-layer guidance": (
        "SkipLayerGuidanceDiT",
        {"double_layers": "1", "single_layers": "", "scale": 2, "rescaling_scale": 0, **EVERY_STEP},
    ),
    "context windows": (
        "WanContextWindowsManual",
        {"context_length": 9, "context_overlap": 4, "context_schedule": "standard_static", "context_stride": 1}
        | {"closed_loop": False, "fuse_method": "pyramid", "freenoise": False}
        | {"retain_first_frame": False, "split_conds_to_windows": False},
    ),
    **{f"offloading on {x} copies": ("TestPartlyLoaded", {"copies": x}) for x in ("all", "first", "other")},
}


@pytest.mark.parametrize("name", AROUND)
def test_stock_nodes_after_it(server, name):
    kind, inputs = AROUND[name]
    compare(server, lambda node: sampled(Node(kind, model=node(with_lora(load("wan_high"), "a")), **inputs), steps=5))


def test_cancel_and_then_another_prompt(server):
    outcome = server.run(sampled(Node("TestCancelled", model=spread(load("wan_high")))))
    assert "execution_interrupted" in outcome.messages
    compare(server, lambda node: sampled(node(load("wan_high")), seed=2))


def test_three_ranks(server):
    found, expected = (server.run(sampled(x, seed=3)) for x in (spread(load("wan_low"), "0,1,2"), load("wan_low")))
    assert "on 3 ranks" in found.log and oracle.relative_l2(found.latents, expected.latents) < 1e-5


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: with_lora(model, "a", kind="LoraLoaderBypassModelOnly"), "bypass LoRA"),
        (lambda model: Node("TorchCompileModel", model=model, backend="inductor"), "TorchCompileModel"),
    ],
)
def test_what_cannot_be_mirrored_is_refused_and_the_next_prompt_works(server, change, reason):
    outcome = server.run(sampled(change(spread(load("wan_high")))))
    assert outcome.latents is None and reason in outcome.messages
    compare(server, lambda node: sampled(node(load("wan_high")), seed=len(reason)))
