"""Wan's decoder with one pass over the pixels between any two convolutions, where diffusers' layers make about ten.

Tensors are (batch, channels, frames, height, width), with the channels last in memory, as tensor cores read them.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqpar_kernels.fused import conv_input
from seqpar_kernels.fused.conv_input import CACHED_FRAMES

from .chunks import Activation, ChunkRunner
from .layers import RankRows, with_halo
from .layout import Block, Layer, Window


class FusedRunner(ChunkRunner):
    """Reads the layers' weights without calling them, so the decoder must be unmodified (see `stock.py`)."""

    def __init__(
        self, coder: nn.Module, blocks: Sequence[Block], windows: dict[Layer, Window] | None, ranks: RankRows
    ) -> None:
        super().__init__(coder, blocks, windows)
        self._ranks = ranks
        self._frame_caches: dict[nn.Module, Tensor] = {}  # by the convolution that reads each

    def _layer(self, layer: Layer, given: Activation) -> Activation:
        module: Any = self._coder.get_submodule(layer.path)
        if layer.kind == "attention":
            return super()._layer(layer, given)
        if layer.kind == "norm":
            return Activation(given.values, given.bias, given.shortcut, module.gamma)
        if layer.kind == "conv":
            return Activation(self._convolve(module, self._input_of(module, given, given.gamma)), module.bias)
        if layer.kind == "residual":
            return self._residual(module, given)
        return self._upsample(module, given.total(), layer.temporal and not self._first_chunk)

    def _add_shortcut(self, x: Activation, shortcut: Tensor) -> Activation:
        return Activation(x.values.add_(shortcut), x.bias)  # its channels are not last, so the kernel cannot add it

    def _residual(self, block: Any, x: Activation) -> Activation:
        padded = self._input_of(block.conv1, x, block.norm1.gamma, keeps_sum=True)
        inner = Activation(self._convolve(block.conv1, padded), block.conv1.bias)
        del padded  # each tensor is freed before the next of its size is made
        padded = self._input_of(block.conv2, inner, block.norm2.gamma)
        del inner
        result = self._convolve(block.conv2, padded)
        del padded
        if isinstance(block.conv_shortcut, nn.Identity):
            return Activation(result, block.conv2.bias, x.values)
        shortcut = self._convolve(block.conv_shortcut, x.values)
        return Activation(result, block.conv2.bias + block.conv_shortcut.bias, shortcut)

    def _upsample(self, resampler: Any, x: Tensor, doubles_frames: bool) -> Activation:
        """One copy repeats each pixel, and interleaves the frames that the convolution in time has made."""
        batch, channels, frames, rows, columns = x.shape
        copies = 2 if doubles_frames else 1
        if doubles_frames:
            conv = resampler.time_conv
            x = self._convolve(conv, self._input_of(conv, Activation(x), gamma=None))
            x.add_(conv.bias.view(-1, 1, 1, 1))
        conv = resampler.resample[1]
        halo = self._halo_rows(conv)
        padded = x.new_empty(batch, copies * frames, 2 * rows + 2 * halo, 2 * columns, channels)
        target = padded.narrow(2, halo, 2 * rows).view(batch, frames, copies, rows, 2, columns, 2, channels)
        source = x.unflatten(1, (copies, channels)).permute(0, 3, 1, 4, 5, 2)
        target.copy_(source[:, :, :, :, None, :, None])
        del x, source
        images = self._convolve(conv, padded.flatten(0, 1).movedim(3, 1))
        return Activation(images.unflatten(0, (batch, -1)).transpose(1, 2), conv.bias)

    def _input_of(self, conv: Any, x: Activation, gamma: Tensor | None, keeps_sum: bool = False) -> Tensor:
        """The convolution's cached frames and its activated input, with room for the neighbouring ranks' rows.

        With `keeps_sum`, the additions that `x` still needed are done in it.
        """
        values = _channels_last(x.values)
        shortcut = None if x.shortcut is None else _channels_last(x.shortcut)
        batch, frames, rows, columns, channels = values.shape
        if conv not in self._frame_caches:
            self._frame_caches[conv] = values.new_zeros(batch, CACHED_FRAMES, rows, columns, channels)
        halo = self._halo_rows(conv)
        padded = values.new_empty(batch, CACHED_FRAMES + frames, rows + 2 * halo, columns, channels)
        stores_sum = keeps_sum and not (x.bias is None and shortcut is None)
        gain = None if gamma is None else gamma.flatten()
        cache = self._frame_caches[conv]
        conv_input.prepare(values, x.bias, shortcut, gain, cache, padded.narrow(2, halo, rows), stores_sum)
        if keeps_sum:
            x.values, x.bias, x.shortcut = values.movedim(4, 1), None, None
        return padded.movedim(4, 1)

    def _halo_rows(self, conv: Any) -> int:
        """The rows that a convolution needs from each neighbouring rank."""
        return 0 if self._ranks.lengths is None else conv.kernel_size[-2] // 2

    def _convolve(self, conv: Any, padded: Tensor) -> Tensor:
        """Without the bias. The convolution itself pads the columns, and the rows where they have no halo."""
        if halo := self._halo_rows(conv):
            with_halo(padded, halo, halo, self._ranks.comm)
        padding = conv.kernel_size[-2] // 2 - halo, conv.kernel_size[-1] // 2
        if padded.ndim == 4:
            return F.conv2d(padded, conv.weight.contiguous(memory_format=torch.channels_last), padding=padding)
        return F.conv3d(padded, conv.weight.contiguous(memory_format=torch.channels_last_3d), padding=(0, *padding))


def _channels_last(x: Tensor) -> Tensor:
    """As (batch, frames, height, width, channels), with each frame contiguous. It is copied only if it must be."""
    x = x.movedim(1, 4)
    whole_pixels = all(stride % x.shape[4] == 0 for stride in x.stride()[:2])
    return x if whole_pixels and x[0, 0].is_contiguous() else x.clone(memory_format=torch.contiguous_format)
