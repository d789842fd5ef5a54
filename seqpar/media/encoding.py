"""Write a clip as a video, a picture or a folder of frames, with a text that can be read back from the file."""

import io
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace
from PIL import Image, PngImagePlugin

from .values import Clip, Sound

DEFAULT_CRF = 16
SOUND_NAME = "sound.wav"  # in a folder of frames
_BT709 = 1
_PNG_KEY = "seqpar"


class _Format(NamedTuple):
    container: str
    codec: str
    pixels: str
    pixels_with_alpha: str | None
    sound_codec: str
    options: dict[str, str]


_FORMATS = {
    # The preset takes under half the time of x264's default, for nearly the same quality (see docs/performance.md).
    # With AVX-512, x264's macroblock tree makes the same frames come out differently from run to run.
    ".mp4": _Format("mp4", "libx264", "yuv420p", None, "aac", {"preset": "veryfast", "x264-params": "mbtree=0"}),
    ".mov": _Format("mov", "prores_ks", "yuv444p10le", "yuva444p10le", "pcm_s24le", {"profile": "4444"}),
    ".mkv": _Format("matroska", "ffv1", "bgr0", "bgra", "pcm_f32le", {"level": "3"}),
}
SUFFIXES = {"h264": ".mp4", "prores": ".mov", "ffv1": ".mkv", "png": ""}
"""For each value of `output_format`. A folder of frames has no suffix."""


def write(path: Path, suffix: str, clip: Clip, fps: float, crf: int | None = None, text: str | None = None) -> None:
    """`suffix` says which kind of file `path` is to be: one of `SUFFIXES`, or ".png" for a single picture."""
    if suffix == ".png":
        (frame,) = clip.frames
        _write_png(path, frame, text)
    elif suffix:
        _write_video(path, _FORMATS[suffix], clip, fps, DEFAULT_CRF if crf is None else crf, text)
    else:
        path.mkdir()
        for number, frame in enumerate(clip.frames, 1):
            _write_png(path / f"{number:05}.png", frame, text)
        if clip.sound is not None:
            write_sound(path / SOUND_NAME, clip.sound)


def size_of(suffix: str, clip: Clip, fps: float, crf: int | None) -> int:
    """The bytes that `write` takes for the clip, which is encoded in memory."""
    data = io.BytesIO()
    if suffix in _FORMATS:
        _write_video(data, _FORMATS[suffix], clip, fps, DEFAULT_CRF if crf is None else crf, None)
        return data.getbuffer().nbytes
    for frame in clip.frames:
        _write_png(data, frame, None)
    return data.getbuffer().nbytes + (0 if clip.sound is None else int(clip.sound.samples.nbytes))


def frame_rate(fps: float) -> Fraction:
    """23.976, 29.97 and 59.94 are short for NTSC's rates, such as 24000/1001, which an editor's timeline expects."""
    ntsc = Fraction(round(fps * 1.001) * 1000, 1001)
    is_ntsc = fps > 10 and abs(fps - ntsc) < 0.005
    return ntsc if is_ntsc else Fraction(fps).limit_denominator(1001)


def write_sound(path: Path, sound: Sound) -> None:
    with av.open(str(path.absolute()), "w", format="wav") as container:
        _mux_sound(container, _add_sound_stream(container, "pcm_f32le", sound), sound)


def read_text(path: Path) -> str | None:
    """The text that `write` stored, or None. Raises OSError or ValueError if the file is not of its suffix's kind."""
    if path.is_dir() or path.suffix.lower() == ".png":
        with Image.open(path / "00001.png" if path.is_dir() else path, formats=["PNG"]) as picture:
            return picture.info.get(_PNG_KEY)
    with path.open("rb") as file, av.open(file, "r", _FORMATS[path.suffix.lower()].container) as container:
        return next((text for key, text in container.metadata.items() if key.lower() == "comment"), None)


def _write_png(path: Path | io.BytesIO, pixels: Any, text: str | None) -> None:
    info = PngImagePlugin.PngInfo()
    if text is not None:
        info.add_text(_PNG_KEY, text)
    Image.fromarray(pixels).save(path, "PNG", pnginfo=info)


def _write_video(path: Path | io.BytesIO, kind: _Format, clip: Clip, fps: float, crf: int, text: str | None) -> None:
    """An mp4 is H.264 in yuv420p with its index first, which is what browsers play."""
    _, height, width, channels = clip.frames.shape
    pixel_format = kind.pixels_with_alpha if channels == 4 else kind.pixels
    if pixel_format == "yuv420p" and (height % 2 or width % 2):
        pixel_format = "yuv444p"  # colour at half the resolution needs even sides
    settings = {"fflags": "+bitexact"} if kind.container == "matroska" else {"movflags": "+faststart"}
    is_on_disk = isinstance(path, Path)  # to move the index, FFmpeg opens the file again by its name
    target = str(path.absolute()) if isinstance(path, Path) else path
    with av.open(target, "w", format=kind.container, options=settings if is_on_disk else {}) as container:
        if text is not None:
            container.metadata["comment"] = text
        options = kind.options | ({"crf": str(crf)} if kind.codec == "libx264" else {})
        stream: Any = container.add_stream(kind.codec, rate=frame_rate(fps), options=options)
        stream.height, stream.width, stream.pix_fmt, conversion = height, width, pixel_format, {}
        if str(pixel_format).startswith("yuv"):
            codec = stream.codec_context
            conversion = {"dst_colorspace": Colorspace.ITU709, "dst_color_range": ColorRange.MPEG}
            codec.color_range = ColorRange.MPEG
            codec.colorspace = codec.color_primaries = codec.color_trc = _BT709  # untagged, players guess by the size
        if clip.sound is not None:
            _mux_sound(container, _add_sound_stream(container, kind.sound_codec, clip.sound), clip.sound)
        for pixels in clip.frames:
            frame = av.VideoFrame.from_ndarray(pixels, format="rgba" if channels == 4 else "rgb24")
            container.mux(stream.encode(frame.reformat(format=pixel_format, **conversion)))
        container.mux(stream.encode())


def _add_sound_stream(container: Any, codec: str, sound: Sound) -> Any:
    rates = av.Codec(codec, "w").audio_rates
    rate = sound.rate if not rates or sound.rate in rates else 48000
    stream = container.add_stream(codec, rate=rate, layout=_layout(sound))
    if codec == "aac":
        stream.bit_rate = len(sound.samples) * min(128_000, 4 * rate)
    return stream


def _mux_sound(container: Any, stream: Any, sound: Sound) -> None:
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(sound.samples), format="fltp", layout=_layout(sound))
    frame.sample_rate, frame.pts, frame.time_base = sound.rate, 0, Fraction(1, sound.rate)
    container.mux(stream.encode(frame))
    container.mux(stream.encode())


def _layout(sound: Sound) -> str:
    return {1: "mono", 2: "stereo"}.get(len(sound.samples), f"{len(sound.samples)}c")
