"""How a request ends."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..launch import JobFailed

Progress = Callable[[int, int], object]
"""Told after each step how many are done, and of how many."""


@dataclass(frozen=True)
class Result:
    path: Path
    seed: int
    timings: dict[str, float]  # seconds by stage, and their "total"


class Cancelled(Exception):
    """The request was cancelled between two steps. The model is still loaded."""


class NotWritten(JobFailed):
    """The result could not be saved. The model is still loaded."""
