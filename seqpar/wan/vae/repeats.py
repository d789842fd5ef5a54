"""Which blocks of the encoder need not run, because a video's frames repeat.

Image-to-video encodes one picture and then 80 frames of zeros. Each convolution sees only two frames back, so once its
input has repeated for long enough, it would give the previous chunk's output again, bit for bit, and leave its frame
cache as it is. The first blocks settle soonest, so the blocks that a chunk skips are always the first ones.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ...torch_private import is_fake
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


def settled_blocks(blocks: Sequence[Block], repeats: Sequence[bool]) -> list[int]:
    """For each chunk, how many of the encoder's blocks would give their previous output again."""
    counts, run = [], 0
    for is_repeat in repeats:
        run = run + 1 if is_repeat else 0
        counts.append(_count_settled(blocks, run * CHUNK_FRAMES))
    return counts


def _count_settled(blocks: Sequence[Block], repeated: int) -> int:
    """`repeated` is how many of the video's latest frames each equal the frame one chunk earlier."""
    frames = CHUNK_FRAMES
    for index, block in enumerate(blocks):
        for layer in block.layers:
            repeated -= _frames_seen_before(layer)
            if layer.temporal:
                repeated, frames = repeated // 2, frames // 2
        if repeated < frames:
            return index
    return len(blocks)


def _frames_seen_before(layer: Layer) -> int:
    """How many frames before a chunk affect the layer's output for it."""
    return {"conv": 2, "residual": 4}.get(layer.kind, int(layer.temporal))
