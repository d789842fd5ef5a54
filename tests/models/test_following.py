"""Models with no plan: the whole stack runs on shards, and whatever else they do gives the one-device result."""

import copy
import ctypes
import dataclasses
import io
import logging
import re
import sys
import types
from unittest import mock

import diffusers
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import seqpar
from scripts import model_matrix, model_zoo
from scripts.support import oracle
from scripts.support.metering import Meter
from seqpar.comm import agreement
from tests.support import models
from tests.support.models import FLUX, WAN
from tests.support.ranks import mesh_of


def tokens(count=35):
    return torch.randn(2, count, 4, generator=torch.Generator().manual_seed(count))


class Middle(models.HandWritten):
    """`step(model, x)` runs between the two layers."""

    def __init__(self, step):
        super().__init__()
        self.step, self.calls = step, 0

    def forward(self, x):
        self.calls += 1
        return (self.head(self.layers[1](self.step(self, self.layers[0](self.embed(x))))),)


def same_with(step, train=True, **options):
    model, reference, inputs = Middle(step), Middle(step), {"x": tokens()}
    handle = models.wrap(model, mesh_of(2, 1), **options)
    for _ in range(2):
        models.assert_same(model, reference, inputs)
    if train:
        models.assert_same_grads(*(models.backward(m, inputs) | models.grads(m) for m in (model, reference)))
    assert model.calls == reference.calls
    return handle


def _matrix():
    return {name: model_matrix.judge(name, mesh_of(2, 1))[0] for name in model_zoo.classes()}


def test_sixty_transformers_are_exact_and_spread_and_none_is_wrong(on_ranks):
    verdicts = on_ranks(2, _matrix)[0]
    others = {name: verdict for name, verdict in verdicts.items() if verdict != "followed"}
    assert not {"WRONG", "refused"} & set(others.values()) and len(others) <= 0.24 * len(verdicts), others


def _work_in_training(name):
    model, reference = models.twins(name)
    inputs, results = model_zoo.inputs(name), []
    models.wrap(model, follow=True)
    for m in (model, reference):
        m.enable_gradient_checkpointing()
        with model_matrix.CountWork() as work:
            results.append((models.backward(m, inputs) | models.grads(m), work))
    models.assert_same_grads(results[0][0], results[1][0])
    assert {type(grad) for grad in results[0][0].values()} == {torch.Tensor}
    return max(results[0][1].shares_of(results[1][1]))


@pytest.mark.parametrize("name", [WAN, FLUX, "HunyuanVideoTransformer3DModel", "LatteTransformer3DModel"])
def test_the_backward_pass_is_exact_and_spread_too(on_ranks, name):
    assert max(on_ranks(4, _work_in_training, name)) <= 1.25 / 4


def _bytes_of_a_block(follow):
    def sent(layers):
        model = model_zoo.build(WAN, num_layers=layers)
        models.wrap(model, mesh_of(2, 1), follow=follow)
        inputs = model_zoo.inputs(WAN, encoder_hidden_states=torch.ones(2, 512, model_zoo.TEXT))
        with Meter() as meter, torch.no_grad():
            model(**inputs)
        return meter.sent.total()

    return sent(2) - sent(1)


def test_a_wan_block_sends_no_more_than_by_its_plan(on_ranks):
    followed, planned = (on_ranks(2, _bytes_of_a_block, follow)[0] for follow in (True, None))
    assert planned <= followed <= 1.05 * planned


def _step_cache(model, x):
    """It judges by all tokens, and keeps a residual from call to call."""
    before = getattr(model, "before", None)
    if before is None or (x - before).abs().mean() / before.abs().mean() > 0.1:
        model.before, model.residual = x.detach(), x.detach().sin()
    return x + model.residual


def _kv_cache(model, x):
    model.keys = torch.cat([getattr(model, "keys", x[:, :0]), x.detach()], 1)
    model.buffer = getattr(model, "buffer", torch.zeros(2, 80, 24)).roll(35, 1)
    model.buffer[:, :35] = x.detach()
    keys = torch.cat([model.keys, model.buffer], 1)[:, None]
    return F.scaled_dot_product_attention(x[:, None], keys, keys)[:, 0]


