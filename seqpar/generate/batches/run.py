"""`seqpar generate`: run a batch of jobs that is known in advance, and say at the end which of them failed."""

import contextlib
import dataclasses
from dataclasses import dataclass, field
from pathlib import Path

from ... import launch
from ...families.base import LoadConfig
from ...options.declarations import LoadOptions, Request
from ..coordinator import Coordinator
from ..inputs import SourcedRequest
from ..job import Job
from ..prepare import choose_ranks
from ..resolver import Resolver
from ..workers.replicas import Replicas
from . import report, resume, running, shot_list


def generate(
    options: LoadOptions,
    request: Request,
    prompt_path: str | None = None,
    perf_dump_path: str | None = None,
    resumes: bool = False,
) -> None:
    """Run `request`, or one like it for each line of the file at `prompt_path`."""
    dump = None if perf_dump_path is None or not launch.is_rank_zero() else Path(perf_dump_path).expanduser().absolute()
    _, device = choose_ranks(options)
    with contextlib.ExitStack() as stack:
        if launch.already_started():
            stack.enter_context(launch.distributed_context(options.dist_timeout, device))
        batch = _Batch(request, prompt_path, dump, resumes, stack.enter_context(contextlib.ExitStack()))
        replicas = stack.enter_context(contextlib.closing(Replicas(options, request, batch)))
        outcomes = list(zip(replicas.jobs, running.run_all(replicas)))
    report.report(replicas, outcomes, dump)
    report.raise_for_failures(outcomes, batch.blocked)


@dataclass
class _Batch:
    request: Request
    prompt_path: str | None
    dump: Path | None
    resumes: bool
    claims: contextlib.ExitStack  # which are held until the batch has ended
    blocked: list[tuple[Job, str]] = field(default_factory=list)

    def make_jobs(self, resolver: Resolver, seed: int) -> list[Job]:
        if self.dump is not None:
            report.check_writable(self.dump)
        if self.prompt_path is None:
            return resolver.jobs([SourcedRequest(self.request)], seed)
        jobs = resolver.jobs(shot_list.load_requests(self.prompt_path, self.request), seed)
        return [dataclasses.replace(job, shot_list=Path(self.prompt_path).name) for job in jobs]

    def select(self, config: LoadConfig, jobs: list[Job], coordinator: Coordinator) -> list[Job]:
        if not self.resumes:
            return jobs
        if coordinator.rank == 0:
            self.claims.enter_context(resume.claimed(jobs))
        root = Path(self.request.output_path).expanduser().absolute()
        jobs, self.blocked = resume.select(config, jobs, root, coordinator)
        return jobs
