"""`seqpar generate`: check everything, download, start the ranks, run the jobs and end."""

import contextlib
import dataclasses
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from seqpar_kernels.errors import UsageError

from .. import launch
from ..options.declarations import Request, Setup
from . import inputs
from .job import Job
from .prepare import Model, choose_ranks, locate
from .resolver import Resolver, new_seed
from .workers.coordinator import Together


def generate(setup: Setup, request: Request, prompt_path: str | None = None, perf_dump_path: str | None = None) -> None:
    """`request`, or one like it for each line of the file at `prompt_path`."""
    dump = None if perf_dump_path is None or not launch.is_first() else Path(perf_dump_path).expanduser().absolute()

    def resolve(model: Model, seed: int) -> list[Job]:
        if dump is not None:
            _check_writable(dump)
        requests = {"": request} if prompt_path is None else inputs.load_requests(prompt_path, request)
        return Resolver(model).jobs(requests, seed, writes=launch.is_first())

    if not launch.already_started():
        model = locate(setup)
        jobs = resolve(model, new_seed())
        _launch(model.fetch(jobs), jobs, dump)
        return
    _, device = choose_ranks(setup)
    with launch.joined(setup.dist_timeout, device):
        with contextlib.closing(Together(device)) as together:
            model = together.locate(setup)
            jobs = together.resolve(lambda seed: resolve(model, seed))
            model = together.fetch(lambda: model.fetch(jobs))
        _launch(model, jobs, dump)


def _check_writable(dump: Path) -> None:
    try:
        dump.parent.mkdir(parents=True, exist_ok=True)
        with dump.open("ab") if dump.exists() else tempfile.TemporaryFile(dir=dump.parent):
            pass
    except OSError as error:
        raise UsageError(f"--perf-dump-path {str(dump)!r} cannot be written: {error.strerror}") from None


def _launch(model: Model, jobs: Sequence[Job], dump: Path | None) -> None:
    first, preload = launch.is_first(), [f"{__package__}.engine"]
    try:
        launch.run(_run, (model, jobs, dump), model.ranks, model.setup.dist_timeout, preload, model.device)
    except BaseException:
        for advice in filter(None, (job.output.after_failure() for job in jobs if first)):
            print(f"seqpar: {advice}", file=sys.stderr, flush=True)
        raise


def _run(model: Model, jobs: Sequence[Job], dump: Path | None) -> None:
    from .engine import Engine

    engine = Engine(model, jobs)
    if model.setup.warmup and not jobs[0].request.from_latents:
        engine.warm_up(jobs[0])
    loading = engine.log.timings
    results = [dataclasses.asdict(engine.run(job)) | job.extent._asdict() for job in jobs]
    peak, where = engine.peak_memory(), "GPU" if model.device == "cuda" else "resident on the host"
    engine.log(f"peak memory: {peak / 1e9:.2f} GB a rank ({where})")
    if dump is not None and launch.is_first():
        report = {"device": model.device, **dict(zip(("ulysses", "ring", "cfg"), model.degrees))}
        report |= {"loading": loading, "requests": results, "peak_memory_bytes": peak}
        dump.parent.mkdir(parents=True, exist_ok=True)
        dump.write_text(json.dumps(report, indent=2, default=os.fspath) + "\n")
