"""A job: a request that every rank can start on."""

from dataclasses import dataclass

from ..families.base import CheckedRequest
from .outputs import Output


@dataclass(frozen=True)
class Job(CheckedRequest):
    """A checked request, with the place where its result is saved."""

    output: Output
