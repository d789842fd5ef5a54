"""Each route's body or query, as a pydantic model: the options that clients may set, and those of OpenAI's API.

A field that a client leaves out, or sets to null, stays unset.
"""

import contextlib
import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, InstanceOf, WithJsonSchema, create_model

from ..generate.inputs import Upload
from ..options.declarations import INPUT_OPTIONS, Request
from ..options.option import Option
from ..options.spelling import Spelling
from .limits import MAX_IMAGES_PER_REQUEST

# The field that uploads each input option's files. The names for the images are OpenAI's.
VIDEO_UPLOADS = {name: name.removesuffix("_path") for name in INPUT_OPTIONS} | {"image_path": "input_reference"}
EDIT_UPLOADS = {"image_path": "image", "mask_path": "mask"}

REQUEST_OPTIONS = {name: option for name, option in Request.options().items() if option.http is not None}
"""The options that clients may set. None takes a path."""


def json_or_text(value: Any) -> Any:
    """A form or a query holds only text, so there any other value is written as JSON."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value


def _as_list(value: Any) -> Any:
    value = json_or_text(value)
    return [value] if isinstance(value, dict) else value


def _optional(description: str, **limits: Any) -> Any:
    return Field(default_factory=lambda: None, description=description, **limits)


_FROM_TEXT = BeforeValidator(json_or_text)


class Fields(BaseModel):
    """With no field of its own, it is the query of a route that takes none."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class LoraChoice(Fields):
    name: str
    scale: float = 1.0


_InlineLora = Annotated[LoraChoice, WithJsonSchema(LoraChoice.model_json_schema())]  # a route's schema has no $defs


class _Body(Fields):
    model: str = _optional("not used; it is returned unchanged in a video's record")
    user: str = _optional("not used; it is returned unchanged in a video's record")
    size: str = _optional("WIDTHxHEIGHT, or auto")
    loras: Annotated[list[_InlineLora], BeforeValidator(_as_list)] = _optional("LoRAs that the operator has named")
    pipeline_args: Annotated[dict[str, Any], _FROM_TEXT] = _optional("arguments that the operator allows")
    extra_body: Annotated[dict[str, Any], _FROM_TEXT] = _optional("further fields, as SGLang's clients send them")


class _VideoBody(_Body):
    seconds: Annotated[float, _FROM_TEXT] = _optional("the length; the nearest that the model can make is used")


class _ImageBody(_Body):
    n: Annotated[int, Field(ge=1, le=MAX_IMAGES_PER_REQUEST), _FROM_TEXT] = _optional("how many images to make")
    response_format: Literal["url", "b64_json"] = _optional("how to return each image (default: both ways)")
    # OpenAI's client may send these four. They are accepted only at values that describe what is made anyway.
    output_format: Literal["png"] = _optional("the file's format")
    quality: Literal["auto", "standard"] = _optional("the image's quality")
    background: Literal["auto", "opaque"] = _optional("whether the background is transparent")
    stream: Annotated[Literal[False], _FROM_TEXT] = _optional("whether partial images are streamed")


class ListQuery(Fields):
    after: str = _optional("the id of the last video of the previous page")
    limit: Annotated[int, Field(ge=0, le=100), _FROM_TEXT] = _optional("how many videos to list")
    order: Literal["asc", "desc"] = _optional("by age")


class ContentQuery(Fields):
    variant: Literal["video", "thumbnail", "spritesheet"] = _optional("what to download")


def _option_field(option: Option) -> Any:
    """The option checks its own value, so that a client gets the message that any other caller gets."""
    least, greatest = option.limits or (None, None)
    return Annotated[option.kind, Field(ge=least, le=greatest), BeforeValidator(option.parse)], _optional(option.help)


def _upload_field(option: Option) -> Any:
    file = {"type": "string", "format": "binary"}
    schema = {"type": "array", "items": file} if option.repeatable else file
    return Annotated[InstanceOf[tuple[Upload, ...]], WithJsonSchema(schema)], _optional(option.help.split(":")[0])


def _body(name: str, base: type[_Body], scopes: tuple[str, ...], uploads: dict[str, str]) -> type[Fields]:
    fields = {key: _option_field(option) for key, option in REQUEST_OPTIONS.items() if option.http in scopes}
    fields |= {field: _upload_field(Request.options()[key]) for key, field in uploads.items()}
    return create_model(name, __base__=base, **fields)


VideoBody = _body("VideoBody", _VideoBody, ("any", "video"), VIDEO_UPLOADS)
ImageBody = _body("ImageBody", _ImageBody, ("any",), {})
EditBody = _body("EditBody", _ImageBody, ("any",), EDIT_UPLOADS)


def spelling(uploads: dict[str, str]) -> Spelling:
    """How errors name options on a route that has these upload fields."""
    of_loras = dict.fromkeys(("lora_path", "lora_path_2", "lora_scale", "lora_scale_2"), "loras")
    return Spelling(as_flags=False, names=uploads | of_loras)
