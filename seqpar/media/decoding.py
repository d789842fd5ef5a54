"""Read a user's video or sound. It is checked whole once, and stays compressed until a rank needs its contents."""

import bisect
import contextlib
import dataclasses
import io
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import av
import numpy as np
from av.video.reformatter import Colorspace, Interpolation
from PIL import Image

from ..options.sizes import MAX_SIDE, MAX_VIDEO_PIXELS
from ..options.spelling import OptionError
from . import fitting
from .values import Sound

MAX_SOUND_SECONDS = 600
# Other formats, such as playlists, can make FFmpeg open further files or URLs.
_CONTAINERS = "mov,mp4,matroska,webm,avi,mpegts,gif,apng,wav,flac,mp3,ogg,aac,aiff"
_UNSPECIFIED = 2  # among FFmpeg's colour matrices
_VPX_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_HDR_TRANSFERS = {16: "PQ", 18: "HLG"}  # FFmpeg's numbers for them


@dataclass(frozen=True, eq=False)
class VideoFile:
    """A video as a player shows it. A copy with another size or other `picks` gives its frames fitted to those."""

    data: bytes = field(repr=False)
    height: int
    width: int
    fps: float  # the average, if it varies
    picks: tuple[int, ...] = field(repr=False)  # for each frame that it gives, that frame's position in the file
    times: tuple[float, ...] = field(repr=False)  # when each of the file's frames appears, in seconds from the first
    is_paint_layer: bool = False  # its frames are then its alpha channel, in grey

    @property
    def length(self) -> int:
        return len(self.picks)

    @staticmethod
    def read(data: bytes, option: str, subject: str = "") -> "VideoFile":
        """`subject` names the file in messages."""
        with _opened(data, "video", option, subject) as (container, stream):
            if (transfer := _HDR_TRANSFERS.get(stream.codec_context.color_trc)) is not None:
                raise OptionError(option, f"{subject}is HDR ({transfer}), and models take SDR; export it as SDR")
            fps = float(stream.average_rate or stream.guessed_rate or 24)
            times: list[float] = []
            shape = (0, 0)
            for length, frame in enumerate(container.decode(stream), 1):
                shape = _shown_size(frame, stream) if length == 1 else shape
                if _shown_size(frame, stream) != shape:
                    raise OptionError(option, f"{subject}changes its size at frame {length}")
                if max(shape) > MAX_SIDE or length * shape[0] * shape[1] > MAX_VIDEO_PIXELS:
                    limits = f"{MAX_SIDE} pixels a side and {MAX_VIDEO_PIXELS:,} in all its frames"
                    raise OptionError(option, f"{subject}is over the limits of {limits}; trim it, or scale it down")
                times.append(length / fps if frame.time is None else frame.time)
            # An edit list may hide frames, but only a file that is cut short has packets that lie past its end.
            if not times or any(entry.pos + entry.size > len(data) for entry in stream.index_entries):
                raise OptionError(option, f"{subject}is cut short, after {len(times)} frames")
            return VideoFile(data, *shape, fps, tuple(range(len(times))), tuple(x - times[0] for x in sorted(times)))

    def as_mask(self) -> "VideoFile":
        """White where the result may change. If the video has transparency, those are the parts that are opaque."""
        with _opened(self.data, "video") as (container, stream):
            frames = itertools.takewhile(_may_have_alpha, _decoded_with_alpha(container, stream))
            is_paint_layer = any(_alpha(frame).min() < 255 for frame in frames)
        return dataclasses.replace(self, is_paint_layer=is_paint_layer)

    def cut(self, length: int) -> "VideoFile":
        return dataclasses.replace(self, picks=self.picks[:length])

    def at_rate(self, fps: float) -> "VideoFile":
        """The whole file at a steady `fps` and at its own speed, for which frames are dropped or repeated."""
        count = max(1, round(len(self.times) * fps / self.fps))
        allowance = 0.5 / max(fps, self.fps)  # for times that the container has rounded
        picks = tuple(max(bisect.bisect(self.times, n / fps + allowance) - 1, 0) for n in range(count))
        return dataclasses.replace(self, fps=fps, picks=picks)

    def frames(self) -> list[Image.Image]:
        """In 8-bit RGB."""
        wanted = set(self.picks)
        with _opened(self.data, "video") as (container, stream):
            frames = _decoded_with_alpha(container, stream) if self.is_paint_layer else container.decode(stream)
            decoded = enumerate(itertools.islice(frames, max(wanted) + 1))
            fitted = {n: self._fitted(frame, stream) for n, frame in decoded if n in wanted}
        return [fitted[n] for n in self.picks]

    def _fitted(self, frame: Any, stream: Any) -> Image.Image:
        pixels = _alpha(frame) if self.is_paint_layer else _rgb(frame)
        picture = Image.fromarray(_upright(pixels, frame)).convert("RGB")
        height, width = _shown_size(frame, stream)
        return fitting.cover(picture.resize((width, height), Image.Resampling.LANCZOS), self.height, self.width)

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
            layout = "mono" if mono or stream.channels == 1 else "stereo"
            samples = _resampled(container.decode(stream), layout, rate)
            return Sound(samples / _gain_of_mixing(stream.layout, layout), rate)


