"""The private names of torch that we rely on still do what we need."""

import torch
from torch import nn

from seqpar import torch_private


def test_no_ddp_is_active_outside_one():
    assert torch_private.active_ddp() is None


def test_a_callback_runs_after_the_backward_pass():
    x, order = torch.ones(1, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda _: torch_private.after_backward(lambda: order.append("callback")))
    x.register_hook(lambda _: order.append("leaf"))
    y.backward()
    assert order == ["leaf", "callback"]


def test_both_ways_to_compile_a_module_are_seen():
    plain, in_place = nn.Linear(1, 1), nn.Linear(1, 1)
    in_place.compile(backend="eager")
    modules = plain, in_place, torch.compile(plain, backend="eager")
    assert [torch_private.is_compiled(module) for module in modules] == [False, True, True]


def test_dynamo_leaves_eager_functions_alone_and_allows_side_effects():
    tracing = torch_private.eager(lambda: torch.compiler.is_compiling())

    @torch.compile(backend="eager")
    def run(x):
        return torch_private.allow_side_effects(torch.neg, x), tracing()

    assert run(torch.ones(())) == (-1, False)