def _raw_kernel(model, x):
    out = torch.empty_like(x)
    ctypes.memmove(out.view(-1, 24).data_ptr(), x.flip(2).data_ptr(), x.numel() * 4)
    out.numpy()[:, 0] = 0
    return out * len(x.tolist()[0]) / 35


def _copies(model, x):
    torch.save(x, file := io.BytesIO())
    assert "shape" in repr(x) or type(x) is torch.Tensor
    return torch.load(io.BytesIO(file.getvalue())) + copy.deepcopy(x) + torch.from_dlpack(x)


@torch.library.custom_op("tests::reverse", mutates_args=["x"])
def reverse(x: torch.Tensor) -> None:
    x.copy_(x.flip(1))


def _custom_op(model, x):
    reverse(x)
    return x


def _assigned_data(model, x):
    buffer, y = torch.zeros(x.shape), x * 1
    buffer.data, y.data = x.data, y.data * 2
    return y + buffer + float(f"{x[0, 0, 0]:.0f}")


def _gradients_inside(model, x):
    with torch.enable_grad():
        weights = torch.ones(35, 24, requires_grad=True)
        (slope,) = torch.autograd.grad((x.detach() * weights).sin(), weights, torch.ones_like(x))
    if x.requires_grad:
        x.register_hook(lambda grad: torch.from_numpy(grad.numpy().cumsum(1)))
        x.retain_grad()
        model.kept = x
    return x + slope


def _branch(model, x):
    return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cumsum(1) / 9, (x,))


def _code_of_any_kind():
    for step in (_step_cache, _kv_cache, _assigned_data):
        same_with(step)
    assert type(same_with(_gradients_inside)._target.kept.grad) is torch.Tensor
    for step in (_raw_kernel, _copies, _custom_op, _branch):
        same_with(step, train=False)


def test_caches_raw_kernels_and_unknown_operators(on_ranks):
    on_ranks(2, _code_of_any_kind)


def _cpp_kernels():
    def in_cpp(x):
        return torch.from_dlpack(torch.utils.dlpack.to_dlpack(x))

    def sageattn(q, k, v):
        return F.scaled_dot_product_attention(*map(in_cpp, (q, k, v)))

    model = Middle(lambda _, x: torch._C.TensorBase.data_ptr(x))
    models.wrap(model, mesh_of(2, 1))
    with pytest.raises(ValueError, match="custom operator"):
        model(tokens())
    sys.modules["sageattention"] = package = types.ModuleType("sageattention")
    package.sageattn = sageattn
    try:
        handle = same_with(lambda _, x: package.sageattn(x, x, x), train=False)
    finally:
        del sys.modules["sageattention"]
    assert "attention work: 67% on shards" in handle.explain()


def test_cpp_kernels_get_whole_tensors_if_known_and_are_refused_otherwise(on_ranks):
    on_ranks(2, _cpp_kernels)


def _kept_after_remove():
    model, reference, inputs = Middle(_step_cache), Middle(_step_cache), {"x": tokens()}
    handle = models.wrap(model, mesh_of(2, 1))
    models.assert_same(model, reference, inputs)
    assert models.gathers(handle) == ["the model: its output, 1120 bytes"]
    handle.remove()
    assert oracle.max_error(model.residual * 1, reference.residual) < 1e-4
    models.assert_same(model, reference, inputs)
    assert type(model(**inputs)[0]) is torch.Tensor


def test_tensors_that_a_model_keeps_stay_valid(on_ranks):
    on_ranks(2, _kept_after_remove)


@dataclasses.dataclass(frozen=True)
class Result:
    sample: torch.Tensor
    more: dict


class Structured(models.HandWritten):
    def forward(self, x):
        y = self.embed(x)
        return Result(self.layers[0](y), {"features": [y, (y[:, 0], 3)]})


