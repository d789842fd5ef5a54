"""Read the user's input files: an image from a path or a URL, and a file of prompts or requests."""

import codecs
import contextlib
import http.client
import io
import json
import re
import time
import urllib.parse
import urllib.request
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageOps

from seqpar_kernels.errors import UsageError

from ..options.declarations import Request
from ..options.spelling import OptionError, Spelling

MAX_FILE_BYTES = 100 * 2**20
MAX_IMAGE_PIXELS = 80_000_000
DOWNLOAD_SECONDS = 30


def load_image(source: str, option: str = "image_path") -> Image.Image:
    """The image at a path or a URL, as `to_rgb` converts it."""
    is_url = source.lower().startswith(("http://", "https://"))
    data = _download(source, option) if is_url else _read(Path(source).expanduser(), option)
    return decode_image(data, option, source=source)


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
    except (OSError, SyntaxError, ValueError) as error:
        raise OptionError(option, f"{subject}is a damaged image: {error}") from None


def to_rgb(image: Image.Image) -> Image.Image:
    """Convert to upright 8-bit sRGB, with any transparency laid on white."""
    image = ImageOps.exif_transpose(image)
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's own conversion clips these to 255
        values = np.asarray(image, dtype=np.float32)
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK"):
        try:
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if "srgb" not in ImageCms.getProfileDescription(source).lower():
                image = (
                    ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
                )
        except (ImageCms.PyCMSError, OSError):
            pass  # viewers also ignore a profile that is broken or for another colour space
    image = image.convert("RGB")
    image.info = {}  # the orientation and the profile have been applied
    return image


def _download(url: str, option: str) -> bytes:
    deadline, data = time.monotonic() + DOWNLOAD_SECONDS, bytearray()
    try:
        quoted = urllib.parse.quote(url, safe="%/:=&?~#+!$,;'@()*[]")
        request = urllib.request.Request(quoted, headers={"User-Agent": "seqpar"})
        with urllib.request.urlopen(request, timeout=DOWNLOAD_SECONDS) as response:
            announced = response.length or 0
            while max(announced, len(data)) <= MAX_FILE_BYTES and (chunk := response.read1(2**20)):
                data += chunk
                if time.monotonic() > deadline:  # the socket's timeout alone lets a slow drip go on for ever
                    raise TimeoutError(f"timed out after {DOWNLOAD_SECONDS} s")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise OptionError(option, f"{url!r} could not be downloaded: {error}") from None
    _check_size(max(announced, len(data)), option, url)
    return bytes(data)


def _read(path: Path, option: str) -> bytes:
    try:
        _check_size(path.stat().st_size, option, str(path))
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)  # a pipe has no size to ask for
    except OSError as error:
        raise OptionError(option, f"{str(path)!r} cannot be read: {error.strerror}") from None
    _check_size(len(data), option, str(path))
    return data


def _check_size(size: int, option: str, source: str) -> None:
    if size > MAX_FILE_BYTES:
        raise OptionError(option, f"{source!r} is over the limit of {MAX_FILE_BYTES // 2**20} MiB")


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


def load_requests(source: str, base: Request) -> list[SourcedRequest]:
    """A request for each line. It is `base` with the line as its prompt or, in JSON Lines, with the line's options."""
    lines = load_lines(source)
    first = _json(next(iter(lines.values())))
    is_json = source.lower().endswith((".jsonl", ".ndjson", ".json")) or (isinstance(first, dict) and "prompt" in first)
    requests = []
    for number, line in lines.items():
        location = f"--prompt-path {source!r}, line {number}: "
        if not isinstance(values := _json(line) if is_json else {"prompt": line}, dict):
            raise UsageError(f'{location}it must be one whole JSON object, such as {{"prompt": "a cat", "seed": 5}}')
        sourced = SourcedRequest(base, location, tuple(values) if is_json else ())
        with sourced.errors_located():
            requests.append(sourced._replace(request=base.updated(values)))
    return requests


def _json(line: str) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def load_lines(source: str) -> dict[int, str]:
    """The lines that are not blank, by line number. The file is UTF-8, or UTF-16 with a byte order mark."""
    data = _read(Path(source).expanduser(), "prompt_path")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise OptionError("prompt_path", f"{source!r} is not UTF-8 at line {line}; save it as UTF-8") from None
    if "\0" in text:
        raise OptionError("prompt_path", f"{source!r} is not text, or is UTF-16 without a mark; save it as UTF-8")
    lines = (line.replace("\ufeff", "").strip(" \t\x1a").strip() for line in re.split(r"\r\n?|\n", text))
    if not (numbered := {number: line for number, line in enumerate(lines, 1) if line}):
        raise OptionError("prompt_path", f"{source!r} holds no prompt")
    return numbered
