"""Gradients of a wrapped model equal one device's, however it is trained."""

import functools
import math

import peft
import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from scripts import model_zoo
from seqpar.models.modes.builtin_plans import PLANS
from tests.support import models
from tests.support.models import WAN
from tests.support.ranks import mesh_of


def batch(replica, width):
    generator = torch.Generator().manual_seed(100 * replica + width)
    return model_zoo.inputs(WAN, hidden_states=torch.randn(2, 4, 3, 10, width, generator=generator))


def _train(degrees, steps):
    torch._dynamo.reset()
    mesh, (model, reference) = mesh_of(*degrees), models.twins()
    runner, groups = model, init_device_mesh("cpu", (mesh.dp, mesh.size), mesh_dim_names=("dp", "sequence"))
    for step in steps.split():
        if step in ("wrap", "follow"):
            handle = models.wrap(runner, mesh, follow=step == "follow" or None)
        elif step == "checkpoint":
            model.enable_gradient_checkpointing()
        elif step == "reentrant":
            model.enable_gradient_checkpointing(functools.partial(checkpoint, use_reentrant=True))
        elif step == "wrappers":
            for index, block in enumerate(model.blocks):
                model.blocks[index] = checkpoint_wrapper(block)
        elif step == "compile":
            for block in model.blocks:
                block.compile(fullgraph=True, backend="aot_eager")
        elif step.startswith("ddp"):
            runner = DistributedDataParallel(model, process_group=groups.get_group("dp") if step == "ddp-dp" else None)
        else:
            over = {
                "fsdp": init_device_mesh("cpu", (mesh.dp * mesh.size,)),
                "fsdp-hybrid": groups,
                "fsdp-dp": groups["dp"],
            }[step]
            for module in (*model.blocks, model):
                fully_shard(module, mesh=over)
    for width in (14, 14 if "compile" in steps else 6):  # accumulated
        found = models.backward(runner, batch(mesh.dp_rank, width))
        expected = [models.backward(reference, batch(replica, width), 1 / mesh.dp) for replica in range(mesh.dp)]
        models.assert_same_grads(found, {key: grad * mesh.dp for key, grad in expected[mesh.dp_rank].items()})
    models.assert_same_grads(models.grads(model), models.grads(reference))
    assert models.mode(handle) == ("followed" if "follow" in steps else "whole-stack"), handle.explain()


EITHER_WAY = pytest.mark.parametrize("follow", [None, True], ids=["planned", "followed"])
SEQUENCE, REPLICAS = (2, 2, 1, 1), (1, 2, 1, 2)


@pytest.mark.parametrize(
    ("degrees", "steps"),
    [
        ((4, 1, 1, 1), "wrap"),
        ((1, 4, 1, 1), "wrap checkpoint"),
        (SEQUENCE, "wrap ddp"),
        (SEQUENCE, "ddp wrap"),
        (SEQUENCE, "wrap fsdp"),
        (SEQUENCE, "fsdp checkpoint wrap"),
        ((2, 1, 1, 1), "wrap checkpoint fsdp compile"),
        ((1, 2, 1, 1), "wrap wrappers compile"),
        (SEQUENCE, "wrappers wrap fsdp"),
        (REPLICAS, "wrap ddp"),
        (REPLICAS, "wrap ddp-dp"),
        (REPLICAS, "wrap checkpoint fsdp"),
        (REPLICAS, "wrap fsdp-hybrid"),
        (REPLICAS, "wrap fsdp-dp"),
        ((4, 1, 1, 1), "wrap reentrant"),
        ((1, 4, 1, 1), "follow reentrant"),
        (SEQUENCE, "ddp follow"),
        ((2, 1, 1, 1), "follow checkpoint fsdp compile"),
        ((2, 1, 1, 1), "follow wrappers compile"),
        (REPLICAS, "follow ddp-dp"),
        (REPLICAS, "fsdp checkpoint follow"),
        (REPLICAS, "follow fsdp-dp"),
    ],
    ids=str,
)
def test_gradients(on_ranks, degrees, steps):
    on_ranks(math.prod(degrees), _train, degrees, steps)


def _two_sizes_in_one_backward(follow):
    model, reference = models.twins()
    model.enable_gradient_checkpointing()
    models.wrap(model, follow=follow)
    for m in (model, reference):
        sum(m(**batch(0, width))[0].square().mean() for width in (14, 6)).backward()
    models.assert_same_grads(models.grads(model), models.grads(reference))
    models.assert_same(model, reference, batch(0, 10))


@EITHER_WAY
def test_checkpointed_calls_of_two_sizes_share_one_backward(on_ranks, follow):
    on_ranks(4, _two_sizes_in_one_backward, follow)


def _whole_model_checkpointed(follow):
    (model, reference), inputs = models.twins(models.FLUX), model_zoo.inputs(models.FLUX)
    model.enable_gradient_checkpointing()
    models.wrap(model, follow=follow)
    found = models.backward(checkpoint_wrapper(model), inputs) | models.grads(model)
    models.assert_same_grads(found, models.backward(reference, inputs) | models.grads(reference))


