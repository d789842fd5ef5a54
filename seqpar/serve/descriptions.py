"""Describe the routes for OpenAPI, and the model for the page. Both follow from the routes' pydantic models."""

import time
from typing import Any

from ..families.base import ModelRules
from ..families.generic import arguments, quirks
from ..generate.workers.replicas import Replicas
from .field_values import Schema, is_upload, schemas_of
from .fields import EDIT_UPLOADS, REQUEST_OPTIONS, VIDEO_UPLOADS, EditBody, Fields, VideoBody
from .request_parser import Allowed

_ERROR = {"type": "object", "properties": {"error": {"type": "object"}}, "required": ["error"]}
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {
        "description": "An error, with its message, type, param and code.",
        "content": {"application/json": {"schema": _ERROR}},
    }
    for status in ("4XX", "5XX")
}
# These take the place of an option's own help, where that speaks of flags or of a default that the card states.
_HELP = {
    "seed": "the same seed and settings make the same result; by default it is random",
    "height": "in pixels",
    "width": "in pixels",
    "num_frames": "the video's length; for Wan, 1 more than a multiple of 4",
    "crf": "H.264's quality, from 0 to 51: lower is better and larger",
    "video": "the video to edit or to follow",
}


def _described(model: type[Fields]) -> dict[str, Schema]:
    """The schema of each field, with help that suits a client."""
    schemas = schemas_of(model)
    return schemas | {name: schemas[name] | {"description": text} for name, text in _HELP.items() if name in schemas}


def body(model: type[Fields], needs_prompt: bool) -> dict[str, Any]:
    """A route's `openapi_extra`. Only a form can hold uploads."""

    def content(properties: dict[str, Schema]) -> dict[str, Any]:
        required = {"required": ["prompt"]} if needs_prompt else {}
        return {"schema": model.model_json_schema() | {"properties": properties} | required}

    every = _described(model)
    text = {name: schema for name, schema in every.items() if not is_upload(schema)}
    kinds = {"application/json": content(text), "multipart/form-data": content(every)}
    return {"requestBody": {"required": True, "content": kinds}}


def query(model: type[Fields]) -> dict[str, Any]:
    """A route's `openapi_extra`."""
    return {"parameters": [{"name": name, "in": "query", "schema": x} for name, x in schemas_of(model).items()]}


def most_files(model: ModelRules, option: str) -> int | None:
    """How many files the model takes for an input that can be repeated, or None if it takes any number."""
    pipeline = quirks.of(model.name)
    if pipeline.reference_classes or (option == "image_path" and pipeline.several_images):
        return None
    # Each file fills one argument of the pipeline. Wan's rules list no such argument, and take one image.
    return max(1, sum(arguments.option_for(name) == option for name in model.argument_defaults))


def model_card(name: str, replicas: Replicas, allowed: Allowed) -> dict[str, Any]:
    """OpenAI's description of a model, with the fields that this one has and their defaults."""
    checker = replicas.checker
    default_job = replicas.jobs[0]
    makes_video = checker.model.makes_video
    schemas = _described(VideoBody if makes_video else EditBody)
    uploads = VIDEO_UPLOADS if makes_video else EDIT_UPLOADS
    defaults = default_job.request.given()
    defaults |= zip(("height", "width", "num_frames", "num_inference_steps"), default_job.size)
    fields = {}
    for option in REQUEST_OPTIONS:
        if option in schemas and checker.takes(option):
            has_default = option in defaults and option not in ("prompt", "seed")
            fields[option] = schemas[option] | ({"default": defaults[option]} if has_default else {})
    for option, field in uploads.items():
        if checker.takes(option):
            most = most_files(checker.model, option) if schemas[field]["type"] == "array" else None
            fields[field] = schemas[field] | ({} if most is None else {"maxItems": most})
    return {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "seqpar",
        "makes": "video" if makes_video else "image",
        "fields": fields,
        "loras": list(allowed.loras),
        "pipeline_args": list(allowed.pipeline_args),
        "known_prompts": list(checker.model.known_prompts),
    }
