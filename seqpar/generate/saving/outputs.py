"""Save results. A file appears whole or not at all, and the latents are kept until their video is safely saved."""

import contextlib
import dataclasses
import functools
import itertools
import os
import re
import secrets
import shlex
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
from torch import Tensor

from ...media import encoding
from ...media.values import Media
from ...options.declarations import Request
from ...options.spelling import OptionError, spell

_MEDIA = (".mp4", ".gif", ".webm", ".avi", ".mov", ".mkv", ".png", ".jpg", ".jpeg", ".webp")
_FRAME_NAME = re.compile(rf"\d{{5,}}\.png|{re.escape(encoding.SOUND_NAME)}")


def cache_folder() -> Path:
    return Path(os.path.expanduser("~/.cache/seqpar"))


class FolderNotWritable(OptionError):
    def __init__(self, folder: Path, reason: str | None) -> None:
        super().__init__("output_path", f"{str(folder)!r} is not a writable folder: {reason}")
        self.reason = reason


@dataclass(frozen=True)
class Output:
    """Where one job's result goes."""

    folder: Path
    stem: str
    suffix: str  # empty for a folder of frames
    overwrites: bool  # a name that the user gave replaces an existing file; a name from the prompt never does
    token: str  # a random string in the names of this job's temporary files
    fallback_folders: tuple[Path, ...]  # for finished work, if `folder` cannot be written to

    @staticmethod
    def of(request: Request, is_video: bool, frames: int, number: int | None) -> "Output":
        folder = Path(request.output_path).expanduser()
        file_name = request.output_file_name
        suffixes = _suffixes(request, is_video, frames)
        stem = "_".join(re.findall(r"\w+", request.prompt or ""))[:48] or ("video" if is_video else "image")
        suffix = suffixes[0]
        if file_name is not None:
            target = folder / file_name
            folder, stem = target.parent, target.name
            if target.suffix and target.suffix.lower() in suffixes:
                stem = target.stem
                suffix = target.suffix.lower()
            elif target.suffix.lower() in _MEDIA:
                rule = f"must end in {' or '.join(suffixes)}" if suffix else "must have no suffix, as it names a folder"
                raise OptionError("output_file_name", f"{file_name!r} {rule}")
            if not file_name or len(os.fsencode(stem)) > 200:
                raise OptionError("output_file_name", f"must have 1 to 200 characters, got {file_name!r}")
        if request.crf is not None and suffix != ".mp4" and not (is_video and suffix == ".png"):
            raise OptionError("crf", "is for H.264, and this result is not saved as an mp4")
        stem += "" if number is None else f"_{number:03}"
        fallback_folders = Path(tempfile.gettempdir()), cache_folder()
        return Output(folder.absolute(), stem, suffix, file_name is not None, secrets.token_hex(4), fallback_folders)

    @property
    def target(self) -> Path:
        return self.folder / f"{self.stem}{self.suffix}"

    def candidates(self) -> Iterator[Path]:
        """The names that the result may get, in the order that they are tried."""
        yield self.target
        if self.overwrites:
            return
        for number in itertools.count(2):
            yield self.folder / f"{self.stem}-{number}{self.suffix}"

    def check_writable(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError as error:
            raise FolderNotWritable(self.folder, error.strerror) from None

    def check_replaceable(self) -> None:
        """A folder of frames replaces only another such folder."""
        if (
            self.overwrites
            and self.target.exists()
            and not (self.target.is_file() if self.suffix else _holds_frames(self.target))
        ):
            what = "is a folder" if self.suffix else "exists, and is not a folder of frames"
            raise OptionError("output_file_name", f": {str(self.target)!r} {what}")

    def save_recovery_latents(self, latents: Tensor) -> Path | None:
        """Save them in the first folder that has room. If none has, return None, so that decoding can still go on."""
        if (saved := self.find_recovery_latents()) is not None:
            return saved
        data = _serialised({"latents": latents})
        for path in self._recovery_paths:
            with contextlib.suppress(OSError):
                self._write_partial(path.parent, lambda partial: partial.write_bytes(data)).replace(path)
                break
        return self.find_recovery_latents()

    def find_recovery_latents(self) -> Path | None:
        return next((path for path in self._recovery_paths if os.path.isfile(path)), None)

    def remove_recovery_latents(self) -> None:
        if (path := self.find_recovery_latents()) is not None:
            path.unlink(missing_ok=True)

    def write_tensors(self, tensors: dict[str, Tensor], result: Path, kind: str) -> Path:
        """Save them beside the result, as NAME.KIND.safetensors."""
        partial = self._write_partial(self.folder, lambda partial: partial.write_bytes(_serialised(tensors)))
        return partial.replace(_beside(result, f".{kind}.safetensors"))

    def write(
        self, media: Media, request: Request, text: str | None, before_naming: Callable[[Path], object] = lambda _: None
    ) -> list[Path]:
        """Returns the files, with the main one first. `text` is stored in each.

        `before_naming` is given the main file once it is whole, while it still has its temporary name.
        """
        output = self._suited_to(media)
        paths = list[Path]()
        for number, clip in enumerate(media.clips, 1):
            encode = functools.partial(
                encoding.write, suffix=output.suffix, clip=clip, fps=request.fps or 16, crf=request.crf, text=text
            )
            partial = self._write_partial(self.folder, encode)
            if number == 1:
                before_naming(partial)
            paths.append(
                output._publish(partial)
                if number == 1
                else _replace(partial, _beside(paths[0], f".{number}{output.suffix}"))
            )
            if clip.sound is not None and output.suffix == ".png":
                partial = self._write_partial(self.folder, functools.partial(encoding.write_sound, sound=clip.sound))
                paths.append(partial.replace(_beside(paths[-1], ".wav")))
        return paths + ([self.write_tensors(media.extras, paths[0], "extras")] if media.extras else [])

    def write_to_fallback(self, media: Media, request: Request, text: str | None) -> Path | None:
        for folder in self.fallback_folders:
            with contextlib.suppress(OSError):
                return dataclasses.replace(self, folder=folder, overwrites=False).write(media, request, text)[0]
        return None

    def clean_up_after_failure(self) -> str | None:
        """Remove partial files. If the latents were saved, return a message that says how to finish from them."""
        self.remove_partial_files()
        if (path := self.find_recovery_latents()) is None:
            return None
        return f"the latents are kept; to finish, run again with {spell('from_latents')} {shlex.quote(str(path))}"

    def remove_partial_files(self) -> None:
        for partial in (path.parent / self._partial_name for path in self._recovery_paths):
            with contextlib.suppress(OSError):
                shutil.rmtree(partial) if partial.is_dir() else partial.unlink()

    def _suited_to(self, media: Media) -> "Output":
        """With another suffix, if the result is not of the kind that was expected. H.264 cannot hold transparency."""
        frames, *_, channels = media.clips[0].frames.shape
        suffix = ".png" if not media.is_video else ".mp4" if self.suffix == ".png" and frames > 1 else self.suffix
        return dataclasses.replace(self, suffix=".mkv" if suffix == ".mp4" and channels == 4 else suffix)

    def _write_partial(self, folder: Path, write: Callable[[Path], object]) -> Path:
        """Call `write` with a temporary path in `folder`, and return that path."""
        try:
            folder.mkdir(parents=True, exist_ok=True)  # again: it may have been removed since it was checked
            write(folder / self._partial_name)
        except BaseException:
            self.remove_partial_files()
            raise
        return folder / self._partial_name

    @property
    def _recovery_paths(self) -> list[Path]:
        name = f"{self.stem}.{self.token}.latents.safetensors"
        return [folder / name for folder in (self.folder, *self.fallback_folders)]

    @property
    def _partial_name(self) -> str:
        return f".{self.stem}.{self.token}.part"

    def _publish(self, partial: Path) -> Path:
        """Give the finished file its name. Two jobs cannot take the same unused name, since each step is atomic."""
        for path in self.candidates():
            with contextlib.suppress(FileExistsError):
                if not self.overwrites:
                    _claim(path, partial)
                break
        return _replace(partial, path)


def _claim(path: Path, partial: Path) -> None:
    """Create `path`, or raise FileExistsError. With a hard link, a process that is killed leaves no empty file."""
    if partial.is_dir():
        return path.mkdir()
    try:
        os.link(partial, path)
    except FileExistsError:
        raise
    except OSError:  # this file system has no hard links
        path.touch(exist_ok=False)


def _replace(partial: Path, path: Path) -> Path:
    if partial.is_dir() and _holds_frames(path):
        shutil.rmtree(path)
    partial.replace(path)
    partial.unlink(missing_ok=True)  # renaming does nothing if both are links to one file
    return path


def _holds_frames(path: Path) -> bool:
    return path.is_dir() and all(_FRAME_NAME.fullmatch(each.name) for each in path.iterdir())


def _beside(result: Path, ending: str) -> Path:
    return result.with_name((result.name if result.is_dir() else result.stem) + ending)


def _suffixes(request: Request, is_video: bool, frames: int) -> list[str]:
    """Those that the result can be saved with, the usual one first."""
    if not is_video and request.output_format not in (None, "png"):
        raise OptionError("output_format", f"{request.output_format} is for videos, and this model makes images")
    chosen = [request.output_format] if request.output_format else ["h264", "prores", "ffv1"]
    as_picture = [".png"] if frames == 1 and request.output_format in (None, "png") else []
    return [encoding.SUFFIXES[name] for name in chosen if is_video] + as_picture


def _serialised(tensors: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save({name: x.cpu().contiguous() for name, x in tensors.items()})
