"""A wrapped model with the rest of torch and diffusers."""

import copy
import gc
import tempfile
from unittest import mock

import accelerate
import diffusers
import peft
import pytest
import torch
import torch.distributed as dist
from diffusers.hooks import apply_group_offloading
from torch import nn

import seqpar
import seqpar_kernels
from scripts import model_zoo
from scripts.support import oracle
from seqpar.comm import agreement
from seqpar.models.modes.builtin_plans import PLANS
from tests.support import models
from tests.support.models import FLUX, WAN
from tests.support.ranks import mesh_of

HUNYUAN = "HunyuanVideoTransformer3DModel"


def add_lora(model):
    torch.manual_seed(0)
    targets = ["to_q", "to_v", "proj_out", "patch_embedding", "x_embedder"]
    model.add_adapter(peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))


class Int8Linear(nn.Module):
    """Stands for a quantisation library's layer: it replaces the module and holds integer weights."""

    def __init__(self, linear):
        super().__init__()
        self.register_buffer("scale", linear.weight.detach().abs().amax(1) / 127)
        self.codes = nn.Parameter((linear.weight / self.scale[:, None]).round().to(torch.int8), requires_grad=False)
        self.bias = linear.bias

    def forward(self, x):
        return x @ self.codes.T.float() * self.scale + self.bias


def quantise(model):
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear) and "embedder" not in name:
            model.set_submodule(name, Int8Linear(module))


CPU = torch.device("cpu")
CHANGES = {
    "LoRA": add_lora,
    "fused QKV": lambda model: model.fuse_qkv_projections(),
    "int8 layers": quantise,
    "fp8 storage": lambda model: model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32),
    "model offload": lambda model: accelerate.cpu_offload_with_hook(model, CPU),
    "sequential offload": lambda model: accelerate.cpu_offload(model, CPU),
    "block offload": lambda model: apply_group_offloading(model, CPU, CPU, "block_level", 1),
    "leaf offload": lambda model: apply_group_offloading(model, CPU, CPU, "leaf_level"),
}


def _before_or_after(name, change):
    inputs = model_zoo.inputs(name)
    for before, follow in ((True, None), (False, None), (name == WAN, True)):
        model, reference = models.twins(name)
        CHANGES[change](reference)
        if before:
            CHANGES[change](model)
        handle = models.wrap(model, follow=follow)
        if not before:
            model(**inputs)
            CHANGES[change](model)
        for _ in range(2):
            models.assert_same(model, reference, inputs)
        assert models.mode(handle) == ("followed" if follow or change == "int8 layers" else "whole-stack")
        assert len(models.gathers(handle)) == 1
        handle.remove()
        models.assert_same(model, reference, inputs)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", [WAN, FLUX])
def test_before_or_after_wrapping(on_ranks, name, change):
    on_ranks(4, _before_or_after, name, change)


def _compiled(name, backend, before):
    torch._dynamo.reset()
    model, reference = models.twins(name)
    handles = []
    steps = [
        lambda: handles.append(models.wrap(model, mesh_of(2, 1))),
        lambda: [
            x.compile(fullgraph=True, backend=backend)
            for x in model.modules()
            if "TransformerBlock" in type(x).__name__
        ],
    ]
    for step in steps[::-1] if before else steps:
        step()
    inputs = model_zoo.inputs(name)
    models.assert_same(model, reference, inputs)
    with torch.compiler.set_stance("fail_on_recompile"):
        models.assert_same(model, reference, inputs | {"timestep": inputs["timestep"] / 2})
    assert models.mode(handles[0]) == "whole-stack"
    if name == WAN:  # another resolution
        models.assert_same(model, reference, inputs | {"hidden_states": inputs["hidden_states"][..., :6]})


