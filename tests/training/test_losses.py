"""Whatever loss each rank computes, the gradient is that of their mean."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import seqpar
from scripts import model_zoo
from tests.support import models
from tests.support.one_attention import sdpa, tokens
from tests.support.ranks import mesh_of

WAYS = {"followed": {}, "attention-only": {"follow": False}, "own plan": {"plan": models.PLAN}}


def loss_of(rank, x):
    """A critic with its own dropout, on its own slice of the tokens."""
    part = x.tensor_split(dist.get_world_size(), 1)[rank]
    return (part * torch.rand(part.shape, generator=torch.Generator().manual_seed(rank))).square().mean()


def assert_gradient_of_the_mean(model, reference, run, runner=None):
    """`run(model, x)` returns the tensors that the losses use."""
    results = []
    for m, ranks in ((runner or model, [dist.get_rank()]), (reference, range(dist.get_world_size()))):
        x = tokens(2).requires_grad_()
        used = run(m, x)
        (sum(loss_of(rank, y) for rank in ranks for y in used) / len(ranks)).backward()
        results.append({"x": x.grad})
    models.assert_same_grads(results[0] | models.grads(model), results[1] | models.grads(reference))


def _outputs(way):
    for ddp in (False, True):
        model, reference = models.HandWritten(), models.HandWritten()
        models.wrap(model, mesh_of(dist.get_world_size(), 1), **WAYS[way])
        runner = DistributedDataParallel(model) if ddp else model
        assert_gradient_of_the_mean(model, reference, lambda m, x: [m(x, checkpointed=True)[0].mul_(2)], runner)


@pytest.mark.parametrize("way", WAYS)
def test_losses_on_the_output(on_ranks, way):
    on_ranks(4, _outputs, way)


def _built_in_plan():
    (model, reference), inputs = models.twins(), model_zoo.inputs(models.WAN)
    handle = models.wrap(model, mesh_of(2, 1))
    out = model(**inputs)[0]
    if dist.get_rank() == 0:  # this does not enter the model, so one rank may do it alone
        torch.autograd.grad(out.sum(), out)
    loss_of(dist.get_rank(), out).backward()
    (sum(loss_of(rank, reference(**inputs)[0]) for rank in range(2)) / 2).backward()
    models.assert_same_grads(models.grads(model), models.grads(reference))
    assert models.mode(handle) == "whole-stack"


def test_losses_after_a_built_in_plan(on_ranks):
    on_ranks(2, _built_in_plan)


class WithFeatures(models.HandWritten):
    def forward(self, x):
        features = self.layers[0](self.embed(x))
        return self.head(self.layers[1](features)), features


def _unjoined_output():
    model, reference, rank = WithFeatures(), WithFeatures(), dist.get_rank()
    models.wrap(model, mesh_of(2, 1), plan=models.PLAN)
    out, own_features = model(tokens())
    (loss_of(rank, out) + own_features.square().mean()).backward()
    out, features = reference(tokens())
    ((loss_of(0, out) + loss_of(1, out)) / 2 + features.square().mean()).backward()
    models.assert_same_grads(models.grads(model), models.grads(reference))


def test_a_loss_on_a_shard_that_a_plan_does_not_join(on_ranks):
    on_ranks(2, _unjoined_output)


class Keeping(models.HandWritten):
    def forward(self, x, features):
        self.layers[0].kept = x = self.layers[0](self.embed(x))
        features.append(x := self.layers[1](x))
        return self.head(x), self.embed.weight.t().relu() * 2


def _features(way, source):
    def run(m, x):
        seen, passed = [], []
        hooks = {
            "hook": lambda: m.layers[0].register_forward_hook(lambda _, args, out: seen.extend([args[0], out])),
            "global hook": lambda: torch.nn.modules.module.register_module_forward_hook(
                lambda module, _, out: seen.append(out) if module is m.layers[1] else None
            ),
        }
        if source == "kept":
            return [*m(x, passed), *passed, m.layers[0].kept]
        with hooks[source.removeprefix("compiled ")]():
            return [m(x)[0], *seen]

    model = Keeping() if source == "kept" else models.HandWritten()
    reference = copy.deepcopy(model)
    models.wrap(model, mesh_of(2, 1), **WAYS[way])
    if source == "compiled hook":
        torch._dynamo.reset()
        model.layers[0].compile(fullgraph=True, backend="aot_eager")
    assert_gradient_of_the_mean(model, reference, run)


@pytest.mark.parametrize("source", ["hook", "compiled hook", "global hook", "kept"])
@pytest.mark.parametrize("way", ["followed", "attention-only"])
def test_losses_on_features_from_inside_the_model(on_ranks, way, source):
    on_ranks(2, _features, way, source)


def _other_outputs():
    model = Keeping()
    models.wrap(model, mesh_of(2, 1))
    with pytest.raises(ValueError, match="each must use the same outputs"):
        model(tokens(), [])[dist.get_rank()].sum().backward()


def test_losses_that_use_different_outputs_are_refused(on_ranks):
    on_ranks(2, _other_outputs)


def _by_hand(compiled):
    mesh, x = mesh_of(2, 1), torch.randn(1, 13, 2, 8, generator=torch.Generator().manual_seed(0)).requires_grad_()

    def attend(x):
        return mesh.gather(seqpar.attention(*[mesh.shard(x)] * 3, mesh=mesh, lengths=[7, 6]), lengths=[7, 6])

    out = (torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend)(x)
    expected = sum(loss_of(rank, sdpa(x, x, x)) for rank in range(2)) / 2
    torch.testing.assert_close(*(torch.autograd.grad(loss, x) for loss in (loss_of(mesh.rank, out), expected)))


@pytest.mark.parametrize("compiled", [False, True])
def test_losses_after_a_gather_by_hand(on_ranks, compiled):
    on_ranks(2, _by_hand, compiled)
