"""Read the user's input files: images, videos and sounds from paths or URLs."""

import contextlib
import dataclasses
import hashlib
import http.client
import io
import os
import struct
import tempfile
import time
import urllib.parse
import urllib.request
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageOps

from seqpar_kernels.errors import UsageError

from ..media.decoding import SoundFile, VideoFile
from ..media.values import WITH_ALPHA
from ..options.declarations import Request
from ..options.spelling import OptionError, Spelling

MAX_FILE_BYTES = 100 * 2**20
MAX_VIDEO_BYTES = 2**30  # of a video, a sound or a mask
MAX_IMAGE_PIXELS = 80_000_000
DOWNLOAD_SECONDS = 30
_UPLOAD_FORMATS = ("PNG", "JPEG", "WEBP")  # Pillow hands some of its other formats to outside programs

ReadSource = Callable[[str, str, int], bytes]
"""Given a path or a URL, the option that names it, and the most bytes that it may have."""


@dataclasses.dataclass(frozen=True)
class Upload:
    """An input that a client has sent to the server, which stands where a path would."""

    name: str
    data: bytes = dataclasses.field(repr=False)
    marks_by_hole: bool = False  # as OpenAI's masks do: what is transparent may change


def kind_of_argument(name: str) -> str | None:
    """If the name of a pipeline's argument says that it takes a file, the option that takes the same kind."""
    ends = {
        "image_path": ("image", "images"),
        "mask_path": ("mask",),
        "video_path": ("video",),
        "audio_path": ("audio",),
    }
    return next((option for option, words in ends.items() if name.rpartition("_")[2] in words), None)


def is_file_argument(name: str, value: Any) -> bool:
    """Whether a pipeline's argument is given a file. A switch such as `sample_audio=false` has only the name of one."""
    values = value if isinstance(value, list | tuple) else [value]
    is_switch_or_number = all(isinstance(each, bool | int | float | None) for each in values)
    return kind_of_argument(name) is not None and not is_switch_or_number


def load_input(source: Any, kind: str, option: str | None = None, read: ReadSource | None = None) -> Any:
    """A Pillow image, a `VideoFile` or a `SoundFile`, as the option `kind` takes. Errors name `option`, if given."""
    option = option or kind
    if isinstance(source, Image.Image):
        return _as_mask(to_rgb(source), marks_by_hole=False) if kind == "mask_path" else to_rgb(source)
    marks_by_hole = isinstance(source, Upload) and source.marks_by_hole
    if isinstance(source, Upload):
        data = source.data
        formats = _UPLOAD_FORMATS
        source = ""
    else:
        formats = None
        data = (read or _read_source)(source, option, MAX_FILE_BYTES if "image" in kind else MAX_VIDEO_BYTES)
    subject = f"{source!r} " if source else ""
    if kind in ("video_path", "audio_path"):
        return (SoundFile if kind == "audio_path" else VideoFile).read(data, option, subject)
    if kind == "mask_path" and not _is_still_image(data):
        return VideoFile.read(data, option, subject).as_mask()
    image = decode_image(data, option, formats, source)
    return _as_mask(image, marks_by_hole) if kind == "mask_path" else image


def _as_mask(image: Image.Image, marks_by_hole: bool) -> Image.Image:
    """White where the result may change. With transparency it is a hole in a picture, or a layer of strokes."""
    if WITH_ALPHA not in image.info:
        return image
    alpha = image.info[WITH_ALPHA].getchannel("A")
    if alpha.getextrema()[0] == 255:  # an editor has saved a plain mask with an alpha channel that it does not use
        return image
    return (ImageOps.invert(alpha) if marks_by_hole else alpha).convert("RGB")


def _read_source(source: str, option: str, limit: int) -> bytes:
    is_url = source.lower().startswith(("http://", "https://"))
    return _download(source, option, limit) if is_url else read_file(Path(source).expanduser(), option, limit)


class Spool:
    """A `ReadSource` for inputs that are read more than once. A URL or a pipe is read once, and kept on the disk."""

    def __init__(self) -> None:
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def __call__(self, source: str, option: str, limit: int) -> bytes:
        if os.path.isfile(os.path.expanduser(source)):
            return _read_source(source, option, limit)
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="seqpar-")
        copy = Path(self._folder.name, hashlib.sha256(os.fsencode(source)).hexdigest())
        if not copy.exists():
            copy.write_bytes(_read_source(source, option, limit))
        return copy.read_bytes()


