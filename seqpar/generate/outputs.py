"""Save results. A file appears whole or not at all, and the latents are kept until their video is safely saved."""

import contextlib
import dataclasses
import itertools
import os
import re
import secrets
import shlex
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import safetensors.torch
from av.video.reformatter import ColorRange, Colorspace
from PIL import Image
from torch import Tensor

from ..options.spelling import OptionError, spell

_MEDIA = (".mp4", ".gif", ".webm", ".avi", ".mov", ".mkv", ".png", ".jpg", ".jpeg", ".webp")
_BT709 = 1
# With AVX-512, x264's macroblock tree makes the same frames come out differently from run to run.
_H264 = {"crf": "16", "x264-params": "mbtree=0"}


@dataclass(frozen=True)
class Output:
    """Where one job's result goes."""

    folder: Path
    stem: str
    suffix: str
    overwrites: bool  # a name that the user gave replaces an existing file; a name from the prompt never does
    token: str  # a random string in the names of this job's temporary files
    fallback_folders: tuple[Path, ...]  # for finished work, if `folder` cannot be written to

    @staticmethod
    def of(output_path: str, file_name: str | None, prompt: str, suffixes: list[str], number: int | None) -> "Output":
        """`suffixes` are those that the result can be saved with, the usual one first."""
        folder, suffix = Path(output_path).expanduser(), suffixes[0]
        stem = "_".join(re.findall(r"\w+", prompt))[:48] or ("video" if suffix == ".mp4" else "image")
        if file_name is not None:
            target = folder / file_name
            folder, stem = target.parent, target.name
            if target.suffix.lower() in suffixes:
                stem, suffix = target.stem, target.suffix.lower()
            elif target.suffix.lower() in _MEDIA:
                raise OptionError("output_file_name", f"{file_name!r} must end in {' or '.join(suffixes)}")
            if not file_name or len(os.fsencode(stem)) > 200:
                raise OptionError("output_file_name", f"must have 1 to 200 characters, got {file_name!r}")
        stem += "" if number is None else f"_{number:03}"
        fallback_folders = Path(tempfile.gettempdir()), Path(os.path.expanduser("~/.cache/seqpar"))
        return Output(folder.absolute(), stem, suffix, file_name is not None, secrets.token_hex(4), fallback_folders)

    @property
    def target(self) -> Path:
        return self.folder / f"{self.stem}{self.suffix}"

    def check_writable(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError as error:
            raise OptionError(
                "output_path", f"{str(self.folder)!r} is not a writable folder: {error.strerror}"
            ) from None
        if self.overwrites and self.target.is_dir():
            raise OptionError("output_file_name", f": {str(self.target)!r} is a folder")

    def save_recovery_latents(self, latents: Tensor) -> Path | None:
        """Save them in the first folder that has room. If none has, return None, so that decoding can still go on."""
        for path in self._recovery_paths if self.find_recovery_latents() is None else ():
            with contextlib.suppress(OSError):
                self._write_partial(path.parent, lambda partial: partial.write_bytes(_serialised(latents))).replace(
                    path
                )
                break
        return self.find_recovery_latents()

    def find_recovery_latents(self) -> Path | None:
        return next((path for path in self._recovery_paths if os.path.isfile(path)), None)

    def remove_recovery_latents(self) -> None:
        if (path := self.find_recovery_latents()) is not None:
            path.unlink(missing_ok=True)

    def write_latents(self, latents: Tensor, video: Path) -> Path:
        partial = self._write_partial(self.folder, lambda partial: partial.write_bytes(_serialised(latents)))
        return partial.replace(video.with_suffix(".latents.safetensors"))

    def write(self, frames: np.ndarray, fps: float | None) -> Path:
        """`frames` are uint8 (frames, height, width, 3)."""
        if self.suffix == ".png":
            partial = self._write_partial(self.folder, lambda partial: Image.fromarray(frames[0]).save(partial, "PNG"))
        else:
            partial = self._write_partial(self.folder, lambda partial: _encode(partial, frames, fps or 16))
        return partial.replace(self.target if self.overwrites else self._claim_unused_name())

    def write_to_fallback(self, frames: np.ndarray, fps: float | None) -> Path | None:
        for folder in self.fallback_folders:
            with contextlib.suppress(OSError):
                return dataclasses.replace(self, folder=folder, overwrites=False).write(frames, fps)
        return None

    def clean_up_after_failure(self) -> str | None:
        """Remove partial files. If the latents were saved, return a message that says how to finish from them."""
        self._remove_partial_files()
        if (path := self.find_recovery_latents()) is None:
            return None
        return f"the latents are kept; to finish, run again with {spell('from_latents')} {shlex.quote(str(path))}"

    def _remove_partial_files(self) -> None:
        for path in self._recovery_paths:
            with contextlib.suppress(OSError):
                (path.parent / self._partial_name).unlink()

    def _write_partial(self, folder: Path, write: Callable[[Path], object]) -> Path:
        """Call `write` with a temporary path in `folder`, and return that path."""
        try:
            folder.mkdir(parents=True, exist_ok=True)  # again: it may have been removed since it was checked
            write(folder / self._partial_name)
        except BaseException:
            self._remove_partial_files()
            raise
        return folder / self._partial_name

    @property
    def _recovery_paths(self) -> list[Path]:
        name = f"{self.stem}.{self.token}.latents.safetensors"
        return [folder / name for folder in (self.folder, *self.fallback_folders)]

    @property
    def _partial_name(self) -> str:
        return f".{self.stem}.{self.token}.part"

    def _claim_unused_name(self) -> Path:
        for number in itertools.count(1):
            path = self.target if number == 1 else self.folder / f"{self.stem}-{number}{self.suffix}"
            with contextlib.suppress(FileExistsError):
                path.touch(exist_ok=False)  # atomic, so two jobs cannot take one name
                break
        return path


def _serialised(latents: Tensor) -> bytes:
    return safetensors.torch.save({"latents": latents.cpu().contiguous()})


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
