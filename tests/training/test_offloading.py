"""Activation offloading moves and holds only this rank's tokens."""

import contextlib

import pytest
import torch
from torch.autograd.graph import save_on_cpu
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper

from scripts import model_zoo
from tests.support import models
from tests.support.ranks import mesh_of

pytestmark = pytest.mark.on_each_torch


def _pinned(where):
    (model, reference), inputs = models.twins(), model_zoo.inputs(models.WAN)
    if where != "around the call":
        for index, block in enumerate(model.blocks):
            model.blocks[index] = offload_wrapper(checkpoint_wrapper(block) if where == "checkpoints" else block)
    enter = torch.autograd.graph.saved_tensors_hooks.__enter__
    handle = models.wrap(model, mesh_of(2, 1), follow=True)
    with save_on_cpu(pin_memory=True) if where == "around the call" else contextlib.nullcontext():
        loss = model(**inputs)[0].square().mean()
    loss.backward()
    models.backward(reference, inputs)
    models.assert_same_grads(models.grads(model), models.grads(reference))
    assert "copy_" not in handle.explain()
    assert torch.autograd.graph.saved_tensors_hooks.__enter__ is enter


@pytest.mark.parametrize("where", ["blocks", "checkpoints", "around the call"])
def test_pinned_offload_gathers_nothing(on_ranks, where):
    on_ranks(2, _pinned, where)
