"""Errors, in the form that OpenAI's client reads."""

import re
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from seqpar_kernels.errors import UsageError

from ..generate.saving.outputs import FolderNotWritable
from ..options.spelling import OptionError

_FOLDERS = re.compile(r"""(?<![^\s'"(=])/(?!\s)(?:[^/\n'":;]*[^/\s'":;]/)*(?=[^/\s])""")


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    def response(self) -> JSONResponse:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        # By default the client would retry twice, which delays the error and could create a second job.
        headers = {"x-should-retry": "false"} | ({"www-authenticate": "Bearer"} if self.status == 401 else {})
        headers |= {"connection": "close"} if self.status == 408 else {}  # the rest of its body is not waited for
        error["message"] = str(self).encode(errors="replace").decode()
        return JSONResponse({"error": error}, self.status, headers)


def invalid(param: str, complaint: str) -> ApiError:
    return ApiError(400, "invalid_value", f"{param} {complaint}", param)


def cannot_store(reason: str | None) -> ApiError:
    return ApiError(507, "storage_full", f"the server's folder cannot be written to: {reason}")


def first_line(error: BaseException) -> str:
    """A failure's cause, without the traceback that follows it, and without the server's folders."""
    return without_folders(str(error).partition("\n")[0]) or type(error).__name__


def without_folders(text: str) -> str:
    """The text with only the last name of each absolute path."""
    return _FOLDERS.sub("", text)


def install(app: FastAPI) -> None:
    """Make the app answer every exception in that form."""

    def answer(_: Request, error: Any) -> JSONResponse:
        if isinstance(error, FolderNotWritable):  # clients do not choose the folder, and are not told its path
            error = cannot_store(error.reason)
        elif isinstance(error, UsageError):
            param = error.spelt if isinstance(error, OptionError) else None
            error = ApiError(400, "invalid_value", without_folders(str(error)), param)
        elif isinstance(error, HTTPException):
            error = ApiError(
                error.status_code, "not_found" if error.status_code == 404 else "bad_request", error.detail
            )
        elif isinstance(error, ClientDisconnect):
            error = ApiError(400, "bad_request", "the body was cut short")
        elif not isinstance(error, ApiError):
            error = ApiError(500, "server_error", f"the server failed with {type(error).__name__}; its log says more")
        return error.response()

    for kind in (ApiError, UsageError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, answer)