def _outputs_are_plain():
    model = Structured()
    expected = model(tokens())
    models.wrap(model, mesh_of(2, 1))
    found = model(tokens())
    pairs = [(x.sample, x.more["features"][0], x.more["features"][1][0]) for x in (found, expected)]
    assert all(type(a) is torch.Tensor and oracle.max_error(a, b) < 1e-4 for a, b in zip(*pairs))


def test_outputs_are_plain_in_any_container(on_ranks):
    on_ranks(2, _outputs_are_plain)


def _hooks(name):
    mesh, results = mesh_of(2, 1), []
    for wrapped in (True, False):
        model = model_zoo.build(name) if name == WAN else models.HandWritten()
        inputs = model_zoo.inputs(name) if name == WAN else {"x": tokens(), "checkpointed": True}
        first, last = model.blocks if name == WAN else model.layers
        width, seen = 64 if name == WAN else 24, {}
        adapter = model_zoo.randomise(nn.Linear(width, width))
        if wrapped:
            handle = models.wrap(model, mesh)
            model(**inputs)

        def look(module, args, output, seen=seen, adapter=adapter):
            assert type(output) is type(args[0]) is torch.Tensor
            seen["probe"] = adapter(output).norm().detach()

        def edit(module, args, seen=seen):
            seen["input"] = args[0]
            return (args[0] - args[0].mean(1, keepdim=True), *args[1:])

        if dist.get_rank() == 0 or not wrapped:
            first.register_forward_hook(look)
            last.register_full_backward_hook(lambda _, inputs, outputs, seen=seen: seen.update(grad=outputs[0].sum(1)))
        first.register_forward_hook(lambda _, args, output, adapter=adapter: output + adapter(output.roll(1, 1)))
        last.register_forward_pre_hook(edit)
        (model(**inputs)[0].square().mean() + seen["input"].square().mean()).backward()
        results.append(models.grads(model) | {"adapter": adapter.weight.grad} | seen)
    models.assert_same_grads(results[0], {key: results[1][key] for key in results[0]})
    assert ("probe" in results[0]) == ("grad" in results[0]) == (dist.get_rank() == 0)
    assert models.mode(handle) == "followed"


@pytest.mark.parametrize("name", [WAN, "hand-written"])
def test_hooks_see_whole_tensors_on_any_rank_and_train_outside_adapters(on_ranks, name):
    on_ranks(2, _hooks, name)


class Printer(diffusers.hooks.ModelHook):
    def post_forward(self, module, output):
        if dist.get_rank() == 0:
            self.mean = output.mean().item()
        return output


def _more_hooks():
    (model, reference), inputs = models.twins(), model_zoo.inputs(WAN)
    handle = models.wrap(model, mesh_of(2, 1))
    for m in (model, reference):
        diffusers.hooks.HookRegistry.check_if_exists_or_initialize(m.blocks[0]).register_hook(Printer(), "printer")
        m.blocks[1].attn1.register_forward_hook(lambda _, args, output: args[0].mul_(2) is None or None)
        m.blocks[1].norm2.register_forward_pre_hook(lambda _, args: args[0].add_(1) is None or None)
    models.assert_same(model, reference, inputs)
    with torch.inference_mode():
        models.assert_same(model, reference, inputs)
    shapes = []
    with nn.modules.module.register_module_forward_hook(lambda m, args, out: shapes.append(type(out))):
        model(**inputs)
    assert models.mode(handle) == "attention-only" and torch.Tensor in shapes
    handle.remove()
    assert [len(m._forward_hooks) for m in model.modules()] == [len(m._forward_hooks) for m in reference.modules()]


def test_diffusers_hooks_global_hooks_and_hooks_that_write(on_ranks):
    on_ranks(2, _more_hooks)


