"""The ranks of a replica agree on a batch and on random numbers, and one of them can run the model alone."""

import collections
import copy
import dataclasses
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from diffusers import WanPipeline
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch.nn.parallel import DistributedDataParallel
from transformers import BatchEncoding

import seqpar
from scripts import model_zoo
from tests.support import models, wan
from tests.support.one_attention import OneAttention, tokens
from tests.support.ranks import mesh_of

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Clip:
    frames: torch.Tensor
    path: Path


def batch_of(rank):
    x = torch.arange(6.0 + 6 * rank).view(2, -1)
    return {
        "tensors": [x.t(), x.bfloat16(), x > 2, x[:0], x[0, 1], x.expand(2, -1, -1), (x * 1j).conj()],
        ("a", 1): Pair(f"prompt é{rank}", (None, 1.5, float("inf"), b"\xff", {rank})),
        "numpy": [np.arange(rank + 4).reshape(-1, 1)[::2], np.float32(rank), np.array(["a", "bc"]), np.zeros(0)],
        "clip": Clip(x.clone().requires_grad_(), Path(f"/{rank}")),
        "others": [BatchEncoding({"ids": x.long()}), Transformer2DModelOutput(x), collections.OrderedDict(a=x.shape)],
    }


def _broadcast():
    mesh = mesh_of(2, 1, 1, 2)
    expected = batch_of(2 * mesh.dp_rank)
    for given in (batch_of(dist.get_rank()), None if mesh.rank else expected):
        found = mesh.broadcast(given)
        assert repr(found) == repr(expected) and found["tensors"][0].stride() == expected["tensors"][0].stride()
    with pytest.raises(ValueError, match=r"value\['image'\]\[0\] is a object"):
        mesh.broadcast({"image": [object()]})
    with pytest.raises(ValueError, match="cannot find the class"):
        mesh.broadcast([dataclasses.make_dataclass("Unknown", ["x"])(1)])
    assert mesh.broadcast(mesh.rank) == 0


def test_broadcast_gives_each_replica_its_first_ranks_value(on_ranks):
    on_ranks(4, _broadcast)


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def draws():
    return random.gauss(0, 1), np.random.randn(), torch.rand(()).item()


def _sync_rng():
    seed(dist.get_rank())
    draws()  # Python and NumPy now each hold a second normal variate
    mesh_of(2, 1, 1, 2).sync_rng()
    return draws()


def test_sync_rng_copies_every_generator_within_a_replica(on_ranks):
    expected = []
    for first in (0, 2):
        seed(first)
        draws()
        expected += [draws()] * 2
    assert on_ranks(4, _sync_rng) == expected


class Drawing(models.HandWritten):
    is_drawing = True

    def forward(self, x):
        return super().forward(x + random.random() * np.random.rand() if self.is_drawing else x)


@torch.no_grad()
def _draws_inside_forward(options):
    model, reference = Drawing(), Drawing()
    handle = models.wrap(model, mesh_of(2, 1), **options)
    seed(0)
    expected = [reference(tokens())[0] for _ in range(2)]
    for _ in range(2):  # the second time, the first rank's states are already known
        seed(dist.get_rank())
        torch.testing.assert_close([model(tokens())[0] for _ in range(2)], expected)
    assert handle.verify(tokens()).ok

    model.is_drawing = False
    seed(dist.get_rank())
    model(tokens())
    found = draws()
    seed(dist.get_rank())
    assert found == draws()


@pytest.mark.parametrize("options", [{}, {"follow": False}, {"plan": models.PLAN}], ids=["followed", "whole", "plan"])
def test_python_and_numpy_draw_what_one_device_would_and_are_otherwise_left_alone(on_ranks, options):
    on_ranks(2, _draws_inside_forward, options)


@torch.no_grad()
def _draws_around_a_stock_model():
    def noisy(model, **inputs):
        return model(**inputs)[0] + sum(draws())

    (model, reference), inputs = models.twins(), model_zoo.inputs(models.WAN)
    wrapped = models.wrap(model, mesh_of(2, 1)).wrap(noisy)
    seed(0)
    expected = noisy(reference, **inputs)
    seed(dist.get_rank())
    torch.testing.assert_close(wrapped(model, **inputs), expected, atol=1e-4, rtol=1e-4)

    name = "DiTTransformer2DModel"  # in training, it drops some of the labels
    (model, reference), inputs = models.twins(name), model_zoo.inputs(name)
    handle = models.wrap(model.train(), mesh_of(2, 1))
    seed(0)
    expected = [reference.train()(**inputs)[0] for _ in range(8)]
    seed(dist.get_rank())
    torch.testing.assert_close([model(**inputs)[0] for _ in range(8)], expected, atol=1e-4, rtol=1e-4)
    assert models.mode(handle) == "whole-stack"


