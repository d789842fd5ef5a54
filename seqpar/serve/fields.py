"""The fields that each route takes: the options of a `Request` that clients may set, and those of OpenAI's API."""

from dataclasses import dataclass
from typing import Literal

from ..options.declarations import Request
from ..options.option import Option
from ..options.option_set import OptionSet, option
from ..options.spelling import Spelling
from .limits import MAX_IMAGES_PER_REQUEST

HTTP_SPELLING = Spelling(as_flags=False, names={"image_path": "input_reference"})


@dataclass(frozen=True)
class _CommonFields(OptionSet):
    model: str | None = option("a label, which a video's record repeats")
    user: str | None = option("a label, which a video's record repeats")
    size: str | None = option("WIDTHxHEIGHT, or auto")


@dataclass(frozen=True)
class _VideoFields(_CommonFields):
    seconds: float | None = option("the length; the nearest number of frames that the model can make is used")
    input_reference: bytes | None = option("the first frame")


@dataclass(frozen=True)
class _ImageFields(_CommonFields):
    n: int | None = option("how many images to make", limits=(1, MAX_IMAGES_PER_REQUEST))
    response_format: Literal["url", "b64_json"] | None = option("how to return each image (default: both ways)")
    # OpenAI's client may send these four. They are accepted only at values that describe what is made anyway.
    output_format: Literal["png"] | None = option("the file's format")
    quality: Literal["auto", "standard"] | None = option("the image's quality")
    background: Literal["auto", "opaque"] | None = option("whether the background is transparent")
    stream: Literal[False] | None = option("whether partial images are streamed")


@dataclass(frozen=True)
class _ListQuery(OptionSet):
    after: str | None = option("the id of the last video of the previous page")
    limit: int | None = option("how many videos to list", limits=(0, 100))
    order: Literal["asc", "desc"] | None = option("by age")


@dataclass(frozen=True)
class _ContentQuery(OptionSet):
    variant: Literal["video", "thumbnail", "spritesheet"] | None = option("what to download")


def _request_options(*scopes: str) -> dict[str, Option]:
    """Only these reach a `Request` as the client sent them, so a client can name no path."""
    return {name: declared for name, declared in Request.options().items() if declared.http in scopes}


REQUEST_OPTIONS = _request_options("any", "video")
VIDEO_FIELDS = _VideoFields.options() | REQUEST_OPTIONS
IMAGE_FIELDS = _ImageFields.options() | _request_options("any")
LIST_QUERY, CONTENT_QUERY = _ListQuery.options(), _ContentQuery.options()