def _own_calls():
    mesh = mesh_of(2, 1)

    def attend(x, wrapped):
        q = x.tanh().unflatten(2, (3, 8))
        if not wrapped:
            out, lse = oracle.exact(q, q, q, causal=True)
            return (out + lse.mT[..., None]).flatten(2).float()
        out, lse = seqpar.attention(q, q, q, mesh=mesh, causal=True, return_lse=True)
        return (out + lse.mT[..., None]).flatten(2)

    def step(model, x):
        if model is reference:
            return attend(x - x.mean(1, keepdim=True), False)
        return mesh.gather(attend(mesh.shard(mesh.gather(x) - mesh.gather(x).mean(1, keepdim=True)), True))

    def hook(module, args, output):
        assert mesh.gather(torch.tensor([mesh.rank]), 0).tolist() == [0, 1]
        assert mesh.gather(output.float() * 2).shape == (2, 35, 24)
        return attend(output, True)

    model, reference, inputs = Middle(step), Middle(step), {"x": tokens()}
    models.wrap(model, mesh)
    model.layers[1].register_forward_hook(hook)
    reference.layers[1].register_forward_hook(lambda _, args, output: attend(output, False))
    models.assert_same(model, reference, inputs)
    models.assert_same_grads(*(models.backward(m, inputs) | models.grads(m) for m in (model, reference)))
    assert mesh.gather(torch.ones(1, 1)).shape == (1, 2)


def test_mesh_gather_and_seqpar_attention_inside_a_model_or_a_hook(on_ranks):
    on_ranks(2, _own_calls)


def _branches():
    rank = dist.get_rank()
    for step in (lambda _, x: x + (x.mean() if rank else 0), lambda _, x: x + x[:, 20 * rank, None]):
        model = Middle(step)
        models.wrap(model, mesh_of(2, 1))
        with pytest.raises(ValueError, match="the next transfer is"):
            model(tokens())
    same_with(lambda _, x: x)


def test_ranks_that_take_different_branches_raise(on_ranks):
    on_ranks(2, _branches)


def _exchanges_on_a_gpu():
    def count(layers):
        model = model_zoo.build(WAN, num_layers=layers)
        models.wrap(model, mesh_of(2, 1), follow=True)
        torch.manual_seed(0)
        with (
            mock.patch("seqpar.models.sharded.collectives.contract", device_and_arch=lambda _: ("cuda", 90)),
            mock.patch.object(agreement, "_all_gather_ints", wraps=agreement._all_gather_ints) as spy,
        ):
            model(**model_zoo.inputs(WAN))
        return spy.call_count

    return count(1), count(3)


def test_on_a_gpu_the_host_waits_twice_a_call(on_ranks):
    assert on_ranks(2, _exchanges_on_a_gpu) == [(2, 2)] * 2


def _generators_that_differ():
    model, reference = (Middle(lambda _, x: F.dropout(x) + torch.randn(24)) for _ in range(2))
    models.wrap(model, mesh_of(2, 1))
    torch.manual_seed(dist.get_rank())
    found, draw = model(tokens())[0], torch.rand(1)
    torch.manual_seed(0)
    assert oracle.max_error(found, reference(tokens())[0]) < 1e-4 and draw == torch.rand(1)
    model.step = lambda _, x: x
    state = torch.manual_seed(dist.get_rank()).get_state()
    model(tokens())
    assert torch.equal(torch.get_rng_state(), state)


def test_random_numbers_come_from_the_first_ranks_generator(on_ranks):
    on_ranks(2, _generators_that_differ)


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v):
        return (q @ k.mT).softmax(-1) @ v


def _explain():
    with mock.patch("seqpar.models.wrapped.log") as log:
        spread = same_with(lambda model, x: x.roll(1, 1), train=False).explain()
        assert not log.warning.called
        hidden = same_with(lambda model, x: sum(Opaque.apply(x, x, x) for _ in range(2)) / 2, train=False).explain()
    model = model_zoo.build(WAN)
    handle = models.wrap(model, mesh_of(2, 1))
    model(**model_zoo.inputs(WAN))
    return spread, hidden, handle.explain(), [call.args[0] % call.args[1:] for call in log.warning.call_args_list]