@pytest.mark.parametrize(
    ("name", "backend", "before"),
    [
        pytest.param(WAN, "inductor", False, marks=pytest.mark.exhaustive),
        (WAN, "aot_eager", False),
        (FLUX, "aot_eager", True),
        ("SD3Transformer2DModel", "aot_eager", False),
    ],
)
def test_compiled_blocks_do_not_recompile(on_ranks, name, backend, before):
    on_ranks(2, _compiled, name, backend, before)


def _whole_model_compiled():
    model, reference = models.twins()
    handle = models.wrap(model, mesh_of(2, 1))
    compiled = torch.compile(model, backend="eager")
    for _ in range(2):
        models.assert_same(compiled, reference, model_zoo.inputs(WAN))
    assert models.mode(handle) == "whole-stack"


def test_compiling_the_whole_model(on_ranks):
    on_ranks(2, _whole_model_compiled)


def _cache(name, kind, before, follow):
    state = {"timestep": 0}
    config = {
        "first block": lambda: diffusers.FirstBlockCacheConfig(threshold=0.1),
        "broadcast": lambda: diffusers.PyramidAttentionBroadcastConfig(
            spatial_attention_block_skip_range=2, current_timestep_callback=lambda: 500
        ),
        "Taylor": lambda: diffusers.TaylorSeerCacheConfig(
            cache_interval=2, disable_cache_before_step=1, taylor_factors_dtype=torch.float32
        ),
    }[kind]
    model, reference = models.twins(name)
    plain, inputs = model_zoo.build(name), model_zoo.inputs(name)
    reference.enable_cache(config())
    if before:
        model.enable_cache(config())
    handle = models.wrap(model, follow=follow)
    if not before:
        model.enable_cache(config())
    skipped = []
    # Only the first tokens change, so a rank that judged by its own would decide otherwise than its peers.
    for state["timestep"], change in enumerate([0, 0.02, 0.1, 3, 0.02, 5]):
        x = inputs["hidden_states"]
        x.flatten(2)[:, :, :70] += change if x.ndim == 5 else 0
        x[:, :9] += change if x.ndim == 3 else 0
        with torch.no_grad(), model.cache_context("cond"), reference.cache_context("cond"):
            found, expected = model(**inputs)[0], reference(**inputs)[0]
            skipped.append(oracle.max_error(expected, plain(**inputs)[0]) > 1e-4)
        assert oracle.max_error(found, expected) < 1e-4
    assert any(skipped) and not all(skipped[1:]), skipped
    assert models.mode(handle) == ("followed" if follow else "whole-stack")
    assert all("only sums" in place for place in models.gathers(handle)[:-1])


@pytest.mark.parametrize(
    ("name", "kind", "before", "follow"),
    [
        (WAN, "first block", True, None),
        (WAN, "first block", False, True),
        (HUNYUAN, "first block", False, True),
        (FLUX, "broadcast", False, None),
        (FLUX, "Taylor", True, None),
        (FLUX, "Taylor", False, True),
    ],
)
def test_step_caches_skip_as_on_one_device(on_ranks, name, kind, before, follow):
    on_ranks(4, _cache, name, kind, before, follow)


def _attention_backends():
    model, reference = models.twins()
    inputs = model_zoo.inputs(WAN)
    handle = models.wrap(model)
    for choice in ("flex", "_native_math", "native"):
        model.set_attention_backend(choice)
        with mock.patch("seqpar.schedulers.attention", wraps=seqpar.schedulers.attention) as spy:
            models.assert_same(model, reference, inputs) if choice == "native" else model(**inputs)
        assert spy.call_args.kwargs["backend"] == ("reference" if choice == "_native_math" else "auto")
        assert model.blocks[0].attn1.processor._attention_backend == choice
    model.reset_attention_backend()
    registry, active = diffusers.models.attention_dispatch._AttentionBackendRegistry, []
    model.proj_out.register_forward_hook(lambda *_: active.append(registry.get_active_backend()[0]))
    with (
        diffusers.attention_backend("_native_math"),
        mock.patch("seqpar.schedulers.attention", wraps=seqpar.schedulers.attention) as spy,
    ):
        model(**inputs)
    assert active == ["_native_math"] and spy.call_args.kwargs["backend"] == "reference"
    model.blocks[0].attn1.processor._attention_backend = "_flash_3"
    with pytest.raises(ValueError, match="'fa3' cannot serve"):
        model(**inputs)
    handle.remove()
    models.wrap(model, plan=PLANS[WAN])
    model.blocks[0].attn1.set_processor(lambda attn, x, *_: attn.to_v(x))
    with pytest.raises(ValueError, match=r"attn1.*without calling scaled_dot_product_attention"):
        model(**inputs)


