"""The limits of a server. Each field of `Limits` is a flag of `seqpar serve`."""

from dataclasses import dataclass
from typing import Any

from ..options.option_set import OptionSet, option

MAX_IMAGES_PER_REQUEST = 10
IMAGE_SECONDS = 3600  # for which the URL of an image lasts


def _limit(default: int, what: str) -> Any:
    return option(f"the most {what} (default: {default})", default=default, limits=(1, 2**63 - 1))


def _timeout(default: int, what: str) -> Any:
    return option(f"{what} (default: {default})", default=default, limits=(0.1, 10**7), metavar="SECONDS")


@dataclass(frozen=True)
class Limits(OptionSet):
    max_queued: int = _limit(32, "jobs that may wait, beside those that run")
    max_kept: int = _limit(1000, "video jobs on disk, after which clients must delete some")
    max_images: int = _limit(10_000, "images whose URLs have not expired, after which no more are handed out by URL")
    max_upload_mib: int = _limit(20, "MiB in a request's body")
    max_uploads: int = _limit(8, "requests with uploads that are received or checked at once")
    max_prompt_chars: int = _limit(4000, "characters in a prompt, or in any other text")
    max_pixels: int = _limit(1280 * 720 * 161, "pixels in a result: width x height x frames")
    max_steps: int = _limit(200, "denoising steps")
    body_timeout: float = _timeout(60, "how long a request's body may take to arrive")
    stall_timeout: float = _timeout(60, "how long ranks may show no sign of life before they are replaced")

    @property
    def max_text_bytes(self) -> int:
        """Of all a request's text. It has room for two prompts of the greatest length, with every character escaped."""
        return max(128 * 2**10, 32 * self.max_prompt_chars)
