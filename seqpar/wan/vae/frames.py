"""Bring a video to rank 0 as 8-bit frames, one chunk at a time while it is decoded."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from ...comm import Comm


class FrameSink(Protocol):
    """Takes a video on rank 0. The frames may be wrong until the decode that gives them has returned."""

    def start(self, shape: tuple[int, int, int, int]) -> None:
        """A video of (frames, height, width, channels) begins. If it begins again, the earlier frames are void."""

    def add(self, frames: Tensor) -> None:
        """The next frames, as uint8 on the device."""


class CollectedFrames:
    """A `FrameSink` that keeps the whole video on the host."""

    video: Tensor | None = None

    def start(self, shape: tuple[int, int, int, int]) -> None:
        self.video = self._rest = torch.empty(shape, dtype=torch.uint8, device="cpu")

    def add(self, frames: Tensor) -> None:
        self._rest[: len(frames)] = frames
        self._rest = self._rest[len(frames) :]


def to_bytes(video: Tensor) -> Tensor:
    """From -1 to 1, to uint8. A float32 input is overwritten."""
    return video.float().div_(2).add_(0.5).mul_(255).round_().byte()


def gather_on_rank_0(chunk: Tensor, lengths: Sequence[int] | None, comm: Comm) -> Tensor | None:
    """Join the ranks' rows of a chunk of (1, channels, frames, rows, width) into (frames, height, width, channels).

    `lengths` are the ranks' counts of latent rows, or None if each has all the rows. The other ranks return None.
    """
    own = chunk[0].permute(1, 2, 3, 0).contiguous()
    if lengths is None:
        return own if comm.rank == 0 else None
    if comm.rank > 0:
        comm.send_recv({0: own}, {}).wait()
        return None
    frames, rows, width, channels = own.shape
    others = [own.new_empty(frames, rows // lengths[0] * length, width, channels) for length in lengths[1:]]
    comm.send_recv({}, dict(enumerate(others, 1))).wait()
    return torch.cat([own, *others], 1)
