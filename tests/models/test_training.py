"""Gradients of a wrapped model equal one device's, however it is trained."""

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from scripts import model_zoo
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
        if step == "wrap":
            models.wrap(runner, mesh)
        elif step == "checkpoint":
            model.enable_gradient_checkpointing()
        elif step == "wrappers":
            for index, block in enumerate(model.blocks):
                model.blocks[index] = checkpoint_wrapper(block)
        elif step == "compile":
            for block in model.blocks:
                block.compile(fullgraph=True, backend="aot_eager")
        elif step.startswith("ddp"):
            runner = DistributedDataParallel(model, process_group=groups.get_group("dp") if step == "ddp-dp" else None)
        else:
            over = {"fsdp": init_device_mesh("cpu", (4,)), "fsdp-hybrid": groups, "fsdp-dp": groups["dp"]}[step]
            for module in (*model.blocks, model):
                fully_shard(module, mesh=over)
    for width in (14, 14 if "compile" in steps else 6):  # accumulated
        found = models.backward(runner, batch(mesh.dp_rank, width))
        expected = [models.backward(reference, batch(replica, width), 1 / mesh.dp) for replica in range(mesh.dp)]
        models.assert_same_grads(found, {key: grad * mesh.dp for key, grad in expected[mesh.dp_rank].items()})
    models.assert_same_grads(models.grads(model), models.grads(reference))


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
        (SEQUENCE, "wrap checkpoint fsdp compile"),
        (SEQUENCE, "wrap wrappers compile"),
        (SEQUENCE, "wrappers wrap fsdp"),
        (REPLICAS, "wrap ddp"),
        (REPLICAS, "wrap ddp-dp"),
        (REPLICAS, "wrap checkpoint fsdp"),
        (REPLICAS, "wrap fsdp-hybrid"),
        (REPLICAS, "wrap fsdp-dp"),
    ],
    ids=str,
)
def test_gradients(on_ranks, degrees, steps):
    on_ranks(4, _train, degrees, steps)


def _two_sizes_in_one_backward():
    model, reference = models.twins()
    model.enable_gradient_checkpointing()
    models.wrap(model)
    for m in (model, reference):
        sum(m(**batch(0, width))[0].square().mean() for width in (14, 6)).backward()
    models.assert_same_grads(models.grads(model), models.grads(reference))
    models.assert_same(model, reference, batch(0, 10))


def test_checkpointed_calls_of_two_sizes_share_one_backward(on_ranks):
    on_ranks(4, _two_sizes_in_one_backward)


def _whole_model_checkpointed():
    (model, reference), inputs = models.twins(models.FLUX), model_zoo.inputs(models.FLUX)
    model.enable_gradient_checkpointing()
    models.wrap(model)
    found = models.backward(checkpoint_wrapper(model), inputs) | models.grads(model)
    models.assert_same_grads(found, models.backward(reference, inputs) | models.grads(reference))


def test_checkpointing_the_whole_model(on_ranks):
    on_ranks(4, _whole_model_checkpointed)


def _saved_share(degrees):
    def saved_by_blocks(model):
        storages, inside = {}, []
        weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
        model.blocks[0].register_forward_pre_hook(lambda *_: inside.append(True))
        model.blocks[-1].register_forward_hook(lambda *_: inside.clear())

        def pack(x):
            if inside and x.untyped_storage().data_ptr() not in weights:
                storages[x.untyped_storage().data_ptr()] = x.untyped_storage()
            return x

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            model(**batch(0, 70))
        return sum(storage.nbytes() for storage in storages.values())

    model, reference = models.twins()
    models.wrap(model, mesh_of(*degrees))
    return saved_by_blocks(model) / saved_by_blocks(reference)


@pytest.mark.parametrize("degrees", [(4, 1), (2, 2), (1, 4)], ids=str)
def test_a_rank_saves_only_its_share_for_backward(on_ranks, degrees):
    assert max(on_ranks(4, _saved_share, degrees)) <= 1.2 / 4
