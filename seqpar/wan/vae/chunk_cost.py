"""The memory, the arithmetic and the bytes moved as a video's chunks go through some blocks of Wan's VAE.

The VAE runs a video in chunks: the first frame, and then four frames at a time. Each causal convolution keeps the last
two frames of its input for the next chunk. `EncoderCost` follows the tensors that diffusers' layers make, and
`DecoderCost` those of `fused.py`.
"""

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .layout import Block, Layer, Window, output_rows

_NORM_PASSES = 11  # over its input, by diffusers' norm and the activation after it


class Work(NamedTuple):
    flop: float = 0
    moved_bytes: float = 0  # that kernels read and write, the convolutions included
    exchanges: int = 0  # with other ranks, each of which the next kernel waits for

    def plus(self, other: "Work", times: int = 1) -> "Work":
        return Work(*(ours + times * theirs for ours, theirs in zip(self, other)))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Video:
    """What a rank runs. `rows` and `columns` are those of the whole latents."""

    chunks: int
    rows: int
    columns: int
    ranks: int
    itemsize: int


class BlocksCost(abc.ABC):
    """The `peak` of memory and the `work` of these blocks, on a `band` of latent rows.

    `windows` is None where the ranks exchange their edges, and need no extra rows.
    """

    def __init__(
        self, video: Video, blocks: Sequence[Block], band: range, windows: Mapping[Layer, Window] | None = None
    ) -> None:
        self._video, self._blocks, self._band, self._windows = video, blocks, band, windows
        self._exchanges_edges = windows is None and video.ranks > 1
        self._caches: dict[tuple[Layer, int], int] = {}  # the bytes of each convolution's cached frames
        self._works = [Work()] * 2 * len(blocks)  # of each step (see `repeats.py`), in the chunk that is being counted
        self._step = 0
        self.peak = 0
        self.work = Work()

    def run(self, frames: int, settled: Sequence[int]) -> "BlocksCost":
        """Each chunk after the first has `frames` input frames, and skips its count of `settled` steps."""
        for chunk, skipped in enumerate(settled):
            if chunk < 3:  # the later ones cost what the third does
                self._works = [Work()] * len(self._works)
                self._chunk(frames if chunk else 1, is_first=chunk == 0, most_settled=max(settled) * (chunk == 2))
            for work in self._works[skipped:]:
                self.work = self.work.plus(work)
        return self

    @abc.abstractmethod
    def _chunk(self, frames: int, is_first: bool, most_settled: int) -> None: ...

    def _rows(self, layer: Layer) -> range:
        if self._windows is not None:
            return self._windows[layer].reads
        return range(self._band.start * layer.scale, self._band.stop * layer.scale)

    def _plane(self, layer: Layer) -> int:
        """The bytes of one channel of one frame of the layer's input."""
        return len(self._rows(layer)) * self._video.columns * layer.scale * self._video.itemsize

    def _note(self, alive: float) -> None:
        self.peak = max(self.peak, int(sum(self._caches.values()) + alive))

    def _count(self, flop: float = 0, moved_bytes: float = 0, has_halo: bool = False) -> None:
        work = Work(flop, moved_bytes, int(has_halo and self._exchanges_edges))
        self._works[self._step] = self._works[self._step].plus(work)

    def _attention(self, layer: Layer, held: int) -> None:
        video, size = self._video, layer.channels_in * self._plane(layer)
        keys = video.rows * video.columns
        gathered = 4 * layer.channels_in * keys * video.itemsize if video.ranks > 1 else 0
        self._note(held + 7 * size + gathered)
        flop = (8 * layer.channels_in + 4 * keys) * size / video.itemsize
        self._count(flop, 28 * size + gathered, has_halo=True)


