"""Save results. A file appears whole or not at all, and the latents are kept until their video is safely saved."""

import contextlib
import dataclasses
import functools
import glob
import itertools
import json
import os
import re
import secrets
import shlex
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from ...media import encoding
from ...media.values import Media
from ...options.declarations import Request
from ...options.spelling import OptionError, spell
from . import disk, latents, records
from .records import Origin, Record

_MEDIA = (".mp4", ".gif", ".webm", ".avi", ".mov", ".mkv", ".png", ".jpg", ".jpeg", ".webp")
_FRAME_NAME = re.compile(rf"\d{{5,}}\.png|{re.escape(encoding.SOUND_NAME)}")
_KEY_DIGITS = 8
_ROOM_FOR_RECORDS = 2**15

Write = Callable[[Path], object]
"""Writes one file, or one folder of frames, at the path that it is given."""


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
    token: str  # in the names of this job's record and temporary files: the start of its key, and random digits
    fallback_folders: tuple[Path, ...]  # for finished work, if `folder` cannot be written to
    is_numbered: bool = False  # whether `stem` ends in the job's position in its batch
    only_replaces: tuple[str, ...] | None = None  # the digests of the files that it may replace, if not any file
    earlier_latents: Path | None = None  # which an earlier attempt has left, and from which this one finishes

    @staticmethod
    def of(request: Request, is_video: bool, frames: int, number: int | None, key: str) -> "Output":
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
        token = key[:_KEY_DIGITS] + secrets.token_hex(4)
        return Output(folder.absolute(), stem, suffix, file_name is not None, token, fallback_folders, bool(number))

    @property
    def target(self) -> Path:
        return self.folder / f"{self.stem}{self.suffix}"

    def may_be_named(self, name: str) -> bool:
        """Whether a file of that name can be this request's result, at any position in its batch."""
        stem = re.escape(self.stem.rpartition("_")[0]) + r"_\d+" if self.is_numbered else re.escape(self.stem)
        return not self.overwrites or re.fullmatch(rf"{stem}(-\d+)?(\.\w+)?", name) is not None

    @property
    def record_path(self) -> Path:
        return self.folder / f".{self.stem}.{self.token}{records.SUFFIX}"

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

    def save_recovery_latents(self, data: bytes, origin: Origin) -> None:
        """Save them in the first folder that has room. If none has, decoding can still go on."""
        for path in self._recovery_paths if self.find_recovery_latents() is None else ():
            with contextlib.suppress(OSError):
                disk.write_atomically(path, data, path.with_name(self._partial_name(latents.ENDING)))
                with contextlib.suppress(OSError):  # they can be decoded without it
                    _record_of(path, path.name, origin).write(_record_of_latents(path))
                break

    def find_recovery_latents(self) -> Path | None:
        paths = self.earlier_latents, *self._recovery_paths
        return next((path for path in paths if path is not None and os.path.isfile(path)), None)

    def remove_recovery_latents(self) -> None:
        if (path := self.find_recovery_latents()) is not None:
            remove_latents(path)

    def write(self, media: Media, request: Request, origin: Origin, write_latents: Write | None = None) -> list[Path]:
        """Returns the files, with the main one first."""
        output = self._suited_to(media)
        text = json.dumps(origin.stored) if request.save_settings else None
        options: dict[str, Any] = {"suffix": output.suffix, "fps": request.fps or 16, "crf": request.crf, "text": text}
        files: dict[str, Write] = {}
        for number, clip in enumerate(media.clips, 1):
            infix = "" if number == 1 else f".{number}"
            files[infix + output.suffix] = functools.partial(encoding.write, clip=clip, **options)
            if clip.sound is not None and output.suffix == ".png":
                files[f"{infix}.wav"] = functools.partial(encoding.write_sound, sound=clip.sound)
        if media.extras:
            files[".extras.safetensors"] = lambda path: path.write_bytes(_serialised(media.extras))
        if write_latents is not None:
            files[latents.ENDING] = write_latents
        return self.publish(files, origin)

    def publish(self, files: Mapping[str, Write], origin: Origin) -> list[Path]:
        """Write the files, put their record on the disk, and only then give them their names. Returns those names.

        `files` are keyed by what follows the stem in their names, and the main one comes first.
        """
        main = next(iter(files))
        partials = {ending: self.folder / self._partial_name(ending) for ending in files}
        try:
            self.folder.mkdir(parents=True, exist_ok=True)  # again: it may have been removed since it was checked
            for ending, write in files.items():
                write(partials[ending])
                for path in {*disk.files_of(partials[ending]), partials[ending]}:
                    disk.sync(path)
            replaces = self.overwrites and self._may_replace(self.folder / f"{self.stem}{main}")
            earlier = records.read_all(self.folder, f"{self.stem}.") if replaces else {}
            replaced = self._records_of_present_files(earlier, list(files))
            self._write_records(partials, origin, list(earlier.values()))
            stem = self.stem if replaces else self._claim_names(partials)
            for ending in reversed(partials):  # once the main file is there, so are the others
                _replace(partials[ending], self.folder / f"{stem}{ending}")
            disk.sync(self.folder)
        except BaseException:
            self.remove_partial_files()
            raise
        for path in replaced:
            path.unlink(missing_ok=True)
        return [self.folder / f"{stem}{ending}" for ending in files]

    def bytes_needed(self, media: Media, request: Request) -> int:
        """The room that `write` needs. It encodes the result once more to find that out."""
        suffix = self._suited_to(media).suffix
        clips = sum(encoding.size_of(suffix, clip, request.fps or 16, request.crf) for clip in media.clips)
        return clips + sum(x.nbytes for x in media.extras.values()) + _ROOM_FOR_RECORDS

    def write_to_fallback(self, media: Media, request: Request, origin: Origin) -> Path | None:
        for folder in self.fallback_folders:
            with contextlib.suppress(OSError):
                return dataclasses.replace(self, folder=folder, overwrites=False).write(media, request, origin)[0]
        return None

    def clean_up_after_failure(self) -> str | None:
        """Remove partial files. If the latents were saved, return a message that says how to finish from them."""
        self.remove_partial_files()
        if (path := self.find_recovery_latents()) is None:
            return None
        return f"the latents are kept; to finish, run again with {spell('from_latents')} {shlex.quote(str(path))}"

    def remove_partial_files(self) -> None:
        for folder in (self.folder, *self.fallback_folders):
            with contextlib.suppress(OSError):
                for partial in folder.glob(f".{glob.escape(self.stem)}.{self.token}*.part"):
                    remove(partial)

    def _suited_to(self, media: Media) -> "Output":
        """With another suffix, if the result is not of the kind that was expected. H.264 cannot hold transparency."""
        frames, *_, channels = media.clips[0].frames.shape
        suffix = ".png" if not media.is_video else ".mp4" if self.suffix == ".png" and frames > 1 else self.suffix
        return dataclasses.replace(self, suffix=".mkv" if suffix == ".mp4" and channels == 4 else suffix)

    @property
    def _recovery_paths(self) -> list[Path]:
        name = f"{self.stem}.{self.token}{latents.ENDING}"
        return [folder / name for folder in (self.folder, *self.fallback_folders)]

    def _partial_name(self, ending: str) -> str:
        return f".{self.stem}.{self.token}{ending}.part"

    def _may_replace(self, path: Path) -> bool:
        """It is asked again just before the file is replaced, since a later take may have come meanwhile."""
        return self.only_replaces is None or is_absent(path) or disk.digest_of(path) in self.only_replaces

    def _records_of_present_files(self, earlier: Mapping[Path, Record], endings: list[str]) -> list[Path]:
        """The records of the files that now have this job's names. A take that has been renamed keeps its record."""
        present = [path for ending in endings if (path := self.folder / f"{self.stem}{ending}").exists()]
        contents = {(path.name, disk.digest_of(path)) for path in present if earlier}
        return [path for path, record in earlier.items() if (record.name, record.digest) in contents]

    def _write_records(self, partials: Mapping[str, Path], origin: Origin, earlier: list[Record]) -> None:
        main, partial = next(iter(partials.items()))
        record = _record_of(partial, self.stem + main, origin)
        takes = [each for each in earlier if each.name == record.name]
        keys = {key for take in takes for key in (take.origin.key, *take.supersedes)}
        dataclasses.replace(record, supersedes=sorted(keys)).write(self.record_path)
        if latents.ENDING in partials:
            path = self.folder / f".{self.stem}.{self.token}.saved{records.SUFFIX}"
            _record_of(partials[latents.ENDING], self.stem + latents.ENDING, origin).write(path)

    def _claim_names(self, partials: Mapping[str, Path]) -> str:
        """The first stem under which all of the names are free. Two jobs cannot take the same, as a claim is atomic."""
        for stem in itertools.chain([self.stem], (f"{self.stem}-{number}" for number in itertools.count(2))):
            paths = {self.folder / f"{stem}{ending}": partial for ending, partial in reversed(list(partials.items()))}
            claimed = []
            try:
                for path, partial in paths.items():
                    _claim(path, partial)
                    claimed.append(path)
                break
            except FileExistsError:
                for path in claimed:
                    remove(path)
        return stem


