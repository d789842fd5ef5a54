"""The work inside an `autograd.Function` is counted, and the Functions of known libraries stay on shards."""

import logging
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import seqpar
from tests.support import models
from tests.support.one_attention import OneAttention, sdpa, tokens
from tests.support.ranks import mesh_of

pytestmark = pytest.mark.on_each_torch


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, block, x):
        return block(x)


class Deep(models.HandWritten):
    """The first `whole` of its ten blocks run inside a Function."""

    def __init__(self, whole):
        super().__init__(heads=4, kv_heads=4)
        self.whole = whole

    def forward(self, x):
        x = self.embed(x)
        for index in range(10):
            x = Recompute.apply(self.layers[0], x) if index < self.whole else self.layers[0](x)
        return (self.head(x),)


def explained(model):
    """Return the lines of `explain()` after one call, and the warnings that were logged."""
    handle = models.wrap(model, mesh_of(2, 1))
    with mock.patch.object(logging.getLogger("seqpar"), "warning") as warning:
        model(tokens())
    return handle.explain().splitlines(), [call.args[-1] for call in warning.call_args_list]


def _whole_blocks(whole, linear, attention):
    lines, warnings = explained(Deep(whole))
    assert lines[1] == f"  linear work: {linear}% on shards, attention work: {attention}% on shards"
    assert ("inside the autograd.Function Recompute" in lines[2]) == (whole > 0)
    assert len(warnings) == (whole > 0 == dist.get_rank()) and all(f"ran {whole} block" in x for x in warnings)


@pytest.mark.parametrize(("whole", "linear", "attention"), [(0, 100, 100), (1, 90, 90), (10, 1, 0)])
def test_blocks_inside_a_function_count_as_whole_and_warn(on_ranks, whole, linear, attention):
    on_ranks(2, _whole_blocks, whole, linear, attention)


class Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return F.linear(x, torch.ones(128, 8)) @ torch.ones(128, 8)


@seqpar.register_tokenwise
class TokenwiseProject(Project):
    pass


def _linear_inside(function, share):
    lines, _ = explained(OneAttention(lambda q, k, v: sdpa(function.apply(q), k, v)))
    assert lines[1].startswith(f"  linear work: {share}% on shards") and "warning" not in lines[2]


@pytest.mark.parametrize(("function", "share"), [(Project, 28), (TokenwiseProject, 100)])
def test_products_inside_a_function_count_where_they_ran(on_ranks, function, share):
    on_ranks(2, _linear_inside, function, share)
