"""`seqpar generate`: prepare the model, start the ranks, run a batch of jobs that is known in advance, and exit."""

import contextlib
import dataclasses
import functools
import gc
import hashlib
import itertools
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from seqpar_kernels.errors import UsageError

from .. import launch
from ..families.base import LoadConfig, RequestFailed
from ..options.declarations import LoadOptions, Request
from ..options.spelling import OptionError, spell
from . import inputs, resume, settings
from .coordinator import Coordinator, RankCoordinator
from .engine import Engine, start_ranks
from .job import Job
from .prepare import choose_ranks, prepare
from .resolver import Resolver


def generate(
    options: LoadOptions,
    request: Request,
    prompt_path: str | None = None,
    perf_dump_path: str | None = None,
    resumes: bool = False,
) -> None:
    """Run `request`, or one like it for each line of the file at `prompt_path`."""
    dump = None if perf_dump_path is None or not launch.is_rank_zero() else Path(perf_dump_path).expanduser().absolute()

    def make_jobs(resolver: Resolver, seed: int) -> list[Job]:
        if dump is not None:
            _check_writable(dump)
        lines = [inputs.SourcedRequest(request)] if prompt_path is None else inputs.load_requests(prompt_path, request)
        return resolver.jobs(lines, seed)

    with contextlib.ExitStack() as stack:
        coordinator = Coordinator()
        if launch.already_started():
            _, device = choose_ranks(options)
            stack.enter_context(launch.distributed_context(options.dist_timeout, device))
            coordinator = RankCoordinator(device)
        with contextlib.closing(coordinator):
            folder = Path(request.output_path).expanduser().absolute()
            select = functools.partial(_jobs_to_run, folder, resumes, coordinator)
            model = prepare(options, make_jobs, stays_loaded=False, coordinator=coordinator, select=select)
        reports = _run_all(model.config, model.jobs)
    if dump is not None and reports:
        _write_timings(dump, model.config, reports)
    _raise_for_failures(model.jobs, [report for report in reports if "job" in report])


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
    paths = resume.paths_for(folder)

    def find() -> list[dict[str, Any] | None]:
        keys = [hashlib.sha256(repr(settings.identity(config, job)).encode()).hexdigest()[:32] for job in jobs]
        earlier = resume.read(paths) if resumes else {}
        starts = [_starting_point(job, earlier.get(key, {})) for job, key in zip(jobs, keys)]
        resume.add_lines(paths[resumes], {key: start or earlier[key] for key, start in zip(keys, starts)})
        return [start and start | {"key": key} for key, start in zip(keys, starts)]

    selected = []
    for job, start in zip(jobs, coordinator.all_gather(find() if launch.is_rank_zero() else None)[0]):
        if start is not None:
            output = dataclasses.replace(job.output, token=start["token"])
            output = dataclasses.replace(output, stem=start["stem"], overwrites=True) if start["stem"] else output
            entry = resume.ResumeEntry(paths[resumes], start["key"])
            request = dataclasses.replace(job.request, seed=start["seed"])
            selected.append(dataclasses.replace(job, request=request, output=output, resume_entry=entry))
            if resumes:
                output.remove_partial_files()
    if resumes and launch.is_rank_zero():
        print(
            f"seqpar: {spell('resume')}: {len(jobs) - len(selected)} of {len(jobs)} results are there already",
            flush=True,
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


def _run_all(config: LoadConfig, jobs: Sequence[Job]) -> list[dict[str, Any]]:
    """Returns the ranks' reports. If they die in one job of several, they are started again for the jobs after it."""
    reports: list[dict[str, Any]] = []
    first = 0
    while first < len(jobs):
        with tempfile.NamedTemporaryFile("r", prefix="seqpar-") as file:
            try:
                start_ranks(_run_on_rank, config, jobs[first:], first, Path(file.name), launch.already_started())
                return reports + list(map(json.loads, file))
            except BaseException as error:
                reports += (new := list(map(json.loads, file)))
                first += sum("job" in report for report in new)
                if not new or len(jobs) == 1 or launch.already_started() or not isinstance(error, Exception):
                    _clean_up(jobs[first:])
                    raise
                reports += [{"job": first, "error": launch.describe_error(error)}] if first < len(jobs) else []
        first += 1
        gc.collect()  # a single rank runs in this process, and the error held its model
    return reports


def _run_on_rank(config: LoadConfig, jobs: Sequence[Job], first: int, path: Path, is_own_path: bool) -> None:
    """Adds a line of JSON to `path` after loading and after each job. Of spawned ranks, only rank 0 writes it."""

    def report(**fields: Any) -> None:
        if is_own_path or launch.is_rank_zero():
            with path.open("a") as file:
                print(json.dumps(fields), file=file)

    engine = Engine(config, jobs)
    report(loading=engine.log.timings)
    for index, job in enumerate(jobs, first):
        try:
            result = engine.run(job)
        except RequestFailed as error:
            if first == 0 and len(jobs) == 1:
                raise
            engine.log(f"this request failed, and the batch goes on: {error}")
            report(job=index, error=str(error))
            continue
        size = job.size._asdict() | dict(zip(("frames", "height", "width"), result.shape))
        made = {"path": str(result.path), "seed": result.seed, "timings": result.timings} | size
        report(job=index, made=made, mismatch=result.mismatch)
    peak, where = engine.peak_memory(), "GPU" if config.device == "cuda" else "resident on the host"
    engine.log(f"peak memory: {peak / 1e9:.2f} GB a rank ({where})")
    report(peak_memory_bytes=peak)


def _clean_up(failed: Sequence[Job]) -> None:
    for advice in filter(None, (job.output.clean_up_after_failure() for job in failed if launch.is_rank_zero())):
        print(f"seqpar: {advice}", file=sys.stderr, flush=True)


def _write_timings(dump: Path, config: LoadConfig, reports: list[dict[str, Any]]) -> None:
    timings = {"device": config.device, **dict(zip(("ulysses", "ring", "cfg"), config.degrees))}
    timings |= {
        "loading": reports[0]["loading"],
        "requests": [report["made"] for report in reports if "made" in report],
    }
    timings["peak_memory_bytes"] = reports[-1].get("peak_memory_bytes")
    dump.parent.mkdir(parents=True, exist_ok=True)
    dump.write_text(json.dumps(timings, indent=2) + "\n")


def _raise_for_failures(jobs: Sequence[Job], reports: list[dict[str, Any]]) -> None:
    failed = {report["job"]: report["error"] for report in reports if "error" in report}
    mismatches = [jobs[report["job"]].location + report["mismatch"] for report in reports if report.get("mismatch")]
    if failed:
        _clean_up([jobs[index] for index in failed])
        lines = [
            f"{jobs[n].location or f'{jobs[n].output.target.name}: '}{x.splitlines()[0]}" for n, x in failed.items()
        ]
        heading = f"{len(failed)} of {len(jobs)} requests failed, and the others were made:"
        raise launch.JobFailed("\n  ".join([heading, *lines, *mismatches]))
    if mismatches:
        raise UsageError("; ".join(mismatches))
