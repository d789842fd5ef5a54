"""Describe the routes for OpenAPI, and the model for the page. Both follow from the declarations of the fields."""

import time
from collections.abc import Mapping
from typing import Any

from ..generate.workers.spawned import SpawnedWorkers
from ..options.option import Option
from .fields import EDIT_FIELDS, EDIT_UPLOADS, REQUEST_OPTIONS, VIDEO_FIELDS, VIDEO_UPLOADS
from .request_parser import Allowed

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}
_LORA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "scale": {"type": "number"}},
    "required": ["name"],
}
_ERROR = {"type": "object", "properties": {"error": {"type": "object"}}, "required": ["error"]}
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {
        "description": "An error, with its message, type, param and code.",
        "content": {"application/json": {"schema": _ERROR}},
    }
    for status in ("4XX", "5XX")
}


def json_schema(option: Option) -> dict[str, Any]:
    if option.kind is bytes:
        schema: dict[str, Any] = {"type": "string", "format": "binary"}
    elif option.is_mapping:
        schema = _LORA if option.name == "loras" else {"type": "object"}
    else:
        schema = {"type": _TYPES[type(option.choices[0]) if option.choices else option.kind]}
        schema |= {"enum": list(option.choices)} if option.choices else {}
        schema |= dict(zip(("minimum", "maximum"), option.limits or ()))
    return ({"type": "array", "items": schema} if option.repeatable else schema) | {"description": option.help}


def body(fields: Mapping[str, Option]) -> dict[str, Any]:
    """A route's `openapi_extra`. Only a form can hold uploads."""

    def content(options: Mapping[str, Option]) -> dict[str, Any]:
        properties = {name: json_schema(option) for name, option in options.items()}
        return {
            "schema": {
                "type": "object",
                "properties": properties,
                "required": ["prompt"],
                "additionalProperties": False,
            }
        }

    text = {name: option for name, option in fields.items() if option.kind is not bytes}
    return {
        "requestBody": {
            "required": True,
            "content": {"application/json": content(text), "multipart/form-data": content(fields)},
        }
    }


def query(fields: Mapping[str, Option]) -> dict[str, Any]:
    """A route's `openapi_extra`."""
    return {"parameters": [{"name": name, "in": "query", "schema": json_schema(x)} for name, x in fields.items()]}


def model_card(name: str, workers: SpawnedWorkers, allowed: Allowed) -> dict[str, Any]:
    """OpenAI's description of a model, with the fields that this one has and their defaults."""
    checker, job = workers.checker.model, workers.jobs[0]
    known, uploads = (VIDEO_FIELDS, VIDEO_UPLOADS) if checker.makes_video else (EDIT_FIELDS, EDIT_UPLOADS)
    sizes = dict(zip(("height", "width", "num_frames", "num_inference_steps"), job.size))
    defaults = {
        key: x
        for key, x in (job.request.given() | sizes).items()
        if key in REQUEST_OPTIONS and key not in ("prompt", "seed")
    }
    names = [key for key in REQUEST_OPTIONS if key in known and workers.checker.takes(key)]
    names += [field for option, field in uploads.items() if option in checker.options]
    fields = {key: json_schema(known[key]) | ({"default": defaults[key]} if key in defaults else {}) for key in names}
    return {
        **{"id": name, "object": "model", "created": int(time.time()), "owned_by": "seqpar"},
        **{"makes": "video" if checker.makes_video else "image", "fields": fields, "loras": list(allowed.loras)},
        **{"pipeline_args": list(allowed.pipeline_args), "known_prompts": list(checker.known_prompts)},
    }