def test_explain_gives_the_shares_and_the_gathers_and_one_line_warns(on_ranks):
    (spread, hidden, planned, warnings), other = on_ranks(2, _explain)
    assert re.sub(r"sent \d+", "sent N", spread).splitlines() == [
        "Middle ran followed on 2 ranks",
        "  linear work: 100% on shards, attention work: 100% on shards",
        "  forward: this rank sent N bytes, where plain Ulysses' attention sends 13440",
        "  gathered at the model: roll, 6720 bytes",
        "  gathered at the model: its output, 1120 bytes",
    ]
    assert "attention work: 50% on shards" in hidden and "Opaque, 13440 bytes in 2 calls" in hidden
    assert len(warnings) == 1 and "under 80%" in warnings[0] and not other[3]
    assert "linear work: 95% on shards, attention work: 100% on shards" in planned and "proj_out" in planned


@torch.no_grad()
def _int8_wire():
    model, x = models.HandWritten(), tokens()
    expected = model(x)[0]
    models.wrap(model, mesh_of(2, 1), wire="int8")
    assert 1e-4 < oracle.relative_l2(model(x)[0], expected) < 0.1


def test_the_int8_wire(on_ranks):
    on_ranks(2, _int8_wire)


def _quantised(kind):
    from torchao import quantization

    model, x = models.HandWritten(), tokens()
    granularity = {"granularity": getattr(quantization, kind)()}
    quantization.quantize_(model.layers[0].qkv, quantization.Int8DynamicActivationInt8WeightConfig(**granularity))
    handle = models.wrap(model, mesh_of(2, 1))
    assert handle.verify(x).ok
    return len(models.gathers(handle))


@pytest.mark.parametrize(("kind", "gathers"), [("PerRow", 1), ("PerTensor", 3)])
def test_activations_quantised_by_row_stay_spread_and_by_tensor_share_their_scale(on_ranks, kind, gathers):
    assert on_ranks(2, _quantised, kind) == [gathers] * 2


def _few_tokens_and_autocast():
    model, reference = models.HandWritten(), models.HandWritten()
    handle = models.wrap(model)
    for count in (1, 3, 5):
        inputs = {"x": tokens(count)}
        models.assert_same(model, reference, inputs)
        models.assert_same_grads(*(models.backward(m, inputs) | models.grads(m) for m in (model, reference)))
    with torch.autocast("cpu", torch.bfloat16):
        assert handle.verify(tokens()).ok
    layer = model_zoo.randomise(nn.TransformerEncoderLayer(24, 3, 32, dropout=0.0))
    assert models.wrap(layer).verify(tokens().repeat(1, 1, 6).transpose(0, 1)).ok


def test_fewer_tokens_than_ranks_autocast_and_torchs_own_layers(on_ranks):
    on_ranks(4, _few_tokens_and_autocast)


def _pretrained(name):
    import transformers

    torch.manual_seed(0)
    if name == "facebook/dinov2-small":
        model, inputs = transformers.AutoModel.from_pretrained(name), {"pixel_values": torch.randn(1, 3, 224, 224)}
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        inputs = {"input_ids": torch.randint(5000, (2, 23))}
    with torch.no_grad(), model_matrix.CountWork() as alone:
        expected = model(**inputs)[0]
    models.wrap(model, mesh_of())
    with torch.no_grad(), model_matrix.CountWork() as spread:
        found = model(**inputs)[0]
    return oracle.max_error(found, expected), max(spread.shares_of(alone))


@pytest.mark.parametrize(("name", "ranks"), [("facebook/dinov2-small", 4), ("openai-community/gpt2", 2)])
def test_real_pretrained_weights(on_ranks, name, ranks):
    import huggingface_hub

    try:
        huggingface_hub.snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")
    results = on_ranks(ranks, _pretrained, name)
    assert all(error < 1e-3 and work <= 1.25 / ranks for error, work in results), results


def test_on_one_rank_nothing_is_sharded_or_said(caplog):
    model = Middle(lambda _, x: x if type(x) is torch.Tensor else None)
    with caplog.at_level(logging.INFO, "seqpar"):
        assert seqpar.parallelize(model, seqpar.init(device="cpu")).verify(tokens()).ok
    assert not caplog.messages
