"""Receive a request's body, from JSON or from a form, within limits on its size and its time."""

import asyncio
import contextlib
import json
import re
import urllib.parse
from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi import Request
from starlette.types import Message

from ..generate.inputs import Upload
from . import field_values
from .errors import ApiError
from .fields import Fields
from .limits import Limits

Pairs = list[tuple[str, Any]]
_MAX_FILES, _MAX_FIELDS = 16, 128


class BodyReader:
    """Only the event loop uses it, so its count needs no lock."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._uploads = 0

    @contextlib.asynccontextmanager
    async def fields(self, request: Request, model: type[Fields]) -> AsyncIterator[dict[str, Any]]:
        """The body's checked fields. A request with an upload counts towards `max_uploads` until the block ends."""
        limits = self._limits
        is_counted = False

        def count_as_upload() -> None:
            nonlocal is_counted
            if not is_counted and self._uploads >= limits.max_uploads:
                raise ApiError(
                    429, "too_many_uploads", f"at most {limits.max_uploads} uploads are taken at once; try again"
                )
            self._uploads = self._uploads + (not is_counted)
            is_counted = True

        field_values.checked(request.query_params.multi_items(), Fields, limits)
        try:
            try:
                pairs = await asyncio.wait_for(self._pairs(request, count_as_upload), limits.body_timeout)
            except asyncio.TimeoutError:
                raise ApiError(
                    408, "body_timeout", f"the body did not arrive within {limits.body_timeout:g} s"
                ) from None
            if any(isinstance(value, Upload) for _, value in pairs):
                count_as_upload()
            yield field_values.checked(pairs, model, limits)
        finally:
            self._uploads -= is_counted

    async def _pairs(self, request: Request, count_as_upload: Callable[[], None]) -> Pairs:
        limits = self._limits
        kind = request.headers.get("content-type", "").lower()
        is_multipart = kind.startswith("multipart/form-data")
        upload_bytes = limits.max_upload_mib * 2**20
        received = 0
        tail = b""

        def check_size(size: int) -> None:
            if size > upload_bytes:
                raise ApiError(413, "limit_exceeded", f"the request is over the limit of {limits.max_upload_mib} MiB")
            if size > limits.max_text_bytes:
                count_as_upload() if is_multipart else self._refuse_text()

        async def receive() -> Message:  # a chunked body announces no length
            nonlocal received, tail
            message = await request.receive()
            received = received + len(message.get("body", b""))
            tail = (tail + message.get("body", b"")[-256:])[-256:]
            check_size(received)
            return message

        check_size(int(request.headers.get("content-length", 0)))
        limited = Request(request.scope, receive)
        if not is_multipart:
            data = await limited.body()
            return (
                _urlencoded_pairs(data) if kind.startswith("application/x-www-form-urlencoded") else _json_pairs(data)
            )
        async with limited.form(max_files=_MAX_FILES, max_fields=_MAX_FIELDS, max_part_size=upload_bytes) as form:
            boundary = re.search(r'boundary="?([^";]+)', request.headers["content-type"], re.IGNORECASE)
            if boundary is None or f"--{boundary[1].strip()}--".encode("latin-1") not in tail:
                raise ApiError(400, "bad_request", "the multipart body is cut short, as it lacks its closing boundary")
            if sum(len(value) for _, value in form.multi_items() if isinstance(value, str)) > limits.max_text_bytes:
                self._refuse_text()
            return [
                (name, x if isinstance(x, str) else Upload(_base_name(x.filename), await x.read()))
                for name, x in form.multi_items()
            ]

    def _refuse_text(self) -> None:
        limit = self._limits.max_text_bytes // 2**10
        raise ApiError(413, "limit_exceeded", f"the request's text is over the limit of {limit} KiB")


def _base_name(name: str | None) -> str:
    """It is only ever a label, in the settings that a result stores."""
    return re.split(r"[/\\]", name or "upload")[-1][:200]


def _urlencoded_pairs(data: bytes) -> Pairs:
    """Starlette reads bytes that are not percent-encoded as Latin-1, and `curl -d` sends them in UTF-8."""
    try:
        return [
            *urllib.parse.parse_qsl(data.decode(), keep_blank_values=True, errors="strict", max_num_fields=_MAX_FIELDS)
        ]
    except ValueError:
        raise ApiError(400, "bad_request", f"a form must be UTF-8, with at most {_MAX_FIELDS} fields") from None


def _json_pairs(data: bytes) -> Pairs:
    def without_repeats(pairs: Pairs) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            raise ApiError(400, "bad_request", "a key of the JSON object is given twice")
        return found

    try:
        body = json.loads(data, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        raise ApiError(400, "bad_request", "the body must be a JSON object, or a multipart form")
    return list(body.items())
