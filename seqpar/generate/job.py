"""A job: a request that every rank can start on."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..families.base import CheckedRequest
from .inputs import SourcedRequest
from .saving.outputs import Output


@dataclass(frozen=True, kw_only=True)
class Job(CheckedRequest):
    """A checked request, with the place where its result is saved."""

    output: Output
    key: str  # a digest of all that decides its result, but a drawn seed
    model_key: str  # likewise, of the model alone: its weights, its LoRAs and its lossy options
    input_names: dict[str, list[str]] = field(default_factory=dict)  # of its input files, by option, with no folders
    drawn_seed: int | None = None  # of the request's first output, if the request gave no seed
    inherited: dict[str, Any] | None = None  # the stored settings of the latents that it decodes, if they have any
    unread: SourcedRequest | None = None  # the request as it was given, while digests stand for its inputs
    location: str = ""  # names its line in a file of requests, for messages
    shot_list: str | None = None  # the name of that file
    is_resuming: bool = False
    returns_frames: bool = False

    @property
    def seed_offset(self) -> int:
        """What the job adds to its drawn seed, as one of several outputs. With no drawn seed, it is the seed itself."""
        return (self.request.seed or 0) - (self.drawn_seed or 0)

    def finishing_from(self, latents: Path) -> "Job":
        """The same job, which only decodes the latents that an earlier attempt has left."""
        request = replace(self.request, from_latents=str(latents))
        return replace(self, request=request, output=replace(self.output, earlier_latents=latents))
