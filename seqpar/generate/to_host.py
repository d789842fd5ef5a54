"""Bring decoded frames from rank 0's device to the host, without making that rank wait for the copy or its reader."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from ..media.values import Frames
from ..wan.vae.frames import FrameSink


class FrameReader(Protocol):
    """As `FrameSink`, for frames on the host. One thread calls it, in order."""

    def start(self, shape: tuple[int, int, int, int]) -> None: ...

    def add(self, frames: Frames) -> None: ...


@contextlib.contextmanager
def passing_frames_to(reader: FrameReader) -> Iterator[FrameSink]:
    """When the block ends, `reader` has been given all that the sink was."""
    with concurrent.futures.ThreadPoolExecutor(1, "seqpar frames") as thread:
        calls = []
        yield _ToHost(reader, lambda *call: calls.append(thread.submit(*call)))
    for call in calls:
        call.result()


class _ToHost:
    def __init__(self, reader: FrameReader, call_later: Callable[..., object]) -> None:
        self._reader, self._call_later = reader, call_later

    def start(self, shape: tuple[int, int, int, int]) -> None:
        self._call_later(self._reader.start, shape)

    def add(self, frames: Tensor) -> None:
        copied = None
        if frames.is_cuda:
            frames = torch.empty(frames.shape, dtype=frames.dtype, device="cpu", pin_memory=True).copy_(frames, True)
            copied = torch.cuda.Event(blocking=True)  # waiting for it then takes no core from the encoder
            copied.record()
        self._call_later(self._pass_on, frames, copied)

    def _pass_on(self, frames: Tensor, copied: Any) -> None:
        if copied is not None:
            copied.synchronize()
        self._reader.add(frames.numpy())
