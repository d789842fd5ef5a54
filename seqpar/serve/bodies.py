"""A request's fields, from JSON or from a form, read no further than the limit."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from fastapi import Request
from starlette.types import Message

from .errors import ApiError, invalid
from .limits import Limits

_FORMS = ("multipart/form-data", "application/x-www-form-urlencoded")
_KINDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false", bytes: "an uploaded file"}


async def read(request: Request, kinds: Mapping[str, type], limits: Limits) -> dict[str, Any]:
    """Each field is of its kind. Those that are null are left out, and any other is refused."""
    checked(request.query_params.multi_items(), {}, limits)
    request = _bounded(request, limits)
    if request.headers.get("content-type", "").lower().startswith(_FORMS):
        async with request.form(max_files=4, max_fields=64) as form:
            pairs = [(name, x if isinstance(x, str) else await x.read()) for name, x in form.multi_items()]
        return checked(pairs, kinds, limits)
    try:
        body = json.loads(await request.body(), object_pairs_hook=tuple)  # pairs, so that a repeated one shows
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, tuple):
        raise ApiError(400, "bad_request", "the body must be a JSON object, or a multipart form")
    return checked(body, kinds, limits)


def checked(pairs: Iterable[tuple[str, Any]], kinds: Mapping[str, type], limits: Limits) -> dict[str, Any]:
    fields = {}
    for name, value in pairs:
        if name not in kinds:
            shown = name[:64].encode(errors="replace").decode()
            if kinds.get(name.partition("[")[0]) is bytes:
                raise invalid(shown, "is not taken: the server reads no path and fetches no URL. Upload the file")
            raise ApiError(
                400, "unknown_parameter", f"unknown field {shown!r}; known: {', '.join(kinds) or 'none'}", shown
            )
        if name in fields:
            raise invalid(name, "is given twice")
        fields[name] = None if value is None else _as(kinds[name], name, value, limits)
    return {name: value for name, value in fields.items() if value is not None}


def _as(kind: type, name: str, value: Any, limits: Limits) -> Any:
    """A form has only text, so text may stand for a number."""
    if isinstance(value, str):
        if len(value) > limits.max_prompt_chars:
            raise ApiError(
                400, "limit_exceeded", f"{name} is over the limit of {limits.max_prompt_chars} characters", name
            )
        if value.encode(errors="replace").decode() != value:
            raise invalid(name, "is not valid Unicode")
        if kind in (int, float, bool):
            try:
                value = json.loads(value)
            except (ValueError, RecursionError):
                raise invalid(name, f"must be {_KINDS[kind]}") from None
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise invalid(
            name, f"must be {_KINDS[kind]}" + ": the server reads no path and fetches no URL" * (kind is bytes)
        )
    return value


def _bounded(request: Request, limits: Limits) -> Request:
    left = limits.max_upload_mib * 2**20
    too_large = ApiError(413, "limit_exceeded", f"the request is over the limit of {limits.max_upload_mib} MiB")
    if int(request.headers.get("content-length", 0)) > left:
        raise too_large

    async def receive() -> Message:  # a chunked body announces no length
        nonlocal left
        message = await request.receive()
        left -= len(message.get("body", b""))
        if left < 0:
            raise too_large
        return message

    return Request(request.scope, receive)
