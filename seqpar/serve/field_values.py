"""Gather the pairs of a body or a query into fields, and check those against the route's model."""

import functools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import pydantic

from ..generate.inputs import Upload
from ..options.spelling import KEYWORDS, OptionError
from .errors import ApiError, invalid
from .fields import Fields, json_or_text
from .limits import Limits

Schema = dict[str, Any]  # the JSON Schema of one field
# A form is flat, so OpenAI's client spells what is nested as `image[]`, `pipeline_args[x]` or `loras[][name]`.
_NESTED = re.compile(r"(?P<field>\w+)(?P<in_list>\[\])?(\[(?P<key>\w+)\](?P<of_list>\[\])?)?")


@functools.cache
def schemas_of(model: type[Fields]) -> dict[str, Schema]:
    properties = model.model_json_schema()["properties"]
    return {name: {key: x for key, x in schema.items() if key != "title"} for name, schema in properties.items()}


def is_upload(schema: Schema) -> bool:
    return schema.get("items", schema).get("format") == "binary"


def checked(pairs: Iterable[tuple[str, Any]], model: type[Fields], limits: Limits) -> dict[str, Any]:
    """Each field's value in its declared type. A field that is null is left out, and one that is unknown is refused."""
    known = schemas_of(model)
    given: dict[str, Any] = {}
    for name, value in _nested(pairs, known):
        _add(given, name, value, known)
    extra_body = _validated({"extra_body": given.pop("extra_body", None)}, model, limits).get("extra_body", {})
    for name, value in extra_body.items():
        _add(given, name, value, {key: schema for key, schema in known.items() if key != "extra_body"})
    return _validated(given, model, limits)


def _validated(given: Mapping[str, Any], model: type[Fields], limits: Limits) -> dict[str, Any]:
    given = {name: value for name, value in given.items() if value is not None}
    try:
        with KEYWORDS.active():
            valid = model.model_validate(given)
    except pydantic.ValidationError as errors:
        first = errors.errors()[0]
        if isinstance(cause := first.get("ctx", {}).get("error"), OptionError):
            raise cause from None
        raise invalid(str(first["loc"][0]), f"is not valid: {first['msg']}") from None
    fields = {name: getattr(valid, name) for name in given}
    if "loras" in fields:
        fields["loras"] = [choice.model_dump(exclude_unset=True) for choice in fields["loras"]]
    for name, value in fields.items():
        if not is_upload(schemas_of(model)[name]):
            _check_text(name, value, limits)
    return fields


def _add(given: dict[str, Any], name: str, value: Any, known: Mapping[str, Schema]) -> None:
    shown = name[:64].encode(errors="replace").decode()
    takes_files = is_upload(known.get(name.partition("[")[0], {}))
    if takes_files and not (name in known and isinstance(value, Upload | None)):
        raise invalid(shown, "must be an uploaded file: the server reads no path and fetches no URL")
    if name not in known:
        raise ApiError(400, "unknown_parameter", f"unknown field {shown!r}; known: {', '.join(known) or 'none'}", shown)
    if name in given and not (takes_files and known[name]["type"] == "array"):
        raise invalid(name, "is given twice")
    if isinstance(value, Upload) and not takes_files:
        raise invalid(name, "must be text, not an uploaded file")
    if isinstance(value, Upload):
        given[name] = (*(given.get(name) or ()), value)
    else:
        given.setdefault(name, value)


def _nested(pairs: Iterable[tuple[str, Any]], known: Mapping[str, Schema]) -> list[tuple[str, Any]]:
    """The pairs, with the pieces of each nested field joined into one."""
    flat: list[tuple[str, Any]] = []
    pieces: dict[str, dict[str, list[Any]]] = {}  # by field, and then by key
    lists: set[tuple[str, str]] = set()  # the keys that were spelt as lists
    for name, value in pairs:
        match = _NESTED.fullmatch(name)
        if match is None or match["field"] not in known:
            flat.append((name, value))
            continue
        field = match["field"]
        key = match["key"]
        schema = known[field]
        if key and isinstance(value, str) and schema.get("items", schema)["type"] == "object":
            is_text = (field, key) == ("loras", "name")
            pieces.setdefault(field, {}).setdefault(key, []).append(value if is_text else json_or_text(value))
            if match["of_list"]:
                lists.add((field, key))
        else:
            flat.append((field if is_upload(schema) and not key else name, value))
    for field, columns in pieces.items():
        if known[field]["type"] == "object":
            joined = {key: x if (field, key) in lists or len(x) > 1 else x[0] for key, x in columns.items()}
            flat.append((field, joined))
        elif len(set(map(len, columns.values()))) > 1:
            raise invalid(field, "must have the same keys in each entry when it is sent as a form")
        else:
            flat.append((field, [dict(zip(columns, row)) for row in zip(*columns.values())]))
    return flat


def _check_text(name: str, value: Any, limits: Limits) -> None:
    """A value must also be one that a job's record can hold as JSON."""
    try:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)
        text.encode()
    except UnicodeEncodeError:
        raise invalid(name, "is not valid Unicode") from None
    except (ValueError, RecursionError):
        raise invalid(name, "holds a number that is not finite, or is nested too deeply") from None
    if len(text) > limits.max_prompt_chars * (4 if name == "extra_body" else 1):
        raise ApiError(400, "limit_exceeded", f"{name} is over the limit of {limits.max_prompt_chars} characters", name)
