"""Skip the parts of the encoder that need not run, because a video's frames repeat.

Image-to-video encodes one picture and then 80 frames of zeros. Each convolution sees only two frames back, so once its
input has repeated for long enough, it would give the previous chunk's output again, bit for bit, and leave its frame
cache as it is. The first layers settle soonest, so those that a chunk skips are always the first ones.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from seqpar_kernels.fused.conv_input import CACHED_FRAMES

from ...torch_private import is_fake
from .chunks import Activation, ChunkRunner, causal_conv
from .layout import Block, Layer

CHUNK_FRAMES = 4


def chunks_of(video: Tensor) -> list[Tensor]:
    """The chunks in which Wan encodes (batch, channels, frames, height, width): one frame, and then four at a time."""
    starts = range(1, video.shape[2] - CHUNK_FRAMES + 1, CHUNK_FRAMES)
    return [video[:, :, :1], *(video[:, :, start : start + CHUNK_FRAMES] for start in starts)]


def find_repeats(video: Tensor) -> list[bool]:
    """For each chunk, whether it equals the chunk before it."""
    chunks = chunks_of(video)
    if len(chunks) < 3 or video.is_meta or is_fake(video) or video.requires_grad:
        return [False] * len(chunks)
    are_equal = [(before == chunk).all() for before, chunk in itertools.pairwise(chunks[1:])]
    return [False, False, *torch.stack(are_equal).tolist()]


def repeats_of_a_still(chunks: int) -> list[bool]:
    """The repeats of a picture that is followed by zeros."""
    return [index > 1 for index in range(chunks)]


def settled_steps(blocks: Sequence[Block], repeats: Sequence[bool]) -> list[int]:
    """For each chunk, how many of the encoder's first steps would give their previous output again.

    Each block is two steps. If it starts with a residual layer, that layer's first convolution is the first of them.
    """
    counts, run = [], 0
    for is_repeat in repeats:
        run = run + 1 if is_repeat else 0
        counts.append(_count_settled(blocks, run * CHUNK_FRAMES))
    return counts


def split_counts(settled: Sequence[int], blocks: int) -> tuple[list[int], list[int]]:
    """The counts of settled steps in the encoder's first `blocks` blocks, and those in the rest."""
    return [min(count, 2 * blocks) for count in settled], [max(count - 2 * blocks, 0) for count in settled]


def _count_settled(blocks: Sequence[Block], repeated: int) -> int:
    """`repeated` is how many of the video's latest frames each equal the frame one chunk earlier."""
    frames = CHUNK_FRAMES
    for index, block in enumerate(blocks):
        has_first_step = block.layers[0].kind == "residual" and repeated - CACHED_FRAMES >= frames
        for layer in block.layers:
            repeated -= _frames_seen_before(layer)
            if layer.temporal:
                repeated, frames = repeated // 2, frames // 2
        if repeated < frames:
            return 2 * index + has_first_step
    return 2 * len(blocks)


def _frames_seen_before(layer: Layer) -> int:
    """How many frames before a chunk affect the layer's output for it."""
    return {"conv": CACHED_FRAMES, "residual": 2 * CACHED_FRAMES}.get(layer.kind, int(layer.temporal))


class SettlingRunner(ChunkRunner):
    """It calls the parts of a residual layer itself, so the encoder must be unmodified (see `stock.py`)."""

    _block_input: Tensor | None = None  # the output of the last block that has settled
    _inner: Tensor | None = None  # the input of a residual layer's second convolution, if its first has settled
    _reused: Layer | None = None  # the layers that have such an input in this chunk, and in the next
    _kept: Layer | None = None

    def run_all(self, chunks: Iterable[Tensor], settled: Sequence[int]) -> list[Tensor]:
        return list(map(self._run, chunks, settled, [*settled[1:], 0]))

    def _run(self, chunk: Tensor, settled: int, settled_next: int) -> Tensor:
        self._reused, self._kept = (self._blocks[n // 2].layers[0] if n % 2 else None for n in (settled, settled_next))
        x = Activation(chunk if self._block_input is None else self._block_input)
        if settled_next // 2 != settled // 2:
            self._block_input = None
        for count, block in enumerate(self._blocks[settled // 2 :], settled // 2 + 1):
            self._run_block(block, x)
            if count == settled_next // 2:
                self._block_input = x.total()
        self._first_chunk = False
        return x.total()

    def _layer(self, layer: Layer, given: Activation) -> Activation:
        if layer.kind != "residual":
            return super()._layer(layer, given)
        block: Any = self._coder.get_submodule(layer.path)
        x, caches = given.total(), self._caches[layer]
        shortcut = block.conv_shortcut(x)
        if layer is self._reused:
            assert self._inner is not None
            inner, self._inner = self._inner, None
        else:
            inner = causal_conv(block.conv1, block.nonlinearity(block.norm1(x)), caches, 0)
            inner = block.nonlinearity(block.norm2(inner))
        if layer is self._kept:
            self._inner = inner
        return Activation(causal_conv(block.conv2, inner, caches, 1) + shortcut)
