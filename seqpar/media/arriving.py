"""A video whose frames one thread encodes while another is still adding them."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .values import Frames


class Withdrawn(Exception):
    """The rest of the video will not come, and the frames so far may be wrong."""


class ArrivingFrames:
    """It stands for an array of `Frames` that is read in order. Reading raises `Withdrawn` unless it ends whole."""

    def __init__(self, shape: tuple[int, int, int, int]) -> None:
        self.shape = shape
        self._array = np.empty(shape, np.uint8)
        self._count = 0
        self._is_whole: bool | None = None  # None until it has ended
        self._changed = threading.Condition()

    def add(self, frames: Frames) -> None:
        self._array[self._count : self._count + len(frames)] = frames
        with self._changed:
            self._count += len(frames)
            self._changed.notify_all()

    def end(self, is_whole: bool) -> None:
        """Only the first call counts."""
        with self._changed:
            if self._is_whole is None:
                self._is_whole = is_whole
            self._changed.notify_all()

    def __iter__(self) -> Iterator[Any]:
        for index, frame in enumerate(self._array):
            self._wait(lambda: self._count > index)  # noqa: B023 (it is called at once)
            yield frame
        self.whole()

    def whole(self) -> Frames:
        """Wait until it has ended."""
        self._wait(lambda: False)
        return self._array

    def _wait(self, is_ready: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: is_ready() or self._is_whole is not None)
        if self._is_whole is False:
            raise Withdrawn
