"""Broadcasts, generators, differing losses, selective checkpoints, offloading and Accelerate's state, on GPUs."""

import functools

import accelerate
import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import seqpar
from tests.support import models
from tests.support.one_attention import OneAttention, tokens
from tests.support.trainers import fresh_accelerate


@pytest.fixture(scope="module")
def mesh():
    return seqpar.init()


def is_same_on_all_ranks(mesh, x):
    return bool((mesh.gather(x[None], 0) == x).all())


def test_a_broadcast_keeps_each_tensor_on_its_kind_of_device(mesh):
    given = {"gpu": torch.full((2, 3), 7, device=mesh.device).t(), "cpu": torch.ones(2, dtype=torch.bool)}
    found = mesh.broadcast(None if mesh.rank else given)
    assert all(found[name].device == x.device and torch.equal(found[name], x) for name, x in given.items())


def test_sync_rng_copies_the_gpus_generator(mesh):
    torch.manual_seed(mesh.rank)
    mesh.sync_rng()
    assert is_same_on_all_ranks(mesh, torch.rand(4, device=mesh.device))


def selectively(model, x):
    contexts = functools.partial(create_selective_checkpoint_contexts, lambda _, op, *a, **k: "attention" in str(op))
    return checkpoint(model, x, use_reentrant=False, context_fn=contexts)


def offloaded(model, x):
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        return model(x)


@pytest.mark.parametrize("run", [selectively, offloaded])
def test_each_rank_takes_the_loss_of_its_slice(mesh, run):
    model, reference, x = OneAttention().to(mesh.device), OneAttention().to(mesh.device), tokens(device=mesh.device)
    handle = seqpar.parallelize(model, mesh)
    run(model, x).chunk(mesh.size, 1)[mesh.rank].square().mean().backward()
    reference(x).square().mean().backward()
    models.assert_same_grads(models.grads(model), models.grads(reference))
    assert "copy_" not in handle.explain()


def test_a_state_that_the_first_rank_saved_restores_every_gpus_generator(mesh, tmp_path):
    with fresh_accelerate(launched=False):
        accelerator, folder = accelerate.Accelerator(), mesh.broadcast(tmp_path)
        seqpar.init(accelerator=accelerator)
        torch.rand(4, device=mesh.device)
        if accelerator.is_main_process:
            accelerator.save_state(folder)
        expected = torch.rand(4, device=mesh.device)
        assert is_same_on_all_ranks(mesh, expected)  # which also waits for the files
        torch.manual_seed(1)
        accelerator.load_state(folder)
        assert torch.equal(torch.rand(4, device=mesh.device), expected)
