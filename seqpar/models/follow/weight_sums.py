"""Leave the sum of a linear layer's weight gradient over the ranks to DDP, FSDP or DeepSpeed, if one averages it.

A rank then passes on its own share of the gradient times the number of ranks. The average of those is the sum, and
any full gradient that another use of the same weight adds on every rank is unchanged by it.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from ... import torch_private
from ...comm import Comm


class Wrappers(Protocol):
    """What is known about the model's data-parallel wrappers."""

    def note_use(self, parameter: Tensor) -> None: ...

    def is_left_to_wrapper(self, parameter: Tensor) -> bool: ...


class WeightSums:
    """The trainable weights that one call of a model has applied to shards."""

    def __init__(self, comm: Comm, wrappers: Wrappers) -> None:
        self._comm, self._wrappers = comm, wrappers
        self._parameters: dict[int, Tensor] = {}  # by id, in an order that all ranks share
        self._deferred: dict[int, bool] = {}
        self._decided_in = -1

    def on_shards(self, weight: Tensor) -> Tensor:
        """Return `weight`, for use on this rank's tokens alone."""
        return _OnShards.apply(weight, self, self.register(weight)) if weight.requires_grad else weight

    def register(self, weight: Tensor) -> int | None:
        """Note that a trainable weight is used on shards, and return the key with which to `reduce` its gradient."""
        base = torch_private.base_of(weight)
        parameter = base if torch_private.is_flat_parameter(base) else weight
        if not parameter.is_leaf:
            return None
        self._parameters[id(parameter)] = parameter
        self._wrappers.note_use(parameter)
        return id(parameter)

    def reduce(self, grad: Tensor, key: int | None) -> Tensor:
        return grad * self._comm.size if key is not None and self._is_deferred(key) else self._comm.sum(grad)

    def _is_deferred(self, key: int) -> bool:
        """The ranks vote once in each backward pass, because a gradient hook may be on one of them only."""
        if self._decided_in != torch_private.backward_pass_id() or key not in self._deferred:
            objections = [not self._wrappers.is_left_to_wrapper(p) for p in self._parameters.values()]
            totals = self._comm.sum(torch.tensor(objections, dtype=torch.int32, device=self._comm.device)).tolist()
            self._deferred = {other: not total for other, total in zip(self._parameters, totals)}
            self._decided_in = torch_private.backward_pass_id()
        return self._deferred[key]


class _OnShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, sums: WeightSums, key: int | None) -> Tensor:
        ctx.sums, ctx.key = sums, key
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.sums.reduce(grad, ctx.key), None, None
