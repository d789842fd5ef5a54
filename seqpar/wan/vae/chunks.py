"""Run some blocks of Wan's encoder or decoder on the consecutive chunks of a video, and hold their frame caches.

Tensors here are (batch, channels, frames, height, width).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from seqpar_kernels.fused.conv_input import CACHED_FRAMES

from .layout import Block, Layer, Window, output_rows


@dataclass
class Activation:
    """A layer's output. A fused layer leaves its last steps to the kernel that makes the next convolution's input."""

    values: Tensor
    bias: Tensor | None = None  # these two are still to be added to `values`
    shortcut: Tensor | None = None
    gamma: Tensor | None = None  # the gain of a norm that is still to be applied, with SiLU

    def total(self) -> Tensor:
        """Do the additions, in place."""
        if self.shortcut is not None:
            self.values.add_(self.shortcut)
        if self.bias is not None:
            self.values.add_(self.bias.view(-1, 1, 1, 1))
        self.bias = self.shortcut = None
        return self.values

    def become(self, other: "Activation") -> None:
        vars(self).update(vars(other))

    def cropped(self, has: range, wanted: range) -> "Activation":
        shortcut = None if self.shortcut is None else crop(self.shortcut, has, wanted)
        return Activation(crop(self.values, has, wanted), self.bias, shortcut, self.gamma)


class ChunkRunner:
    """Calls diffusers' own layers.

    With `windows`, a chunk is the rows `reads` of the whole, and each layer's output is cropped to its exact rows.
    """

    def __init__(self, coder: nn.Module, blocks: Sequence[Block], windows: dict[Layer, Window] | None = None) -> None:
        self._coder, self._blocks, self._windows = coder, blocks, windows
        self._caches: dict[Layer, list[Any]] = {layer: [None, None] for block in blocks for layer in block.layers}
        self._first_chunk = True

    @property
    def reads(self) -> range:
        assert self._windows is not None
        return self._windows[self._blocks[0].layers[0]].reads

    def __call__(self, chunk: Tensor) -> Tensor:
        x = Activation(chunk)
        for block in self._blocks:
            self._run_block(block, x)
        self._first_chunk = False
        return x.total()

    def _run_block(self, block: Block, x: Activation) -> None:
        """Each layer's output replaces the contents of `x`, so that the caller does not keep the first input alive."""
        block_input = x.total() if block.shortcut else None
        for layer in block.layers:
            x.become(self._layer(layer, x))
            if self._windows is not None:
                reads, keeps = self._windows[layer]
                x.become(x.cropped(output_rows(layer, reads), keeps))
        if block_input is not None:
            x.become(self._add_shortcut(x, self._shortcut(block, block_input)))

    def _layer(self, layer: Layer, given: Activation) -> Activation:
        module, cache, x = self._coder.get_submodule(layer.path), self._caches[layer], given.total()
        if layer.kind == "attention":
            return Activation(module(x))
        if layer.kind == "norm":
            return Activation(self._coder.get_submodule("nonlinearity")(module(x)))
        if layer.kind != "conv":
            return Activation(module(x, feat_cache=cache, feat_idx=[0]))
        return Activation(causal_conv(module, x, cache, 0))

    def _add_shortcut(self, x: Activation, shortcut: Tensor) -> Activation:
        return Activation(x.total() + shortcut)

    def _shortcut(self, block: Block, x: Tensor) -> Tensor:
        assert block.shortcut is not None
        module, last = self._coder.get_submodule(block.shortcut), block.layers[-1]
        options = {"first_chunk": self._first_chunk} if last.kind == "up" else {}
        if self._windows is None:
            return module(x, **options)
        rows, keeps = self._windows[block.layers[0]].reads, self._windows[last].keeps
        if last.kind == "down":
            return module(crop(x, rows, range(2 * keeps.start, 2 * keeps.stop)))
        reads = range(keeps.start // 2, (keeps.stop + 1) // 2)
        return crop(module(crop(x, rows, reads), **options), output_rows(last, reads), keeps)


def causal_conv(conv: nn.Module, x: Tensor, caches: list[Any], index: int) -> Tensor:
    """Call one of diffusers' causal convolutions, which leave their frame cache to the caller."""
    before, caches[index] = caches[index], x[:, :, -CACHED_FRAMES:].clone()
    if before is not None and x.shape[2] < CACHED_FRAMES:
        caches[index] = torch.cat([before[:, :, -1:], caches[index]], 2)
    return conv(x, before)


def crop(x: Tensor, has: range, wanted: range) -> Tensor:
    """Return the rows `wanted` of a tensor that holds the rows `has`."""
    return x.narrow(3, wanted.start - has.start, len(wanted))
