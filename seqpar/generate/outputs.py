"""Where results go: videos appear whole or not at all, and finished latents outlive a failed decode."""

import contextlib
import itertools
import os
import re
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import safetensors.torch
from av.video.reformatter import ColorRange, Colorspace
from torch import Tensor

from seqpar_kernels.errors import UsageError

_BT709 = 1
# With AVX-512, x264's macroblock tree makes the same frames come out differently from run to run.
_H264 = {"crf": "16", "x264-params": "mbtree=0"}


@dataclass(frozen=True)
class Outputs:
    folder: Path
    stem: str | None  # None: named after the prompt, and never over an existing file
    count: int
    job: str  # marks this job's temporary files

    @staticmethod
    def of(output_path: str, file_name: str | None, count: int, job: str) -> "Outputs":
        folder = Path(output_path).expanduser()
        if file_name is None:
            return Outputs(folder, None, count, job)
        target = folder / file_name
        if target.suffix.lower() in (".gif", ".webm", ".avi", ".mov", ".mkv", ".png", ".jpg"):
            raise UsageError(f"--output-file-name {file_name!r} must end in .mp4, the one format written")
        stem = target.stem if target.suffix.lower() == ".mp4" else target.name
        if not file_name or len(os.fsencode(stem)) > 200:
            raise UsageError(f"--output-file-name must have 1 to 200 characters, got {file_name!r}")
        return Outputs(target.parent, stem, count, job)

    def check_writable(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError as error:
            raise UsageError(f"--output-path {str(self.folder)!r} is not a writable folder: {error.strerror}") from None
        for index in range(self.count if self.stem else 0):
            if (target := self.folder / f"{self.name(index, '')}.mp4").is_dir():
                raise UsageError(f"--output-file-name: {str(target)!r} is a folder")

    def name(self, index: int, prompt: str) -> str:
        stem = self.stem or "_".join(re.findall(r"\w+", prompt))[:48] or "video"
        return f"{stem}_{index + 1:03}" if self.count > 1 else stem

    def keep_latents(self, name: str, latents: Tensor) -> Path:
        path, partial = self.folder / f"{name}.{self.job}.latents.safetensors", self._partial(name)
        safetensors.torch.save_file({"latents": latents.cpu().contiguous()}, partial)
        return partial.replace(path)

    def kept_latents(self) -> list[Path]:
        return sorted(self.folder.glob(f"*.{self.job}.latents.safetensors"))

    def write_video(self, name: str, frames: Iterable[np.ndarray], fps: float) -> Path:
        partial = self._partial(name)
        try:
            _encode(partial, frames, fps)
            return partial.replace(self.folder / f"{name}.mp4" if self.stem else self._claim(name))
        finally:
            partial.unlink(missing_ok=True)

    def sweep(self) -> None:
        """Remove what a killed rank left half written."""
        for path in self.folder.glob(f".*.{self.job}.part"):
            path.unlink(missing_ok=True)

    def _partial(self, name: str) -> Path:
        return self.folder / f".{name}.{self.job}.part"

    def _claim(self, name: str) -> Path:
        for number in itertools.count(1):
            path = self.folder / (f"{name}.mp4" if number == 1 else f"{name}-{number}.mp4")
            with contextlib.suppress(FileExistsError):
                path.touch(exist_ok=False)  # atomic, so two jobs cannot take one name
                break
        return path


def _encode(path: Path, frames: Iterable[np.ndarray], fps: float) -> None:
    """H.264 in yuv420p with the index first, which is what browsers play. Frames are uint8 (height, width, 3)."""
    with av.open(str(path.absolute()), "w", format="mp4", options={"movflags": "+faststart"}) as container:
        stream = container.add_stream("libx264", rate=Fraction(fps).limit_denominator(1001), options=_H264)
        codec = stream.codec_context
        stream.pix_fmt, codec.color_range = "yuv420p", ColorRange.MPEG
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709  # untagged, players guess by the size
        for index, pixels in enumerate(frames):
            if index == 0:
                stream.height, stream.width = pixels.shape[:2]
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame = frame.reformat(format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
