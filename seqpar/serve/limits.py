"""How much a server takes. Each field is a flag of `seqpar serve`, with its help."""

from dataclasses import dataclass, field

MAX_IMAGES_A_REQUEST = 10
IMAGES_KEPT = 256  # those handed out by URL; the oldest make room


@dataclass(frozen=True)
class Limits:
    max_queued: int = field(default=32, metadata={"help": "jobs that wait, beside the one that runs"})
    max_kept: int = field(default=1000, metadata={"help": "video jobs on disk; at the limit, clients must delete some"})
    max_upload_mib: int = field(default=20, metadata={"help": "a request's body"})
    max_prompt_chars: int = field(default=4000, metadata={"help": "a prompt, or any other text"})
    max_pixels: int = field(default=1280 * 720 * 161, metadata={"help": "width x height x frames"})
    max_steps: int = field(default=200, metadata={"help": "denoising steps"})
