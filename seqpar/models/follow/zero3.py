"""The autograd functions with which DeepSpeed's ZeRO-3 replaces linear layers, and marks the edges of each module."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...comm import Comm
from ..sharded import differentiable
from ..sharded.tensor import split_of
from .weight_sums import WeightSums


def is_marker(cls: type) -> bool:
    """Return whether this only passes a tensor on, in order to gather or free a module's weights in backward."""
    names = ("PreBackwardFunction", "PostBackwardFunction")
    return cls.__module__.startswith("deepspeed.runtime.zero.") and cls.__name__.startswith(names)


def is_linear(cls: type) -> bool:
    return cls.__module__.startswith("deepspeed.runtime.zero.") and cls.__name__ == "LinearFunctionForZeroStage3"


def linear(apply: Callable[..., Any], x: Tensor, weights: tuple[Any, ...], weight_sums: WeightSums | None) -> Tensor:
    """Run ZeRO-3's linear layer on this rank's rows of `x`. `weights` holds the weight and any bias.

    It must be given the parameters themselves. A view of one would be saved, and keep the gathered weight in memory.
    """
    split = split_of(x)
    if split is None:
        return apply(x, *weights)
    local = apply(differentiable.to_local(x, split, "linear"), *weights)
    keys = [weight_sums.register(w) if weight_sums and w.requires_grad else None for w in weights if w is not None]
    reduce = weight_sums.reduce if weight_sums else lambda grad, _: Comm.find(split.comm).sum(grad)

    def sum_over_ranks(grads: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
        return grads[0], *(None if grad is None else reduce(grad, key) for grad, key in zip(grads[1:], keys))

    if local.grad_fn is not None:
        local.grad_fn.register_hook(sum_over_ranks)
    return differentiable.from_local(local, (*x.shape[:-1], local.shape[-1]), split)
