"""With DDP or FSDP, a weight's gradient is summed over the ranks once, and is always the one-device gradient."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from scripts.support import oracle
from tests.support import models
from tests.support.one_attention import TOKENS, OneAttention, assert_gathers_nothing, sdpa, tokens
from tests.support.ranks import mesh_of


class Even(models.HandWritten):
    """Its heads divide over the ranks, so attention all-reduces nothing."""

    def __init__(self):
        super().__init__(heads=4, kv_heads=4)


class Shared(Even):
    """One weight is tied between two layers, and another is used both on shards and whole."""

    def __init__(self):
        super().__init__()
        self.layers[1].out.weight = self.layers[0].out.weight

    def forward(self, x):
        first = self.layers[0]
        x = self.embed(x) + self.embed(x[:, :2]).sum(1, keepdim=True) * self.embed.weight.mean()
        return (self.head(self.layers[1](checkpoint(first, x, use_reentrant=False))),)


def loss(model, seed=1):
    return model(tokens(seed=seed))[0].float().square().mean()


@contextlib.contextmanager
def summed_values(mesh):
    """Yield a function that returns how many values seqpar has all-reduced."""
    comm = mesh.groups.sequence
    with mock.patch.object(comm, "sum", wraps=comm.sum) as spy:
        yield lambda: sum(call.args[0].numel() for call in spy.call_args_list)


def _ddp(planned):
    def twins(ignored=(), frozen=False):
        model, reference = ((Even if planned else Shared)() for _ in range(2))
        models.wrap(model, mesh_of(2, 1), plan=models.PLAN if planned else None)
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
        model.head.requires_grad_(not frozen)
        ddp = DistributedDataParallel(model)
        model.head.requires_grad_(True)
        return ddp, reference

    def step(m):
        loss(m).backward()

    def accumulated(m):
        with m.no_sync() if hasattr(m, "no_sync") else contextlib.nullcontext():
            loss(m, 2).backward()
        step(m)

    def twice(m):
        value = loss(m)
        value.backward(retain_graph=True)
        value.backward()

    def by_autograd_grad(m):
        for p, grad in zip(m.parameters(), torch.autograd.grad(loss(m), list(m.parameters()))):
            p.grad = grad

    for run, options, deferred in [
        (step, {}, True),
        (accumulated, {}, True),
        (step, {"ignored": ["head.weight"]}, True),
        (step, {"frozen": True}, False),
        (twice, {}, False),
        (by_autograd_grad, {}, False),
    ]:
        ddp, reference = twins(**options)
        with summed_values(mesh_of(2, 1)) as summed:
            run(ddp)
        run(reference)
        models.assert_same_grads(models.grads(ddp.module), models.grads(reference))
        assert (summed() < 500) == deferred, (run.__name__, options, summed())


@pytest.mark.parametrize("planned", [False, True], ids=["followed", "planned"])
def test_the_sum_is_left_to_ddp_only_where_ddp_makes_it(on_ranks, planned):
    on_ranks(2, _ddp, planned)


def _hooks_inputs_and_autocast():
    model, reference, results = Shared(), Shared(), []
    models.wrap(model, mesh_of(2, 1))
    for runner, m in ((DistributedDataParallel(model), model), (reference, reference)):
        seen, x = {}, tokens().requires_grad_()
        with torch.autocast("cpu", torch.bfloat16):
            value = runner(x)[0].float().square().mean()
        if dist.get_rank() == 0:  # on one rank, and after the forward pass
            m.head.weight.register_hook(lambda grad, seen=seen: seen.update(hook=grad.clone()))
            m.layers[0].qkv.weight.register_post_accumulate_grad_hook(
                lambda p, seen=seen: seen.update(post=p.grad.clone())
            )
        value.backward()
        results.append(seen | {"x": x.grad} | models.grads(m))
    assert results[0].keys() == results[1].keys()
    for name, expected in results[1].items():
        assert oracle.relative_l2(results[0][name], expected) < 0.05, name


def test_hooks_and_inputs_get_whole_gradients_under_ddp_and_autocast(on_ranks):
    on_ranks(2, _hooks_inputs_and_autocast)


def _fsdp(kind, dp, wrap_first, planned):
    mesh, model = mesh_of(2, 1, 1, dp), Even()
    reference = copy.deepcopy(model)
    over = init_device_mesh("cpu", (dp, 2), mesh_dim_names=("dp", "sequence"))["dp" if dp > 1 else "sequence"]
    options = {"plan": models.PLAN if planned else None}
    if wrap_first:
        models.wrap(model, mesh, **options)
    if kind == "fsdp2":
        runner = [fully_shard(module, mesh=over) for module in (*model.layers, model)][-1]
    else:
        runner = FullyShardedDataParallel(
            model,
            over.get_group(),
            auto_wrap_policy=lambda module, recurse, **_: recurse or isinstance(module, models.Attention),
            device_id=torch.device("cpu"),
            use_orig_params=kind == "fsdp1, original parameters",
        )
    if not wrap_first:
        models.wrap(runner, mesh, **options)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (runner, reference)]
    for step in range(2):
        with summed_values(mesh) as summed:
            runner(tokens(seed=step + mesh.dp_rank), checkpointed=True)[0].square().mean().backward()
        assert dp > 1 or summed() < 500
        (sum(loss(reference, step + replica) for replica in range(dp)) / dp).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert oracle.max_error(reference(tokens())[0], Even()(tokens())[0]) > 0.01
    models.assert_same(runner, reference, {"x": tokens()})


@pytest.mark.parametrize(
    ("kind", "dp", "wrap_first", "planned"),
    [
        ("fsdp1", 1, True, False),
        ("fsdp1", 1, False, False),
        ("fsdp1, original parameters", 1, True, False),
        ("fsdp2", 1, True, False),
        ("fsdp2", 1, False, False),
        ("fsdp1", 2, True, False),
        ("fsdp1", 2, True, True),
        ("fsdp1, original parameters", 2, False, True),
        ("fsdp2", 2, True, False),
    ],
)
def test_fsdp_over_all_ranks_or_over_the_replicas_alone(on_ranks, kind, dp, wrap_first, planned):
    on_ranks(2 * dp, _fsdp, kind, dp, wrap_first, planned)


def _empty_tail():
    def turned(x):  # as Wan's RoPE does: in float64, sample by sample, and then the padding, of which there is none
        return torch.stack([torch.cat([row[:TOKENS].double().sin(), row[TOKENS:]]) for row in x]).float()

    assert_gathers_nothing(OneAttention(lambda q, k, v: sdpa(turned(q), turned(k), v)), tokens(2))


def test_an_empty_slice_gathers_nothing_in_either_pass(on_ranks):
    on_ranks(2, _empty_tail)
