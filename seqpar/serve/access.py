"""Who may use the server."""

import ipaddress
import secrets
from collections.abc import Collection
from dataclasses import dataclass, field

from starlette.datastructures import URL, Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import ApiError


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class Access:
    api_key: str | None = field(default=None, repr=False)
    allow_unauthenticated: bool = False

    @property
    def is_local(self) -> bool:
        """Whether there is no key, so that only clients on this machine are admitted."""
        return self.api_key is None and not self.allow_unauthenticated

    def refusal(self, headers: Headers) -> ApiError | None:
        if self.api_key is not None:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if not (
                secrets.compare_digest(key.strip().encode("latin-1"), self.api_key.encode())
                and scheme.lower() == "bearer"
            ):
                return ApiError(401, "invalid_api_key", "send the server's key as `Authorization: Bearer KEY`")
        # A page from elsewhere, open in a browser on this machine, can reach loopback too.
        elif self.is_local and not all(
            map(_names_loopback, (f"//{headers.get('host', 'localhost')}", *headers.getlist("origin")))
        ):
            return ApiError(403, "forbidden", "with no --api-key, only localhost may be the request's Host or Origin")
        return None


def _names_loopback(url: str) -> bool:
    try:
        return is_loopback(URL(url).hostname)
    except ValueError:
        return False


class AccessMiddleware:
    """Checks access before any route runs, so that no body is read from a client who is not allowed in."""

    def __init__(self, app: ASGIApp, access: Access, static_paths: Collection[str]) -> None:
        """`static_paths` are the page's own files, which a browser must load before it can ask for the key."""
        self._app = app
        self._access = access
        self._open_paths = {"/health", *static_paths}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        guarded = scope["type"] == "http" and scope["path"] not in self._open_paths
        refusal = self._access.refusal(Headers(scope=scope)) if guarded else None
        await (self._app if refusal is None else refusal.response())(scope, receive, send)
