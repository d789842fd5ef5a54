"""Retry the calls to the Hugging Face hub that its client does not retry: file lists and safetensors headers."""

import itertools
import time
from collections.abc import Callable
from typing import TypeVar

from ..logs import log
from ..options.spelling import OptionError

T = TypeVar("T")

RETRIES = 5
_LONGEST_WAIT_SECONDS = 300  # the hub counts its rate limits over five minutes
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
# These are matched by class name, since the client's HTTP library differs between its releases. A failure to connect
# is not retried, so that a machine with no network fails at once.
_TRANSIENT_ERRORS = ("ReadTimeout", "ReadError", "RemoteProtocolError")


def with_retries(option: str, resource: str, request: Callable[[], T]) -> T:
    """Call `request`, and again after a failure that may be transient. On giving up, raise for `option`."""
    attempts = itertools.count()
    while True:
        try:
            return request()
        except Exception as error:  # the client raises many kinds
            attempt = next(attempts)
            reason = _describe(error)
            seconds = _seconds_to_wait(error, attempt)
            if seconds is None or seconds > _LONGEST_WAIT_SECONDS or attempt == RETRIES:
                raise OptionError(
                    option, f"{resource!r} is not on this machine, and could not be fetched from the hub ({reason})"
                ) from None
        log.warning("seqpar: asking the hub for %s again in %s s (%s)", resource, seconds, reason)
        time.sleep(seconds)


def _describe(error: Exception) -> str:
    """The client's whole message, since its first line may hold only a status, and what to do about a refusal."""
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    reason = f"{type(error).__name__}: {' '.join(str(error).split())}"
    causes = error, error.__cause__
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return f"accept its licence on its page there, and set HF_TOKEN or run `hf auth login`. {reason}"
    if any(isinstance(cause, RepositoryNotFoundError) for cause in causes):
        return f"check its name, and if it is private, set HF_TOKEN or run `hf auth login`. {reason}"
    return reason


def _seconds_to_wait(error: BaseException, attempt: int) -> int | None:
    """How long to wait before the next attempt, or None if the same request would only fail again."""
    from huggingface_hub.utils import parse_ratelimit_headers

    # The client wraps a network error in one that says the file is not in the cache.
    error = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
    if type(error).__name__ in _TRANSIENT_ERRORS:
        return int(2**attempt)
    response = getattr(error, "response", None)
    if response is None or response.status_code not in _TRANSIENT_STATUSES:
        return None
    if (limit := parse_ratelimit_headers(response.headers)) is not None and limit.remaining == 0:
        return int(limit.reset_in_seconds) + 1
    asked = response.headers.get("Retry-After", "")
    return int(asked if asked.isdecimal() else 2**attempt)
