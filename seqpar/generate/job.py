"""A job: a request that every rank can start on."""

from dataclasses import dataclass, field

from ..families.base import CheckedRequest
from .saving.outputs import Output
from .saving.resume import ResumeEntry


@dataclass(frozen=True, kw_only=True)
class Job(CheckedRequest):
    """A checked request, with the place where its result is saved."""

    output: Output
    input_names: dict[str, list[str]] = field(default_factory=dict)  # of its input files, by option, with no folders
    has_drawn_seed: bool = False
    location: str = ""  # names its line in a file of requests, for messages
    returns_frames: bool = False
    resume_entry: ResumeEntry | None = None
