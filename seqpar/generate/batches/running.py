"""Give a batch's jobs to the replicas, in one of three ways: in turn, through a queue, or under torchrun."""

import concurrent.futures
import contextlib
import functools
import itertools
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from tqdm.auto import tqdm

from seqpar_kernels.errors import UsageError

from ... import launch
from ...comm.agreement import all_gather_json, require_agreement
from ...families.base import ProgressCallback, RequestFailed
from ...logs import log
from ..coordinator import RankCoordinator
from ..job import Job
from ..results import Result
from ..workers.base import Workers
from ..workers.in_process import InProcessWorkers
from ..workers.queue import QueueEntry, ReplicaQueue
from ..workers.replicas import Replicas
from .read_ahead import ReadAhead

Started = Future[Result] | str
"""The saving of a job that the ranks have made, or the reason that it failed."""


def run_all(replicas: Replicas) -> list[Result | str]:
    """Each job's result, or the reason that it failed. If there is only one job, its failure is raised."""
    if not replicas.jobs:
        return []
    with contextlib.closing(ReadAhead(replicas.resolver, replicas.jobs)) as reader:
        if replicas.needs_queue:
            return _through_a_queue(replicas, reader)
        if isinstance(replicas.coordinator, RankCoordinator):
            return _under_a_launcher(replicas, replicas.coordinator, reader)
        return _in_turn(replicas, reader)


def _in_turn(replicas: Replicas, reader: ReadAhead) -> list[Result | str]:
    is_alone = len(replicas.jobs) == 1
    started: list[Started] = []
    for index in range(len(replicas.jobs)):
        try:
            job = reader.job(index)
        except UsageError as error:
            started.append(_failed(error))
            continue
        started.append(_start(replicas.workers[0], job, is_alone))
        del job  # so that its inputs are freed before the next ones are checked
    return [_outcome(each, is_alone) for each in started]


def _under_a_launcher(replicas: Replicas, coordinator: RankCoordinator, reader: ReadAhead) -> list[Result | str]:
    """The first rank of each replica takes the next job's number from the job's store, and saves that job's result."""
    (workers,), count = replicas.workers, len(replicas.jobs)
    assert isinstance(workers, InProcessWorkers)
    next_number = coordinator.counter() if replicas.config.replicas > 1 else itertools.count().__next__
    workers.ensure_started()
    ranks = workers.ranks
    started: dict[int, Started] = {}
    while (index := all_gather_json(ranks, next_number() if ranks.rank == 0 else None)[0]) < count:
        read: list[Job] = []
        try:
            require_agreement(ranks, "seqpar generate", functools.partial(_read_into, read, reader, index))
        except UsageError as error:
            started[index] = _failed(error)
            continue
        started[index] = _start(workers, read.pop(), is_alone=count == 1)
    own = {index: _outcome(each, is_alone=False) for index, each in started.items()} if ranks.rank == 0 else {}
    as_json = [(index, x if isinstance(x, str) else x.as_json()) for index, x in own.items()]
    every = dict(itertools.chain(*coordinator.all_gather(as_json)))
    if count == 1 and isinstance(every[0], str):
        raise RequestFailed(every[0])
    return [x if isinstance(x := every[index], str) else Result.from_json(x) for index in range(count)]


def _read_into(jobs: list[Job], reader: ReadAhead, index: int) -> tuple[dict[str, object], list[int]]:
    """As a rank's report, so that if one rank cannot read a file, all of them go on to the next job."""
    jobs.append(reader.job(index))
    return {}, []


def _through_a_queue(replicas: Replicas, reader: ReadAhead) -> list[Result | str]:
    jobs = replicas.jobs
    entries = [QueueEntry(job.output.target.name, functools.partial(reader.job, n)) for n, job in enumerate(jobs)]
    with contextlib.closing(ReplicaQueue(replicas.workers)) as queue:
        queue.wait_until_started(replicas.expected)
        queue.add(entries)
        pending = {entry.outcome for entry in entries}
        with tqdm(total=len(jobs), desc="results") as bar:
            while pending:
                queue.check_replicas()
                done, pending = concurrent.futures.wait(pending, 1, concurrent.futures.FIRST_COMPLETED)
                bar.update(len(done))
                for outcome in done if len(jobs) > 1 else ():
                    _warn_of_failure(outcome.exception())
    return [_outcome(entry.outcome, is_alone=len(jobs) == 1) for entry in entries]


def _start(workers: Workers, job: Job, is_alone: bool) -> Started:
    """Raises if it is the batch's only job, or if the ranks cannot be started again."""
    workers.ensure_started()
    try:
        with _progress_bar() as progress:
            saving = workers.start(job, progress)
    except Exception as error:
        if is_alone or not (workers.can_restart or isinstance(error, RequestFailed)):
            raise
        return _failed(error)
    if not is_alone:
        saving.add_done_callback(lambda done: _warn_of_failure(done.exception()))
    return saving


def _failed(error: Exception) -> str:
    _warn_of_failure(error)
    return launch.describe_error(error)


def _warn_of_failure(error: BaseException | None) -> None:
    if error is not None and launch.is_rank_zero():
        log.warning("seqpar: this request failed, and the batch goes on: %s", launch.describe_error(error))


def _outcome(started: Started, is_alone: bool) -> Result | str:
    try:
        return started if isinstance(started, str) else started.result()
    except Exception as error:
        if is_alone:
            raise
        return launch.describe_error(error)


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
