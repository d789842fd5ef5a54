"""Where sharding starts: at a linear layer over many rows, or at the convolution that embeds patches."""

import math
from typing import Any

import torch
from torch import Tensor

from seqpar_kernels.contract import needs_grad

from ... import torch_private
from ..sharded import differentiable
from ..sharded.tensor import ShardedTensor, from_local, split_of
from .split_policy import SplitPolicy
from .weight_sums import WeightSums

_PLAIN = (Tensor, torch.nn.Parameter)


def rows_on_shards(x: Tensor, split_policy: SplitPolicy) -> Tensor:
    """Return the input of a linear layer, sharded by rows if it has enough of them."""
    split = split_of(x)
    if _is_packed(x):  # slicing would unpack it, and its codes are sharded already if its values were
        return x
    if split is not None and split.stop < x.ndim:
        split_policy.seen(split, int(math.prod(x.shape[split.start : split.stop])))
        return x
    return differentiable.redistribute(x, split_policy.of_rows([int(n) for n in x.shape[:-1]]), "linear")


def _is_packed(x: Tensor) -> bool:
    """Return whether this is another library's wrapper around tensors, such as an input that it has quantised."""
    is_ours = isinstance(x, ShardedTensor) or torch_private.is_tracing_subclass(type(x))
    return hasattr(x, "__tensor_flatten__") and not is_ours


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, weight_sums: WeightSums | None) -> Tensor:
    """Compute `F.linear`. In inference this is one operator on the local shard, where torch would dispatch three."""
    split, plain = split_of(x), type(weight) in _PLAIN and (bias is None or (type(bias) in _PLAIN and bias.ndim == 1))
    if split is None or split.stop == x.ndim or not plain or weight.ndim != 2:
        return torch_private.linear(x, weight, bias)
    assert isinstance(x, ShardedTensor)
    shape = (*x.spec.tensor_meta.shape[:-1], int(weight.shape[0]))
    if not needs_grad(x, weight, bias):
        return from_local(torch_private.linear(x.local, weight, bias), shape, split)
    if weight_sums is None or not needs_grad(weight, bias) or torch_private.is_tracing():
        return torch_private.linear(x, weight, bias)
    weight, bias = weight_sums.on_shards(weight), None if bias is None else weight_sums.on_shards(bias)
    return differentiable.from_local(
        torch_private.linear(differentiable.to_local(x, split, "linear"), weight, bias), shape, split
    )


def on_shards_in_backward(result: Tensor) -> Tensor:
    """Make the gradient of `result` arrive sharded.

    If a later operator gathered, the gradient would otherwise be a full tensor, and every rank would compute all of
    this layer's backward pass.
    """
    return (
        differentiable.expect_gradient(result) if isinstance(result, ShardedTensor) and needs_grad(result) else result
    )


def patch_embedding(
    split_policy: SplitPolicy,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    """Run a convolution whose windows tile its input as a linear layer over sharded patches. Otherwise, return None."""
    patch = tuple(map(int, weight.shape[2:]))

    def is_(value: Any, expected: tuple[int, ...]) -> bool:
        return (value,) * len(patch) == expected or (isinstance(value, list | tuple) and tuple(value) == expected)

    tiles = is_(stride, patch) and is_(padding, (0,) * len(patch)) and is_(dilation, (1,) * len(patch))
    if not tiles or groups != 1 or x.ndim != weight.ndim or x.shape[1] != weight.shape[1] or not x.numel():
        return None
    if type(weight) not in _PLAIN and hasattr(weight, "__tensor_flatten__"):
        return None
    if any(n % size for n, size in zip(x.shape[2:], patch)):
        return None
    batch, channels, grid = x.shape[0], x.shape[1], [int(n) // size for n, size in zip(x.shape[2:], patch)]
    if math.prod(patch) == 1 and (held := split_of(x)) is not None and held.start > 1:
        patches = x.flatten(2).transpose(1, 2)
    else:
        # a 1x1 convolution that barely widens is an inner layer, not an embedding
        embeds = math.prod(patch) > 1 or weight.shape[0] > 2 * channels
        split = split_policy.of_patches(math.prod(grid)) if embeds else None
        if split is None:
            return None
        x = differentiable.full_tensor(x, "convolution").reshape(
            batch, channels, *(n for pair in zip(grid, patch) for n in pair)
        )
        x = x.permute(0, *range(2, x.ndim, 2), 1, *range(3, x.ndim, 2))
        patches = differentiable.redistribute(x.reshape(batch, math.prod(grid), -1), split, "convolution")
    result = on_shards_in_backward(torch_private.linear(patches, weight.flatten(1), bias))
    return result.transpose(1, 2).unflatten(2, grid).contiguous()
