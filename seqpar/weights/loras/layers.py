"""Modules that take a layer's place, and add an adapter's change to its result without touching its weight."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqpar_kernels.fused.linear import Fp8Input

from ..edits import HadamardDelta, KroneckerDelta


class Wrapper(nn.Module):
    def __init__(self, base_layer: nn.Module) -> None:
        super().__init__()
        self.base_layer: Any = base_layer

    @property
    def weight(self) -> Any:
        """Some models read a layer's weight to learn its dtype."""
        return self.base_layer.weight


class LoraLayer(Wrapper):
    """A layer with its LoRAs, joined into one pair of matrices. Merging them into 16 bits would round them."""

    def __init__(self, base_layer: nn.Module, down: Tensor, up: Tensor) -> None:
        super().__init__(base_layer)
        self.down, self.up = frozen(down), frozen(up)

    @property
    def takes_fp8_input(self) -> bool:
        """Tells a fused block that it may pass an `Fp8Input`, provided that it holds the `values` too."""
        return getattr(self.base_layer, "takes_fp8_input", False)

    def forward(self, given: Tensor | Fp8Input) -> Tensor:
        layer = self.base_layer
        x = given.values if isinstance(given, Fp8Input) else given
        assert x is not None
        if isinstance(layer, nn.Conv3d):
            inner = F.conv3d(x, self.down.view(len(self.down), -1, *layer.kernel_size), stride=layer.stride)
            return layer(x) + F.conv3d(inner, self.up[..., None, None, None])
        result, inner = layer(given), F.linear(x, self.down)
        if hasattr(result, "__tensor_flatten__"):  # the rows of a sharded tensor may not view as one matrix
            return result.add_(F.linear(inner, self.up))
        # The matmul adds to the result as it goes, which saves writing and reading a second tensor of that size.
        result.view(-1, len(self.up)).addmm_(inner.reshape(-1, len(self.down)), self.up.T)
        return result


class HadamardLayer(Wrapper):
    """A linear layer with a LoHa. Its change has no cheaper form, so it is built for each call, and costs a matmul."""

    def __init__(self, base_layer: nn.Module, delta: HadamardDelta, like: Tensor) -> None:
        """`like` has the device and the dtype of the new parameters."""
        super().__init__(base_layer)
        first, second = delta
        self.first_down, self.first_up = frozen(first.down.to(like)), frozen((first.up.float() * first.factor).to(like))
        self.second_down, self.second_up = frozen(second.down.to(like)), frozen(second.up.to(like))

    def forward(self, x: Tensor) -> Tensor:
        change = (self.first_up @ self.first_down).mul_(self.second_up @ self.second_down)
        return self.base_layer(x).add_(F.linear(x, change))


class KroneckerLayer(Wrapper):
    """A linear layer with a LoKr. Each token is seen as a matrix, which the two factors multiply from either side."""

    def __init__(self, base_layer: nn.Module, delta: KroneckerDelta, like: Tensor) -> None:
        super().__init__(base_layer)
        self.left = frozen((delta.left.float() * delta.factor).to(like))
        self.right = frozen(delta.right[0].to(like))
        self.right_down = frozen(delta.right[1].to(like)) if len(delta.right) == 2 else None
        self.output_gain, self.input_gain = _by_row_and_column([] if delta.gain is None else [delta.gain], like)
        self._rows = slice(delta.rows.start, delta.rows.stop)

    def forward(self, x: Tensor) -> Tensor:
        inner = x if self.input_gain is None else x * self.input_gain
        inner = inner.unflatten(-1, (self.left.shape[1], -1))
        inner = inner if self.right_down is None else F.linear(inner, self.right_down)
        inner = F.linear(inner, self.right)
        change = F.linear(inner.transpose(-1, -2), self.left).transpose(-1, -2).flatten(-2)[..., self._rows]
        return self.base_layer(x).add_(change if self.output_gain is None else change * self.output_gain)


class GainLayer(Wrapper):
    """A linear layer whose weight's rows or columns grow by a share of themselves, as a DoRA's magnitudes ask."""

    def __init__(self, base_layer: nn.Module, gains: list[Tensor], like: Tensor) -> None:
        super().__init__(base_layer)
        self.of_rows, self.of_columns = _by_row_and_column(gains, like)

    def forward(self, x: Tensor) -> Tensor:
        layer = self.base_layer
        result = layer(x if self.of_columns is None else torch.addcmul(x, x, self.of_columns))
        if self.of_rows is None:
            return result
        product = result if self.of_columns is None else layer(x)
        return torch.addcmul(result, product if layer.bias is None else product - layer.bias, self.of_rows)


def _by_row_and_column(gains: list[Tensor], like: Tensor) -> list[nn.Parameter | None]:
    """The sum of those that have a value for each row, and the sum of those that have one for each column."""
    kinds = [gain for gain in gains if len(gain) > 1], [gain for gain in gains if len(gain) == 1]
    return [frozen(torch.stack(each).sum(0).flatten().to(like)) if each else None for each in kinds]


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)