@EITHER_WAY
def test_checkpointing_the_whole_model(on_ranks, follow):
    on_ranks(4, _whole_model_checkpointed, follow)


def _saved_share(degrees, follow):
    def saved_by_blocks(model):
        storages, inside = {}, []
        weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
        model.blocks[0].register_forward_pre_hook(models.tokenwise(lambda *_: inside.append(True)))
        model.blocks[-1].register_forward_hook(models.tokenwise(lambda *_: inside.clear()))

        def pack(x):
            storage = getattr(x, "local", x).untyped_storage()
            if inside and storage.data_ptr() not in weights:
                storages[storage.data_ptr()] = storage
            return x

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            model(**batch(0, 70))
        return sum(storage.nbytes() for storage in storages.values())

    model, reference = models.twins()
    models.wrap(model, mesh_of(*degrees), follow=follow)
    return saved_by_blocks(model) / saved_by_blocks(reference)


@EITHER_WAY
@pytest.mark.parametrize("degrees", [(4, 1), (2, 2), (1, 4)], ids=str)
def test_a_rank_saves_only_its_share_for_backward(on_ranks, degrees, follow):
    assert max(on_ranks(4, _saved_share, degrees, follow)) <= 1.2 / 4


WAYS = {
    "built-in plan": {},
    "own plan": {"plan": PLANS[WAN]},
    "followed": {"follow": True},
    "attention": {"follow": False},
}


class Recompute(torch.autograd.Function):
    """A user's own checkpoint, written as an autograd function."""

    @staticmethod
    def forward(ctx, block, *args):
        ctx.block, ctx.args = block, args
        return block(*args)

    @staticmethod
    def backward(ctx, grad):
        *tensors, rope = ctx.args
        leaves = [x.detach().requires_grad_() for x in tensors]
        with torch.enable_grad():
            ctx.block(*leaves, rope).backward(grad)
        return None, *(x.grad for x in leaves), None


def _output_edited_in_place(way):
    for function in (None, Recompute.apply):
        model, reference = models.twins()
        models.wrap(model, mesh_of(2, 1), **WAYS[way])
        for m in (model, reference):
            m.enable_gradient_checkpointing(function)
            y = m(**batch(0, 14))[0]
            y[:, :, 0] = 0
            y.mul_(2).square().mean().backward()
        models.assert_same_grads(models.grads(model), models.grads(reference))


@pytest.mark.parametrize("way", WAYS)
def test_the_output_may_be_edited_in_place_under_any_checkpoint(on_ranks, way):
    on_ranks(2, _output_edited_in_place, way)


def _clamping_hooks(way):
    for ddp in (False, True):
        model, reference = models.twins()
        for p in (*model.parameters(), *reference.parameters()):
            p.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
        models.wrap(model, mesh_of(2, 1), **WAYS[way])
        for m in (DistributedDataParallel(model) if ddp else model, reference):
            models.backward(m, batch(0, 14))
        models.assert_same_grads(models.grads(model), models.grads(reference))


@pytest.mark.parametrize("way", WAYS)
def test_gradient_hooks_see_the_whole_gradient(on_ranks, way):
    on_ranks(2, _clamping_hooks, way)


def _dropout(way):
    (model, reference), results = models.twins(), []
    for m in (model, reference):
        torch.manual_seed(0)
        m.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"], lora_dropout=0.2, init_lora_weights=False))
        m.train().enable_gradient_checkpointing()
    models.wrap(model, mesh_of(2, 1), **WAYS[way])
    for m in (model, reference):
        inputs, draws = batch(0, 14), []
        for _ in range(2):
            models.backward(m, inputs)
            draws.append(torch.rand(()).item())
        results.append(draws)
    if way != "own plan":  # under a user's plan, each rank draws a mask for its own shard
        models.assert_same_grads(models.grads(model), models.grads(reference))
        assert results[0] == results[1]
    return results[0]


@pytest.mark.parametrize("way", WAYS)
def test_dropout_leaves_the_generators_in_step(on_ranks, way):
    first, second = on_ranks(2, _dropout, way)
    assert first == second and first[0] != first[1]


def _higher_derivatives(way):
    model, inputs = model_zoo.build(WAN), batch(0, 6)
    models.wrap(model, mesh_of(2, 1), **WAYS[way])
    x = inputs.pop("hidden_states")
    for jvp in (torch.func.jvp, torch.autograd.functional.jvp):
        with pytest.raises(ValueError, match="jvp"):
            jvp(lambda x: model(x, **inputs)[0], (x,), (x,))
    with pytest.raises(ValueError, match="jvp"), torch.autograd.forward_ad.dual_level():
        model(torch.autograd.forward_ad.make_dual(x, x), **inputs)
    with pytest.raises(ValueError, match="create_graph"):
        torch.autograd.grad(model(x.requires_grad_(), **inputs)[0].sum(), x, create_graph=True)


@pytest.mark.parametrize("way", WAYS)
def test_jvp_and_second_derivatives_are_refused_by_name(on_ranks, way):
    on_ranks(2, _higher_derivatives, way)
