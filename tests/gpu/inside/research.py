"""A split cache, padding, float masks, token-wise operators and data-parallel wrappers, on GPUs."""

import copy

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import seqpar
from scripts.support import oracle
from tests.support.one_attention import TOKENS, OneAttention, sdpa, tokens


@pytest.fixture(scope="module")
def mesh():
    return seqpar.init()


@seqpar.register_tokenwise
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x * scale

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.scale, None


def cached(q, k, v, cache):
    cache[0, :, TOKENS:], cache[1, :, TOKENS:] = k, v
    return sdpa(q, *cache)


def masked(q, k, v, _):
    positions = torch.arange(TOKENS, device=q.device)
    mask = torch.zeros(1, 1, 1, TOKENS, device=q.device).masked_fill(positions > 100, -torch.inf)
    return sdpa(Scale.apply(q, positions.view(-1, 1, 1) / TOKENS), k, v, mask)


def unpadded(q, k, v, _):
    index = torch.arange(3, 100, device=q.device)
    return q.new_zeros(q.shape).index_copy(1, index, sdpa(q[:, index], k[:, index], v[:, index]))


@pytest.mark.parametrize("attend", [cached, masked, unpadded])
def test_a_training_step_under_ddp(mesh, attend):
    reference = OneAttention(attend).to(mesh.device)
    model, whole = copy.deepcopy(reference), torch.ones(2, 1, 2 * TOKENS, 4, 8, device=mesh.device)
    handle = seqpar.parallelize(model, mesh)
    for runner, cache in ((DistributedDataParallel(model), seqpar.shard_cache(whole, mesh, 3)), (reference, whole)):
        runner(tokens(device=mesh.device), cache.clone()).square().mean().backward()
    found, expected = (torch.cat([p.grad.flatten().cpu() for p in m.parameters()]) for m in (model, reference))
    assert oracle.relative_l2(found, expected) < 1e-3
    assert "attention work: 100% on shards" in handle.explain()