def test_a_wrapped_function_and_a_stock_model_in_training_draw_alike(on_ranks):
    on_ranks(2, _draws_around_a_stock_model)


def _paused(follow):
    (model, reference), inputs = models.twins(), model_zoo.inputs(models.WAN)
    handle = models.wrap(model, mesh_of(2, 1), follow=follow)
    models.backward(reference, inputs)
    for _ in range(2):  # before the first call over the mesh, and after it
        if dist.get_rank() == 1:
            with handle.paused():
                with handle.paused(), pytest.raises(ValueError, match="call it outside"):
                    handle.verify(**inputs)
                out = model(**inputs)[0]
            out.square().mean().backward()
            models.assert_same_grads(models.grads(model), models.grads(reference))
            model.zero_grad()
        models.backward(model, inputs)
        models.assert_same_grads(models.grads(model), models.grads(reference))
        assert "on 2 ranks" in handle.explain()
        model.zero_grad()


@pytest.mark.parametrize("follow", [None, True, False])
def test_a_paused_rank_runs_forward_and_backward_alone(on_ranks, follow):
    on_ranks(2, _paused, follow)


def _paused_with_calls_of_the_mesh():
    mesh = mesh_of(2, 1)
    model = OneAttention(lambda *qkv: mesh.gather(seqpar.attention(*map(mesh.shard, qkv), mesh=mesh)))
    handle = models.wrap(model, mesh)
    if mesh.rank == 1:
        with handle.paused():
            torch.testing.assert_close(model(tokens()), OneAttention()(tokens()))
    torch.testing.assert_close(model(tokens()), OneAttention()(tokens()))


def test_a_paused_model_that_calls_the_mesh_waits_for_no_other_rank(on_ranks):
    on_ranks(2, _paused_with_calls_of_the_mesh)


def _paused_pipeline():
    def video(pipe):
        request = {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 1, "output_type": "pt"}
        return pipe("a red circle", generator=torch.Generator().manual_seed(0), **request).frames

    pipe = WanPipeline.from_pretrained(wan.BUILT_IN)
    expected = video(pipe)
    handle = seqpar.parallelize(pipe, mesh_of(1, 1, 2))
    assert seqpar.handle_of(pipe) is seqpar.handle_of(pipe.vae) is handle
    if dist.get_rank() == 0:
        torch.testing.assert_close(handle.paused()(video)(pipe), expected)
    twin = copy.deepcopy(pipe)
    seqpar.handle_of(twin).remove()
    assert type(twin) is WanPipeline is not type(pipe)
    torch.testing.assert_close(video(pipe), expected, atol=1e-3, rtol=0)


def test_a_pipeline_pauses_with_its_vae_and_its_guidance(on_ranks):
    on_ranks(2, _paused_pipeline)


def _copies():
    (model, reference), inputs = models.twins(), model_zoo.inputs(models.WAN)
    handle = models.wrap(model, mesh_of(2, 1))
    models.backward(model, inputs)
    assert seqpar.handle_of(DistributedDataParallel(model)) is handle
    with handle.paused():
        ema = torch.optim.swa_utils.AveragedModel(model)
    own = seqpar.handle_of(ema)
    assert own is seqpar.handle_of(ema.module) is not handle and own.verify(**inputs).ok
    if dist.get_rank() == 0:
        with own.paused():
            models.assert_same(ema, reference, inputs)
    with pytest.raises(ValueError, match="different handles"):
        seqpar.handle_of(torch.nn.ModuleList([model, ema]))
    own.remove()
    with pytest.raises(ValueError, match="not parallelized"):
        seqpar.handle_of(ema)
    assert type(ema.module) is type(reference) is not type(model) and handle.verify(**inputs).ok


def test_a_deep_copy_has_a_handle_of_its_own(on_ranks):
    on_ranks(2, _copies)