def left_by_earlier_attempts(folder: Path, ending: str) -> dict[str, list[Path]]:
    """The folder's temporary files with that ending, by `start_of_key` of the jobs that wrote them."""
    found: dict[str, list[Path]] = {}
    for path in sorted(folder.glob(f"*{ending}")):
        if match := re.search(rf"\.([0-9a-f]{{{_KEY_DIGITS}}})[0-9a-f]{{8}}\.", path.name):
            found.setdefault(match[1], []).append(path)
    return found


def start_of_key(key: str) -> str:
    return key[:_KEY_DIGITS]


def is_absent(path: Path) -> bool:
    """A job that is killed as it claims a name may leave an empty file or folder, which holds nothing to lose."""
    return not path.exists() or (not any(path.iterdir()) if path.is_dir() else path.stat().st_size == 0)


def remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)


def remove_latents(path: Path) -> None:
    """Remove the latents that a job has saved for recovery, and their record."""
    path.unlink(missing_ok=True)
    _record_of_latents(path).unlink(missing_ok=True)


def _record_of_latents(path: Path) -> Path:
    return path.with_name(f".{path.stem}{records.SUFFIX}")


def _record_of(path: Path, name: str, origin: Origin) -> Record:
    return Record(name, disk.size_of(path), disk.digest_of(path), origin)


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


def _replace(partial: Path, path: Path) -> None:
    if partial.is_dir() and _holds_frames(path):
        shutil.rmtree(path)
    partial.replace(path)
    partial.unlink(missing_ok=True)  # renaming does nothing if both are links to one file


def _holds_frames(path: Path) -> bool:
    return path.is_dir() and all(_FRAME_NAME.fullmatch(each.name) for each in path.iterdir())


def _suffixes(request: Request, is_video: bool, frames: int) -> list[str]:
    """Those that the result can be saved with, the usual one first."""
    if not is_video and request.output_format not in (None, "png"):
        raise OptionError("output_format", f"{request.output_format} is for videos, and this model makes images")
    chosen = [request.output_format] if request.output_format else ["h264", "prores", "ffv1"]
    as_picture = [".png"] if frames == 1 and request.output_format in (None, "png") else []
    return [encoding.SUFFIXES[name] for name in chosen if is_video] + as_picture


def _serialised(tensors: Mapping[str, Tensor]) -> bytes:
    return safetensors.torch.save({name: x.cpu().contiguous() for name, x in tensors.items()})
