"""The user's files, as they come: an image from a path or a URL, and a file of prompts or requests."""

import codecs
import http.client
import io
import json
import re
import time
import urllib.parse
import urllib.request
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps

from seqpar_kernels.errors import UsageError

from ..options.declarations import Request

MAX_FILE_BYTES = 100 * 2**20
MAX_IMAGE_PIXELS = 80_000_000
DOWNLOAD_SECONDS = 30


def load_image(source: str, flag: str = "--image-path") -> Image.Image:
    """Upright 8-bit sRGB, with any transparency laid on white."""
    is_url = source.lower().startswith(("http://", "https://"))
    data = _download(source, flag) if is_url else _read(Path(source).expanduser(), flag)
    return decode_image(data, f"{flag} {source!r}")


def decode_image(data: bytes, name: str, formats: tuple[str, ...] | None = None) -> Image.Image:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(io.BytesIO(data), formats=formats)
        if image.width * image.height > MAX_IMAGE_PIXELS:  # known from the header, before decoding
            raise Image.DecompressionBombError
        return to_rgb(image)
    except Image.DecompressionBombError:
        raise UsageError(f"{name} is over the limit of {MAX_IMAGE_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise UsageError(f"{name} is not an image in {' or '.join(formats or ['a known format'])}") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise UsageError(f"{name} is a damaged image: {error}") from None


def to_rgb(image: Image.Image) -> Image.Image:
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
    image.info = {}  # all of it has been applied
    return image


def _download(url: str, flag: str) -> bytes:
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
        raise UsageError(f"{flag} {url!r} could not be downloaded: {error}") from None
    _check_size(max(announced, len(data)), flag, url)
    return bytes(data)


def _read(path: Path, flag: str) -> bytes:
    try:
        _check_size(path.stat().st_size, flag, str(path))
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)  # a pipe has no size to ask for
    except OSError as error:
        raise UsageError(f"{flag} {str(path)!r} cannot be read: {error.strerror}") from None
    _check_size(len(data), flag, str(path))
    return data


def _check_size(size: int, flag: str, source: str) -> None:
    if size > MAX_FILE_BYTES:
        raise UsageError(f"{flag} {source!r} is over the limit of {MAX_FILE_BYTES // 2**20} MiB")


def load_requests(source: str, base: Request) -> dict[str, Request]:
    """One like `base` for each line, which is a prompt or, in JSON Lines, an object of settings. By their places."""
    lines = load_lines(source)
    first = _json(next(iter(lines.values())))
    is_json = source.lower().endswith((".jsonl", ".ndjson", ".json")) or (isinstance(first, dict) and "prompt" in first)
    requests = {}
    for number, line in lines.items():
        where = f"--prompt-path {source!r}, line {number}: "
        if not isinstance(values := _json(line) if is_json else {"prompt": line}, dict):
            raise UsageError(f'{where}it must be one whole JSON object, such as {{"prompt": "a cat", "seed": 5}}')
        try:
            requests[where] = base.updated(values)
        except UsageError as error:
            raise UsageError(f"{where}{error}") from None
    return requests


def _json(line: str) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def load_lines(source: str) -> dict[int, str]:
    """By their numbers; blank ones are skipped. UTF-8, or UTF-16 with a byte order mark."""
    data = _read(Path(source).expanduser(), "--prompt-path")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"--prompt-path {source!r} is not UTF-8 at line {line}; save it as UTF-8") from None
    if "\0" in text:
        raise UsageError(f"--prompt-path {source!r} is not text, or is UTF-16 without a mark; save it as UTF-8")
    lines = (line.replace("\ufeff", "").strip(" \t\x1a").strip() for line in re.split(r"\r\n?|\n", text))
    if not (numbered := {number: line for number, line in enumerate(lines, 1) if line}):
        raise UsageError(f"--prompt-path {source!r} holds no prompt")
    return numbered