def with_digests(value: Any) -> Any:
    """An option's value, with a digest in place of each image, video or sound that has been read."""
    if isinstance(value, Image.Image):
        return f"an image with digest {hashlib.sha256(value.info.get(WITH_ALPHA, value).tobytes()).hexdigest()[:16]}"
    if isinstance(value, VideoFile | SoundFile):
        return f"a file with digest {hashlib.sha256(value.data).hexdigest()[:16]}"
    if isinstance(value, dict):
        return {name: with_digests(each) for name, each in value.items()}
    return list(map(with_digests, value)) if isinstance(value, list | tuple) else value


def _is_still_image(data: bytes) -> bool:
    try:
        return not getattr(
            Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "WEBP", "BMP", "TIFF")), "is_animated", False
        )
    except Image.UnidentifiedImageError:
        return False
    except Exception:  # `decode_image` will say what is wrong with it
        return True


def decode_image(data: bytes, option: str, formats: tuple[str, ...] | None = None, source: str = "") -> Image.Image:
    """`option` and `source`, the path or URL, are for messages."""
    subject = f"{source!r} " if source else ""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(io.BytesIO(data), formats=formats)
        if image.width * image.height > MAX_IMAGE_PIXELS:  # known from the header, before decoding
            raise Image.DecompressionBombError
        return to_rgb(image)
    except Image.DecompressionBombError:
        raise OptionError(option, f"{subject}is over the limit of {MAX_IMAGE_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise OptionError(option, f"{subject}is not an image in {' or '.join(formats or ['a known format'])}") from None
    except (OSError, SyntaxError, ValueError, struct.error) as error:
        raise OptionError(option, f"{subject}is a damaged image: {error}") from None


def to_rgb(image: Image.Image) -> Image.Image:
    """Convert to upright 8-bit sRGB, with any transparency laid on white."""
    image = ImageOps.exif_transpose(image)
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's own conversion clips these to 255
        values = np.asarray(image, dtype=np.float32)
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    # The orientation and the profile are applied here, so they are not passed on.
    info: dict[Any, Any] = {key: value for key, value in image.info.items() if key == WITH_ALPHA}
    if image.has_transparency_data:
        rgba = image.convert("RGBA")
        colours = _in_srgb(rgba.convert("RGB"), profile)
        info[WITH_ALPHA] = Image.merge("RGBA", (*colours.split(), rgba.getchannel("A")))
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), rgba).convert("RGB")
    image = _in_srgb(image, profile)
    image.info = info
    return image


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile and image.mode in ("RGB", "CMYK"):
        # Viewers also ignore a profile that is broken or for another colour space.
        with contextlib.suppress(ImageCms.PyCMSError, OSError):
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            srgb = ImageCms.createProfile("sRGB")
            if "srgb" not in ImageCms.getProfileDescription(source).lower():
                image = ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
    return image.convert("RGB")


def _download(url: str, option: str, limit: int) -> bytes:
    deadline = time.monotonic() + DOWNLOAD_SECONDS
    data = bytearray()
    try:
        quoted = urllib.parse.quote(url, safe="%/:=&?~#+!$,;'@()*[]")
        request = urllib.request.Request(quoted, headers={"User-Agent": "seqpar"})
        with urllib.request.urlopen(request, timeout=DOWNLOAD_SECONDS) as response:
            announced = response.length or 0
            while max(announced, len(data)) <= limit and (chunk := response.read1(2**20)):
                data += chunk
                if time.monotonic() > deadline:  # the socket's timeout alone lets a slow drip go on for ever
                    raise TimeoutError(f"timed out after {DOWNLOAD_SECONDS} s")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise OptionError(option, f"{url!r} could not be downloaded: {error}") from None
    _check_size(max(announced, len(data)), option, url, limit)
    return bytes(data)


def read_file(path: Path, option: str, limit: int) -> bytes:
    try:
        _check_size(path.stat().st_size, option, str(path), limit)
        with path.open("rb") as file:
            data = file.read(limit + 1)  # a pipe has no size to ask for
    except OSError as error:
        raise OptionError(option, f"{str(path)!r} cannot be read: {error.strerror}") from None
    _check_size(len(data), option, str(path), limit)
    return data


def _check_size(size: int, option: str, source: str, limit: int) -> None:
    if size > limit:
        raise OptionError(option, f"{source!r} is over the limit of {limit // 2**20} MiB")


class SourcedRequest(NamedTuple):
    """A request, with the line of a file that it came from, if any."""

    request: Request
    location: str = ""  # the start of a message about that line
    keys: tuple[str, ...] = ()  # the options that the line sets as JSON keys

    @contextlib.contextmanager
    def errors_located(self) -> Iterator[None]:
        """An error raised inside names the line, and spells the line's own options as its keys."""
        if not self.location:
            yield
            return
        try:
            with Spelling(as_flags=True, names={key: key for key in self.keys}).active():
                yield
        except UsageError as error:
            raise UsageError(f"{self.location}{error}") from None