def test_attention_backends_are_mapped_and_a_bypass_raises(on_ranks):
    on_ranks(4, _attention_backends)


def _cross_attention():
    key_counts = []

    def forward(q, k, v, *, scale, causal, key_mask):
        key_counts.append(k.shape[1])
        return seqpar_kernels.attention(q, k, v, scale=scale, backend="reference")

    seqpar_kernels.register_backend("counting", forward)
    model, reference = models.twins()
    models.wrap(model, mesh_of(2, 1), backend="counting")
    models.assert_same(model, reference, model_zoo.inputs(WAN))
    assert key_counts.count(model_zoo.WORDS) == len(model.blocks)


def test_cross_attention_runs_on_the_chosen_backend(on_ranks):
    on_ranks(2, _cross_attention)


class Around(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.inner = block

    def forward(self, *args):
        return self.inner(*args)


def _rearranged():
    model, reference = models.twins()
    handle, inputs = models.wrap(model), model_zoo.inputs(WAN)
    for m in (model, reference):
        m.blocks.append(model_zoo.build(WAN).blocks[0])
    models.assert_same(model, reference, inputs)
    assert models.mode(handle) == "whole-stack"
    model.blocks[1] = Around(model.blocks[1])
    models.assert_same(model, reference, inputs)
    assert models.mode(handle) == "followed"


def test_blocks_added_or_wrapped_later_never_attend_locally(on_ranks):
    on_ranks(4, _rearranged)


def _lifetime():
    model, reference = models.twins()
    other, inputs = model_zoo.build(WAN), model_zoo.inputs(WAN)
    before = [(type(module), set(vars(module))) for module in model.modules()]
    handle = models.wrap(model)
    models.wrap(other, mesh_of(1, 2, dp=2))
    for size in (14, 6, 14):
        for wrapped in (model, other):
            models.assert_same(wrapped, reference, inputs | {"hidden_states": inputs["hidden_states"][..., :size]})
    assert list(model.state_dict()) == list(reference.state_dict())
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        models.assert_same(type(reference).from_pretrained(folder), reference, inputs)
    with pytest.raises(ValueError, match="already parallelized"):
        models.wrap(model)
    assert handle.verify(**inputs).ok
    with mock.patch("seqpar.schedulers.attention", lambda q, k, v, **_: oracle.exact(q, k, v)[0].float()):
        report = handle.verify(**inputs)  # attention to local keys alone
    assert not report.ok and report.max_abs_error > 1e-2
    twin = copy.deepcopy(model)
    handle.remove()
    handle.remove()
    assert [(type(module), set(vars(module))) for module in model.modules()] == before
    models.assert_same(twin, reference, inputs)


def test_resolutions_two_meshes_saving_copying_verify_and_remove(on_ranks):
    on_ranks(4, _lifetime)


def _different_inputs():
    model, inputs, odd = model_zoo.build(WAN), model_zoo.inputs(WAN), dist.get_rank() == 1
    models.wrap(model)
    x, bias = inputs["hidden_states"], model.proj_out.bias.data
    with (
        mock.patch.object(model.proj_out, "bias", nn.Parameter(bias + odd)),
        pytest.raises(ValueError, match="weights' checksum"),
    ):
        model(**inputs)
    model(**inputs)
    weight = model.blocks[1].ffn.net[2].weight
    with mock.patch("seqpar.models.fingerprint._SAMPLED", 1000):
        for edited, where in ((weight.data, ...), (weight.detach(), (3, 5))):  # torch counts only the second
            kept = edited.clone()
            if odd:
                edited[where] += 1
            with pytest.raises(ValueError, match="weights' checksum"):
                model(**inputs)
            edited.copy_(kept)
            model(**inputs)
    swapped = x.clone()
    swapped[0, 0, 0, 0, :2] = x[0, 0, 0, 0, :2].flip(0)
    for different in (x + 1e-6, swapped, x.flip(0), x[..., :6], x.double(), None):
        with pytest.raises(ValueError, match=r"hidden_states is .* on rank 1\b"):
            model(**inputs | {"hidden_states": different if odd else x})
    with mock.patch.object(agreement, "_all_gather_ints", wraps=agreement._all_gather_ints) as spy:
        model(**inputs)
    assert spy.call_count == 1


def test_different_inputs_or_weights_raise_on_every_rank_for_one_exchange(on_ranks):
    on_ranks(4, _different_inputs)


def _leaks():
    mesh, model, x = mesh_of(2, 1), models.HandWritten(), torch.ones(1, 5, 4)

    def census():
        gc.collect()
        return len(gc.get_objects()), len(dist.distributed_c10d._world.pg_map)

    def cycle(steps):
        handle = seqpar.parallelize(model, mesh, models.PLAN)
        models.backward(model, {"x": x})
        with torch.no_grad():
            for _ in range(steps):
                model(x)
        during = census() if steps else None
        handle.remove()
        return during

    during, after = cycle(1), census()
    for before, later in ((during, cycle(300)), (after, [cycle(0) for _ in range(100)] and census())):
        assert later[0] - before[0] < 100 and later[1] == before[1], (before, later)  # under one object a round
    assert not any(p._backward_hooks for p in model.parameters())


def test_nothing_leaks_over_300_steps_or_100_wraps(on_ranks):
    on_ranks(2, _leaks)


def _fused_norms(per_token, follow):
    model, reference = models.twins(num_layers=1)
    inputs = model_zoo.inputs(WAN, **{"timestep": torch.rand(2, 105)} if per_token else {})
    handle = models.wrap(model, mesh_of(2, 1), fuse_norms=True, follow=follow)
    with torch.no_grad():
        model(**inputs)  # the kernels prove themselves against the plain operations
    with mock.patch("torch.layer_norm", wraps=torch.layer_norm) as spy, torch.no_grad():
        model(**inputs)
    assert spy.call_count == 1  # norm_out remains
    assert models.mode(handle) == ("followed" if follow else "whole-stack") and len(models.gathers(handle)) == 1
    models.assert_same(model, reference, inputs)
    models.assert_same_grads(models.backward(model, inputs), models.backward(reference, inputs))
    handle.remove()
    assert [type(m) for m in model.modules()] == [type(m) for m in reference.modules()]


@pytest.mark.skipif(torch.cuda.is_available(), reason="these ranks are on CPU, which needs Triton's interpreter")
@pytest.mark.parametrize(("per_token", "follow"), [(False, None), (True, None), (True, True)])
def test_fused_norms(on_ranks, per_token, follow):
    pytest.importorskip("triton")
    on_ranks(2, _fused_norms, per_token, follow)


@pytest.mark.parametrize(
    ("device", "stock", "fused"), [("cuda", True, True), ("cuda", False, False), ("cpu", True, False)]
)
def test_norms_are_fused_by_default_for_stock_wan_on_a_gpu(monkeypatch, device, stock, fused):
    pytest.importorskip("triton")
    model = model_zoo.build(WAN)
    if not stock:
        model.blocks[1] = Around(model.blocks[1])
    monkeypatch.setattr(seqpar_kernels.contract, "device_and_arch", lambda _: (device, 90))
    with mock.patch("seqpar.wan.extension.FusedNorms") as fusion:
        seqpar.parallelize(model, seqpar.init())
    assert fusion.called == fused
