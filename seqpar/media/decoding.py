"""Read a user's video or sound. It is checked whole once, and stays compressed until a rank needs its contents."""

import contextlib
import io
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import av
import numpy as np
from PIL import Image

from ..options.sizes import MAX_SIDE, MAX_VIDEO_PIXELS
from ..options.spelling import OptionError
from .values import Sound

MAX_SOUND_SECONDS = 600
# Other formats, such as playlists, can make FFmpeg open further files or URLs.
_CONTAINERS = "mov,mp4,matroska,webm,avi,mpegts,gif,apng,wav,flac,mp3,ogg,aac,aiff"
_HDR_TRANSFERS = {16: "PQ", 18: "HLG"}  # FFmpeg's numbers for them


@dataclass(frozen=True, eq=False)
class VideoFile:
    data: bytes = field(repr=False)
    length: int  # in frames
    height: int  # once it is upright
    width: int
    fps: float  # the average, if it varies

    @staticmethod
    def read(data: bytes, option: str, subject: str = "") -> "VideoFile":
        """`subject` names the file in messages."""
        with _opened(data, "video", option, subject) as (container, stream):
            if (transfer := _HDR_TRANSFERS.get(stream.codec_context.color_trc)) is not None:
                raise OptionError(option, f"{subject}is HDR ({transfer}), and models take SDR; export it as SDR")
            length, shape = 0, (0, 0)
            for length, frame in enumerate(container.decode(stream), 1):
                shape = _upright_size(frame) if length == 1 else shape
                if _upright_size(frame) != shape:
                    raise OptionError(option, f"{subject}changes its size at frame {length}")
                if max(shape) > MAX_SIDE or length * shape[0] * shape[1] > MAX_VIDEO_PIXELS:
                    limits = f"{MAX_SIDE} pixels a side and {MAX_VIDEO_PIXELS:,} in all its frames"
                    raise OptionError(option, f"{subject}is over the limits of {limits}; trim it, or scale it down")
            # An edit list may hide frames, but only a file that is cut short has packets that lie past its end.
            if not length or any(entry.pos + entry.size > len(data) for entry in stream.index_entries):
                raise OptionError(option, f"{subject}is cut short, after {length} frames")
            return VideoFile(data, length, *shape, float(stream.average_rate or stream.guessed_rate or 24))

    def frames(self) -> list[Image.Image]:
        """The first `length` frames, each of them once, upright and in 8-bit RGB."""
        with _opened(self.data, "video") as (container, stream):
            decoded = itertools.islice(container.decode(stream), self.length)
            return [Image.fromarray(np.rot90(x.to_ndarray(format="rgb24"), _quarter_turns(x))) for x in decoded]

    def sound(self) -> Sound | None:
        with _opened(self.data, "video") as (container, _):
            has_sound = bool(container.streams.audio)
        return SoundFile(self.data, 0).sound() if has_sound else None


@dataclass(frozen=True, eq=False)
class SoundFile:
    data: bytes = field(repr=False)
    seconds: float

    @staticmethod
    def read(data: bytes, option: str, subject: str = "") -> "SoundFile":
        seconds = 0.0
        with _opened(data, "audio", option, subject) as (container, stream):
            for frame in container.decode(stream):
                if (seconds := seconds + frame.samples / frame.sample_rate) > MAX_SOUND_SECONDS:
                    raise OptionError(option, f"{subject}is over the limit of {MAX_SOUND_SECONDS} seconds")
        if not seconds:
            raise OptionError(option, f"{subject}holds no sound")
        return SoundFile(data, seconds)

    def sound(self, rate: int | None = None, mono: bool = False) -> Sound:
        """In stereo or mono, and by default at its own rate."""
        with _opened(self.data, "audio") as (container, stream):
            rate = rate or stream.rate
            resampler = av.AudioResampler("fltp", "mono" if mono or stream.channels == 1 else "stereo", rate)
            frames = itertools.chain(container.decode(stream), [None])  # None flushes the resampler
            return Sound(
                np.concatenate([x.to_ndarray() for frame in frames for x in resampler.resample(frame)], 1), rate
            )


@contextlib.contextmanager
def _opened(data: bytes, kind: str, option: str = "", subject: str = "") -> Iterator[tuple[Any, Any]]:
    """The container, and its first stream of this kind. `option` is needed only while the file is being checked."""
    settings = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    try:
        with av.open(io.BytesIO(data), "r", options=settings, metadata_errors="replace") as container:
            streams = [stream for stream in getattr(container.streams, kind) if stream.codec_context is not None]
            if not streams:
                raise OptionError(option, f"{subject}holds no {kind}")
            yield container, streams[0]
    except (av.FFmpegError, OSError) as error:
        raise OptionError(
            option, f"{subject}is damaged, or is not {kind} in a known format: {error.strerror}"
        ) from None


def _quarter_turns(frame: Any) -> int:
    """Counterclockwise. A phone stores its sensor's pixels, and says how a player must turn them."""
    return int(round(frame.rotation / 90) % 4)


def _upright_size(frame: Any) -> tuple[int, int]:
    return (frame.width, frame.height) if _quarter_turns(frame) % 2 else (frame.height, frame.width)
