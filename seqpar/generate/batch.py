"""`seqpar generate`: prepare the model, start the ranks, run a batch of jobs that is known in advance, and exit."""

import contextlib
import dataclasses
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .. import launch
from ..families.base import LoadConfig
from ..options.declarations import LoadOptions, Request
from ..options.spelling import OptionError
from . import inputs
from .coordinator import Coordinator, RankCoordinator
from .engine import Engine, start_ranks
from .job import Job
from .prepare import choose_ranks, prepare
from .resolver import Resolver


def generate(
    options: LoadOptions, request: Request, prompt_path: str | None = None, perf_dump_path: str | None = None
) -> None:
    """Run `request`, or one like it for each line of the file at `prompt_path`."""
    dump = None if perf_dump_path is None or not launch.is_rank_zero() else Path(perf_dump_path).expanduser().absolute()

    def make_jobs(resolver: Resolver, seed: int) -> list[Job]:
        if dump is not None:
            _check_writable(dump)
        if prompt_path is None:
            return [resolver.job(request, seed)]
        return resolver.jobs(inputs.load_requests(prompt_path, request), seed)

    with contextlib.ExitStack() as stack:
        coordinator = Coordinator()
        if launch.already_started():
            _, device = choose_ranks(options)
            stack.enter_context(launch.distributed_context(options.dist_timeout, device))
            coordinator = RankCoordinator(device)
        with contextlib.closing(coordinator):
            model = prepare(options, make_jobs, stays_loaded=False, coordinator=coordinator)
        saved_here = model.jobs if launch.is_rank_zero() else []
        try:
            start_ranks(_run_on_rank, model.config, model.jobs, dump)
        except BaseException:
            for advice in filter(None, (job.output.clean_up_after_failure() for job in saved_here)):
                print(f"seqpar: {advice}", file=sys.stderr, flush=True)
            raise


def _check_writable(dump: Path) -> None:
    try:
        dump.parent.mkdir(parents=True, exist_ok=True)
        with dump.open("ab") if dump.exists() else tempfile.TemporaryFile(dir=dump.parent):
            pass
    except OSError as error:
        raise OptionError("perf_dump_path", f"{str(dump)!r} cannot be written: {error.strerror}") from None


def _run_on_rank(config: LoadConfig, jobs: Sequence[Job], dump: Path | None) -> None:
    engine = Engine(config, jobs)
    loading = engine.log.timings
    results = [dataclasses.asdict(engine.run(job)) | job.size._asdict() for job in jobs]
    peak, where = engine.peak_memory(), "GPU" if config.device == "cuda" else "resident on the host"
    engine.log(f"peak memory: {peak / 1e9:.2f} GB a rank ({where})")
    if dump is not None and launch.is_rank_zero():
        report = {"device": config.device, **dict(zip(("ulysses", "ring", "cfg"), config.degrees))}
        report |= {"loading": loading, "requests": results, "peak_memory_bytes": peak}
        dump.parent.mkdir(parents=True, exist_ok=True)
        dump.write_text(json.dumps(report, indent=2, default=os.fspath) + "\n")