def _resampled(frames: Iterable[Any], layout: str, rate: int) -> Any:
    resampler = av.AudioResampler("fltp", layout, rate)
    flushed = itertools.chain(frames, [None])
    return np.concatenate([x.to_ndarray() for frame in flushed for x in resampler.resample(frame)], 1)


def _gain_of_mixing(source: Any, target: str) -> float:
    """In floating point, FFmpeg adds channels up without scaling the sum back, so loud ones would clip."""
    ones = av.AudioFrame.from_ndarray(np.ones((1, 64 * source.nb_channels), np.float32), format="flt", layout=source)
    ones.sample_rate = 48000
    return max(1.0, float(_resampled([ones], target, 48000).max()))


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


def _rgb(frame: Any) -> Any:
    """Players take untagged HD for BT.709. FFmpeg's fastest conversion would also darken each frame by a level."""
    is_untagged_hd = frame.colorspace == _UNSPECIFIED and (frame.width >= 1280 or frame.height > 576)
    matrix = Colorspace.ITU709 if is_untagged_hd and not frame.format.is_rgb else None
    exact = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
    return frame.to_ndarray(format="rgb24", src_colorspace=matrix, interpolation=exact)


def _decoded_with_alpha(container: Any, stream: Any) -> Iterator[Any]:
    """WebM keeps alpha beside each frame, where FFmpeg's own decoders ignore it, and only libvpx reads it."""
    library = _VPX_DECODERS.get(stream.codec_context.name)
    if library is None or "alpha_mode" not in map(str.lower, stream.metadata):
        return iter(container.decode(stream))
    decoder: Any = av.CodecContext.create(library, "r")
    return (frame for packet in container.demux(stream) for frame in decoder.decode(packet))


def _may_have_alpha(frame: Any) -> bool:
    return bool(frame.format.has_palette or any(component.is_alpha for component in frame.format.components))


def _alpha(frame: Any) -> Any:
    return frame.to_ndarray(format="rgba")[..., 3]


def _display_matrix(frame: Any) -> tuple[int, int, int, int]:
    """A phone stores its sensor's pixels, and says how a player must turn or mirror them.

    The pixel at (x, y) is shown at (a x + c y, b x + d y). Returns a, b, c and d, of which only the signs are used.
    """
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1, 0, 0, 1
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return a, b, c, d


def _upright(pixels: Any, frame: Any) -> Any:
    a, b, c, d = _display_matrix(frame)
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def _shown_size(frame: Any, stream: Any) -> tuple[int, int]:
    """The height and the width in square pixels."""
    a, b, _, _ = _display_matrix(frame)
    width = max(1, round(frame.width * (stream.sample_aspect_ratio or 1)))
    return (width, frame.height) if abs(b) > abs(a) else (frame.height, width)