class EncoderCost(BlocksCost):
    def _chunk(self, frames: int, is_first: bool, most_settled: int) -> None:
        x = 0  # the bytes of the tensor that passes from layer to layer; the first is the caller's
        settled_output = 0  # the most of the earlier blocks' tensors that may be kept for the next chunk
        for number, block in enumerate(self._blocks):
            self._step = 2 * number
            block_input, first = x, block.layers[0]
            inner = first.channels_out * frames * self._plane(first) if 2 * number < most_settled else 0
            for index, layer in enumerate(block.layers):
                held = settled_output + x + (block_input if block.shortcut and index else 0)
                frames = self._layer(layer, held, frames, is_first)
                columns = self._video.columns * layer.scale // (2 if layer.kind == "down" else 1)
                rows = len(output_rows(layer, self._rows(layer)))
                x = layer.channels_out * frames * rows * columns * self._video.itemsize
            if block.shortcut:  # it pads a first chunk to two frames, and makes two copies of its input
                self._note(settled_output + block_input + x + block_input * (4 if is_first and layer.temporal else 2))
                self._count(moved_bytes=5 * block_input + 4 * x)
            if 0 < 2 * number <= most_settled:
                settled_output = max(settled_output, block_input + inner * (first.kind == "residual"))

    def _layer(self, layer: Layer, held: int, frames: int, is_first: bool) -> int:
        """Count one layer, whose input is among the `held` bytes. Returns the frames of its output."""
        a, b, itemsize = layer.channels_in, layer.channels_out, self._video.itemsize
        channel = frames * self._plane(layer)
        if layer.kind == "norm":
            self._normalise(held, a * channel)
        elif layer.kind == "conv":
            self._causal_conv((layer, 0), held, a, b, frames)
        elif layer.kind == "residual":
            if a != b:
                held += b * channel
            self._normalise(held, a * channel)
            self._causal_conv((layer, 0), held + a * channel, a, b, frames)
            self._normalise(held + b * channel, b * channel)
            self._step |= 1
            self._causal_conv((layer, 1), held + b * channel, b, b, frames)
            self._count(moved_bytes=3 * b * channel)
            if a != b:
                self._count(2 * a * b * channel / itemsize, (3 * a + b) * channel)
        elif layer.kind == "attention":
            self._attention(layer, held)
        else:
            made = b * frames * (len(self._rows(layer)) // 2) * self._video.columns * layer.scale // 2 * itemsize
            self._note(held + a * channel + made)
            self._count(2 * 9 * a * made / itemsize, 3 * a * channel + made, has_halo=True)
            if layer.temporal:
                self._caches[layer, 0] = made // frames
            if layer.temporal and not is_first:
                self._count(3 * a * made / itemsize, 7 * made)
                frames //= 2
        return frames

    def _normalise(self, held: int, size: int) -> None:
        self._note(held + 3 * size)
        self._count(moved_bytes=_NORM_PASSES * size)

    def _causal_conv(self, key: tuple[Layer, int], held: int, a: int, b: int, frames: int) -> None:
        """A convolution of 3 x 3 x 3, from `a` channels to `b`, with the frame cache named `key`."""
        layer, itemsize = key[0], self._video.itemsize
        plane, cached = self._plane(layer), self._caches.get(key, 0)
        next_cache = min(2 * a * plane, a * frames * plane + cached)
        joined = a * frames * plane + cached if cached else 0
        padded = a * (frames + 2) * (len(self._rows(layer)) + 2) * (self._video.columns * layer.scale + 2) * itemsize
        made, weight = b * frames * plane, 27 * a * b
        self._note(held + next_cache + padded + max(joined, made))
        self._caches[key] = next_cache
        moved = 2 * next_cache + 3 * joined + 2 * padded + made + weight * itemsize
        self._count(2 * weight * frames * plane / itemsize, moved, has_halo=True)


class DecoderCost(BlocksCost):
    def _chunk(self, frames: int, is_first: bool, most_settled: int) -> None:
        x = shortcut = 0  # the bytes of an `Activation`'s two tensors; the first input is the caller's
        for number, block in enumerate(self._blocks):
            self._step = 2 * number
            if block.shortcut:
                self._add_up(x, shortcut)
                shortcut = 0
            block_input = x if block.shortcut else 0
            for index, layer in enumerate(block.layers):
                held = x + (block_input if index else 0)
                if layer.kind == "residual":
                    shortcut = self._residual(layer, held, shortcut, frames)
                elif layer.kind == "conv":
                    self._causal_conv((layer, 0), held + shortcut, 0, layer.channels_in, layer.channels_out, frames)
                    self._count(moved_bytes=shortcut)
                    shortcut = 0
                elif layer.kind != "norm":  # a norm is left to the next convolution's input
                    self._add_up(x, shortcut)
                    shortcut = 0
                if layer.kind == "attention":
                    self._attention(layer, held)
                elif layer.kind == "up":
                    frames = self._upsample(layer, held, frames, layer.temporal and not is_first)
                x = layer.channels_out * frames * self._plane(layer) * (4 if layer.kind == "up" else 1)
            if block.shortcut:  # it makes two copies at the higher resolution, of two frames even for a first chunk
                self._note(block_input + x + x * (4 if is_first and layer.temporal else 2))
                self._count(moved_bytes=block_input + 7 * x)

    def _add_up(self, x: int, shortcut: int) -> None:
        self._count(moved_bytes=2 * x + 3 * shortcut)

    def _residual(self, layer: Layer, held: int, shortcut: int, frames: int) -> int:
        """Returns the bytes of the shortcut that it leaves to be added."""
        a, b, channel = layer.channels_in, layer.channels_out, frames * self._plane(layer)
        self._causal_conv((layer, 0), held, shortcut, a, b, frames)
        self._causal_conv((layer, 1), held, b * channel, b, b, frames)
        self._count(moved_bytes=shortcut + a * channel)
        if a != b:
            self._count(2 * a * b * channel / self._video.itemsize, (a + b) * channel)
        return b * channel

    def _upsample(self, layer: Layer, held: int, frames: int, doubles_frames: bool) -> int:
        """Returns the frames of its output."""
        a, b, itemsize = layer.channels_in, layer.channels_out, self._video.itemsize
        if doubles_frames:
            self._causal_conv((layer, 0), held, 0, a, 2 * a, frames, side=1)
            frames *= 2
            self._count(moved_bytes=2 * a * frames * self._plane(layer))
        channel, weight = frames * self._plane(layer), 9 * a * b * itemsize
        padded = 4 * a * channel * (1 + self._exchanges_edges / len(self._rows(layer)))
        self._note(held + padded + max(a * channel * doubles_frames, 4 * b * channel + weight))
        moved = a * channel + 2 * padded + 4 * b * channel + 3 * weight
        self._count(2 * 9 * a * b * 4 * channel / itemsize, moved, has_halo=True)
        return frames

    def _causal_conv(
        self, key: tuple[Layer, int], held: int, freed: int, a: int, b: int, frames: int, side: int = 3
    ) -> None:
        """A convolution of 3 x `side` x `side`. The `freed` bytes are held only until its input has been made."""
        layer, itemsize = key[0], self._video.itemsize
        plane, has_halo = self._plane(layer), side > 1
        self._caches[key] = cache = 2 * a * plane
        padded = a * (frames + 2) * plane * (1 + 2 * (has_halo and self._exchanges_edges) / len(self._rows(layer)))
        made, weight = b * frames * plane, 3 * side * side * a * b * itemsize
        self._note(held + padded + max(freed, made + weight))  # the weight is copied, to put its channels last
        moved = a * frames * plane + 2 * cache + 2 * padded + made + 3 * weight
        self._count(2 * weight * frames * plane / itemsize**2, moved, has_halo)
