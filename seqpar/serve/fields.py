"""The fields that each route takes: the options of a `Request` that clients may set, and those of OpenAI's API."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from ..options.declarations import INPUT_OPTIONS, Request
from ..options.option import Option
from ..options.option_set import OptionSet, option
from ..options.spelling import Spelling
from .limits import MAX_IMAGES_PER_REQUEST


@dataclass(frozen=True)
class _CommonFields(OptionSet):
    model: str | None = option("a label, which a video's record repeats")
    user: str | None = option("a label, which a video's record repeats")
    size: str | None = option("WIDTHxHEIGHT, or auto")
    loras: tuple[dict[str, Any], ...] | None = option("LoRAs that the operator has named, each with a name and a scale")
    pipeline_args: dict[str, Any] | None = option("arguments of the pipeline's call that the operator allows")
    extra_body: dict[str, Any] | None = option("further fields, as SGLang's clients send them")


@dataclass(frozen=True)
class _VideoFields(_CommonFields):
    seconds: float | None = option("the length; the nearest number of frames that the model can make is used")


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


def _uploads(names: dict[str, str]) -> dict[str, Option]:
    """The fields that take an input option's files as uploads."""
    declared = {field: Request.options()[name] for name, field in names.items()}
    return {
        field: dataclasses.replace(x, name=field, kind=bytes, help=x.help.split(":")[0])
        for field, x in declared.items()
    }


# The field that uploads each input option's files. The names for the images are OpenAI's.
VIDEO_UPLOADS = {name: name.removesuffix("_path") for name in INPUT_OPTIONS} | {"image_path": "input_reference"}
EDIT_UPLOADS = {"image_path": "image", "mask_path": "mask"}
REQUEST_OPTIONS = _request_options("any", "video")
VIDEO_FIELDS = _VideoFields.options() | REQUEST_OPTIONS | _uploads(VIDEO_UPLOADS)
IMAGE_FIELDS = _ImageFields.options() | _request_options("any")
EDIT_FIELDS = IMAGE_FIELDS | _uploads(EDIT_UPLOADS)
LIST_QUERY, CONTENT_QUERY = _ListQuery.options(), _ContentQuery.options()


def spelling(uploads: dict[str, str]) -> Spelling:
    """How errors name options on a route that has these upload fields."""
    return Spelling(
        as_flags=False,
        names=uploads | dict.fromkeys(("lora_path", "lora_path_2", "lora_scale", "lora_scale_2"), "loras"),
    )
