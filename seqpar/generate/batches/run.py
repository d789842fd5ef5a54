"""`seqpar generate`: run a batch of jobs that is known in advance, and say at the end which of them failed."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from seqpar_kernels.errors import UsageError

from ... import launch
from ...families.base import LoadConfig, ProgressCallback, RequestFailed
from ...logs import log
from ...options.declarations import LoadOptions, Request
from ...options.spelling import OptionError, spell
from .. import inputs, settings
from ..coordinator import Coordinator
from ..job import Job
from ..prepare import choose_ranks
from ..resolver import Resolver
from ..results import Result
from ..saving import resume
from ..workers.base import Workers
from ..workers.in_process import InProcessWorkers
from ..workers.spawned import SpawnedWorkers
from . import shot_list

Outcomes = list[tuple[Job, Result | str]]
"""Each job with its result, or with the reason that it failed."""


def generate(
    options: LoadOptions,
    request: Request,
    prompt_path: str | None = None,
    perf_dump_path: str | None = None,
    resumes: bool = False,
) -> None:
    """Run `request`, or one like it for each line of the file at `prompt_path`."""
    dump = None if perf_dump_path is None or not launch.is_rank_zero() else Path(perf_dump_path).expanduser().absolute()
    batch = _Batch(request, prompt_path, dump, resumes)
    ranks, device = choose_ranks(options)
    with contextlib.ExitStack() as stack:
        if launch.already_started():
            stack.enter_context(launch.distributed_context(options.dist_timeout, device))
        kind = InProcessWorkers if ranks == 1 or launch.already_started() else SpawnedWorkers
        workers = stack.enter_context(contextlib.closing(kind(options, request, batch)))
        started = [_start(workers, job) for job in workers.jobs]
        outcomes = [(job, _outcome(workers, saving)) for job, saving in zip(workers.jobs, started)]
    _report(workers, outcomes, dump)
    _raise_for_failures(outcomes)


@dataclass(frozen=True)
class _Batch:
    request: Request
    prompt_path: str | None
    dump: Path | None
    resumes: bool

    def make_jobs(self, resolver: Resolver, seed: int) -> list[Job]:
        if self.dump is not None:
            _check_writable(self.dump)
        if self.prompt_path is None:
            return resolver.jobs([inputs.SourcedRequest(self.request)], seed)
        return resolver.jobs(shot_list.load_requests(self.prompt_path, self.request), seed)

    def select(self, config: LoadConfig, jobs: list[Job], coordinator: Coordinator) -> list[Job]:
        folder = Path(self.request.output_path).expanduser().absolute()
        return _jobs_to_run(folder, self.resumes, coordinator, config, jobs)


def _check_writable(dump: Path) -> None:
    try:
        dump.parent.mkdir(parents=True, exist_ok=True)
        with dump.open("ab") if dump.exists() else tempfile.TemporaryFile(dir=dump.parent):
            pass
    except OSError as error:
        raise OptionError("perf_dump_path", f"{str(dump)!r} cannot be written: {error.strerror}") from None


def _jobs_to_run(
    folder: Path, resumes: bool, coordinator: Coordinator, config: LoadConfig, jobs: list[Job]
) -> list[Job]:
    """Note the jobs in the resume file. With `resumes`, leave out those that are done, and reuse the drawn seeds."""
    if len(jobs) == 1 and not resumes:
        return jobs
    in_the_cache, in_the_folder = resume.paths_for(folder)
    path = in_the_folder if resumes else in_the_cache

    def find() -> list[dict[str, Any] | None]:
        keys = [hashlib.sha256(repr(settings.identity(config, job)).encode()).hexdigest()[:32] for job in jobs]
        earlier = resume.read([in_the_cache, in_the_folder]) if resumes else {}
        starts = [_starting_point(job, earlier.get(key, {})) for job, key in zip(jobs, keys)]
        resume.add_lines(path, {key: start or earlier[key] for key, start in zip(keys, starts)})
        return [start and start | {"key": key} for key, start in zip(keys, starts)]

    selected = []
    for job, start in zip(jobs, coordinator.all_gather(find() if launch.is_rank_zero() else None)[0]):
        if start is not None:
            output = dataclasses.replace(job.output, token=start["token"])
            output = dataclasses.replace(output, stem=start["stem"], overwrites=True) if start["stem"] else output
            entry = resume.ResumeEntry(path, start["key"])
            request = dataclasses.replace(job.request, seed=start["seed"])
            selected.append(dataclasses.replace(job, request=request, output=output, resume_entry=entry))
            if resumes:
                output.remove_partial_files()
    if resumes and launch.is_rank_zero():
        log.info(
            "seqpar: %s: %d of %d results are there already", spell("resume"), len(jobs) - len(selected), len(jobs)
        )
    return selected


def _starting_point(job: Job, earlier: dict[str, Any]) -> dict[str, Any] | None:
    """The fields with which the job starts, or None if it is done. `earlier` is what the resume file has for it.

    The earlier token lets the job replace its own temporary files. If it was killed just after its main file got its
    name, `stem` is that name, and it replaces that file too.
    """
    candidates = itertools.takewhile(Path.exists, job.output.candidates()) if earlier.get("digest") else ()
    own = next((path for path in candidates if resume.digest_of(path) == earlier["digest"]), None)
    if own is not None and earlier.get("is_done"):
        return None
    start = {"seed": earlier.get("seed", job.request.seed), "token": earlier.get("token", job.output.token)}
    stem = None if own is None else own.name.removesuffix(job.output.suffix)
    return start | {"stem": stem, "digest": earlier.get("digest"), "is_done": False}


def _start(workers: Workers, job: Job) -> "Future[Result] | str":
    """Returns its saving, or why the job failed. Raises if it is the only job, or if the ranks cannot be restarted."""
    workers.ensure_started()
    try:
        with _progress_bar() as progress:
            saving = workers.start(job, progress)
    except Exception as error:
        if len(workers.jobs) == 1 or not (workers.can_restart or isinstance(error, RequestFailed)):
            raise
        _warn_of_failure(error)
        return launch.describe_error(error)
    if len(workers.jobs) > 1:
        saving.add_done_callback(lambda done: _warn_of_failure(done.exception()))
    return saving


def _warn_of_failure(error: BaseException | None) -> None:
    if error is not None and launch.is_rank_zero():
        log.warning("seqpar: this request failed, and the batch goes on: %s", launch.describe_error(error))


def _outcome(workers: Workers, saving: "Future[Result] | str") -> Result | str:
    try:
        return saving if isinstance(saving, str) else workers.result(saving)
    except RequestFailed as error:
        if len(workers.jobs) == 1:
            raise
        return str(error)


@contextlib.contextmanager
def _progress_bar() -> Iterator[ProgressCallback]:
    """It appears when the denoising starts, and is closed after the last step, before the log goes on."""
    bars: list[Any] = []

    def show(done: int, steps: int) -> None:
        if not bars:
            bars.append(tqdm(total=steps, desc="denoising", disable=not launch.is_rank_zero()))
        bars[0].update(done - bars[0].n)
        if done == steps:
            bars[0].close()

    try:
        yield show
    finally:
        for bar in bars:
            bar.close()


def _report(workers: Workers, outcomes: Outcomes, dump: Path | None) -> None:
    """Log the peak of memory, and write the timings to `dump`."""
    config = workers.config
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
        "loading": workers.loading_timings,
        "requests": [_describe(job, result) for job, result in made],
        "peak_memory_bytes": peak,
    }
    dump.parent.mkdir(parents=True, exist_ok=True)
    dump.write_text(json.dumps(timings, indent=2) + "\n")


def _describe(job: Job, result: Result) -> dict[str, Any]:
    frames, height, width = result.shape
    size = {"height": height, "width": width, "frames": frames, "steps": job.size.steps}
    return {"path": str(result.path), "seed": result.seed, "timings": result.timings, **size}


def _raise_for_failures(outcomes: Outcomes) -> None:
    failures = []
    mismatches = []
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
