"""Say at the end of a batch how it went."""

import json
import tempfile
from pathlib import Path
from typing import Any

from seqpar_kernels.errors import UsageError

from ... import launch
from ...logs import log
from ...options.spelling import OptionError
from ..job import Job
from ..results import Result
from ..workers.replicas import Replicas

Outcomes = list[tuple[Job, Result | str]]
"""Each job with its result, or with the reason that it failed."""


def check_writable(dump: Path) -> None:
    try:
        dump.parent.mkdir(parents=True, exist_ok=True)
        with dump.open("ab") if dump.exists() else tempfile.TemporaryFile(dir=dump.parent):
            pass
    except OSError as error:
        raise OptionError("perf_dump_path", f"{str(dump)!r} cannot be written: {error.strerror}") from None


def report(replicas: Replicas, outcomes: Outcomes, dump: Path | None) -> None:
    """Log the peak of memory, and write the timings to `dump`."""
    config = replicas.config
    made = [(job, result) for job, result in outcomes if isinstance(result, Result)]
    peak = max((result.peak_memory_bytes for _, result in made), default=None)
    if peak is not None and launch.is_rank_zero():
        where = "GPU" if config.device == "cuda" else "resident on the host"
        log.info("seqpar: peak memory: %.2f GB a rank (%s)", peak / 1e9, where)
    if dump is None or not outcomes:
        return
    timings = {
        "device": config.device,
        **dict(zip(("ulysses", "ring", "cfg"), config.degrees)),
        "dp": config.replicas,
        "loading": replicas.workers[0].loading_timings,
        "requests": [_describe(job, result) for job, result in made],
        "peak_memory_bytes": peak,
    }
    dump.parent.mkdir(parents=True, exist_ok=True)
    dump.write_text(json.dumps(timings, indent=2) + "\n")


def _describe(job: Job, result: Result) -> dict[str, Any]:
    frames, height, width = result.shape
    size = {"height": height, "width": width, "frames": frames, "steps": job.size.steps}
    return {"path": str(result.path), "seed": result.seed, "timings": result.timings, **size}


def raise_for_failures(outcomes: Outcomes, blocked: list[tuple[Job, str]]) -> None:
    """`blocked` are the jobs that were not run, since they would have replaced a file that is not theirs."""
    failures = []
    mismatches = [job.location + reason for job, reason in blocked]
    for job, outcome in outcomes:
        if isinstance(outcome, str):
            failures.append((job.location or f"{job.output.target.name}: ") + outcome.partition("\n")[0])
        elif outcome.mismatch is not None:
            mismatches.append(job.location + outcome.mismatch)
    if failures:
        heading = f"{len(failures)} of {len(outcomes)} requests failed, and the others were made:"
        raise launch.JobFailed("\n  ".join([heading, *failures, *mismatches]))
    if mismatches:
        raise UsageError("; ".join(mismatches))
