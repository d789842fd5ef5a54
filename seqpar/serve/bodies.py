"""Read and check a request's fields, from JSON or from a form. The body is read no further than its size limit."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from fastapi import Request
from starlette.types import Message

from ..options.option import Option
from .errors import ApiError, invalid
from .fields import HTTP_SPELLING
from .limits import Limits

_FORMS = ("multipart/form-data", "application/x-www-form-urlencoded")


async def read(request: Request, known: Mapping[str, Option], limits: Limits) -> dict[str, Any]:
    """The body's fields, as `checked` returns them."""
    checked(request.query_params.multi_items(), {}, limits)
    request = _with_size_limit(request, limits)
    if request.headers.get("content-type", "").lower().startswith(_FORMS):
        async with request.form(max_files=4, max_fields=64) as form:
            pairs = [(name, x if isinstance(x, str) else await x.read()) for name, x in form.multi_items()]
        return checked(pairs, known, limits)
    try:
        body = json.loads(await request.body(), object_pairs_hook=tuple)  # as pairs, so that a repeated key shows
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, tuple):
        raise ApiError(400, "bad_request", "the body must be a JSON object, or a multipart form")
    return checked(body, known, limits)


def checked(pairs: Iterable[tuple[str, Any]], known: Mapping[str, Option], limits: Limits) -> dict[str, Any]:
    """Each field's value in its declared type. A field that is null is left out, and one that is unknown is refused."""
    fields = {}
    for name, value in pairs:
        shown, base = name[:64].encode(errors="replace").decode(), known.get(name.partition("[")[0])
        if base is not None and base.kind is bytes and not (name in known and isinstance(value, bytes | None)):
            raise invalid(shown, "must be an uploaded file: the server reads no path and fetches no URL")
        if name not in known:
            message = f"unknown field {shown!r}; known: {', '.join(known) or 'none'}"
            raise ApiError(400, "unknown_parameter", message, shown)
        if name in fields:
            raise invalid(name, "is given twice")
        if isinstance(value, str):
            _check_text(name, value, limits)
        with HTTP_SPELLING.active():
            fields[name] = None if value is None else known[name].parse(value)
    return {name: value for name, value in fields.items() if value is not None}


def _check_text(name: str, text: str, limits: Limits) -> None:
    if len(text) > limits.max_prompt_chars:
        raise ApiError(400, "limit_exceeded", f"{name} is over the limit of {limits.max_prompt_chars} characters", name)
    if text.encode(errors="replace").decode() != text:
        raise invalid(name, "is not valid Unicode")


def _with_size_limit(request: Request, limits: Limits) -> Request:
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
