"""The ways in which a request can end."""

from dataclasses import dataclass
from pathlib import Path

from ..launch import JobFailed


@dataclass(frozen=True)
class Result:
    path: Path
    seed: int
    timings: dict[str, float]  # the seconds of each stage, and their "total"


class Cancelled(Exception):
    """The request was cancelled between two steps. The model is still loaded."""


class SaveFailed(JobFailed):
    """The result could not be saved. The model is still loaded."""
