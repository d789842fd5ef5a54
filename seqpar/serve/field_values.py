"""Check the fields of a body or a query against their declarations."""

import contextlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..generate.inputs import Upload
from ..options.option import Option
from ..options.spelling import KEYWORDS
from .errors import ApiError, invalid
from .limits import Limits

# A form is flat, so OpenAI's client spells what is nested as `image[]`, `pipeline_args[x]` or `loras[][name]`.
_NESTED = re.compile(r"(?P<field>\w+)(?P<in_list>\[\])?(\[(?P<key>\w+)\](?P<of_list>\[\])?)?")


def checked(pairs: Iterable[tuple[str, Any]], known: Mapping[str, Option], limits: Limits) -> dict[str, Any]:
    """Each field's value in its declared type. A field that is null is left out, and one that is unknown is refused."""
    fields: dict[str, Any] = {}
    with KEYWORDS.active():
        for name, value in _nested(pairs, known):
            _add(fields, name, value, known, limits)
        for name, value in (fields.pop("extra_body", None) or {}).items():
            _add(fields, name, value, {key: x for key, x in known.items() if key != "extra_body"}, limits)
    return {name: value for name, value in fields.items() if value is not None}


def _add(fields: dict[str, Any], name: str, value: Any, known: Mapping[str, Option], limits: Limits) -> None:
    shown, base = name[:64].encode(errors="replace").decode(), known.get(name.partition("[")[0])
    if base is not None and base.kind is bytes and not (name in known and isinstance(value, Upload | None)):
        raise invalid(shown, "must be an uploaded file: the server reads no path and fetches no URL")
    if (option := known.get(name)) is None:
        raise ApiError(400, "unknown_parameter", f"unknown field {shown!r}; known: {', '.join(known) or 'none'}", shown)
    if name in fields and not (option.kind is bytes and option.repeatable):
        raise invalid(name, "is given twice")
    if option.kind is bytes:
        fields[name] = (*(fields.get(name) or ()), value) if value is not None else fields.get(name)
    elif isinstance(value, Upload):
        raise invalid(name, "must be text, not an uploaded file")
    else:
        fields[name] = None if value is None else option.parse(value)
        _check_text(name, fields[name], limits)


def _nested(pairs: Iterable[tuple[str, Any]], known: Mapping[str, Option]) -> list[tuple[str, Any]]:
    """The pairs, with the pieces of each nested field joined into one."""
    flat, pieces = [], dict[str, dict[str, list[Any]]]()
    lists: set[tuple[str, str]] = set()
    for name, value in pairs:
        match = _NESTED.fullmatch(name)
        if match is None or (option := known.get(match["field"])) is None:
            flat.append((name, value))
        elif option.is_mapping and match["key"] and isinstance(value, str):
            is_text = option.repeatable and match["key"] == "name"
            pieces.setdefault(option.name, {}).setdefault(match["key"], []).append(
                value if is_text else _json_or_text(value)
            )
            lists |= {(option.name, match["key"])} if match["of_list"] else set()
        else:
            flat.append((option.name if option.kind is bytes and not match["key"] else name, value))
    for field, columns in pieces.items():
        if not known[field].repeatable:
            flat.append(
                (field, {key: x if (field, key) in lists or len(x) > 1 else x[0] for key, x in columns.items()})
            )
        elif len(set(map(len, columns.values()))) > 1:
            raise invalid(field, "must have the same keys in each entry when it is sent as a form")
        else:
            flat.append((field, [dict(zip(columns, row)) for row in zip(*columns.values())]))
    return flat


def _json_or_text(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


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
