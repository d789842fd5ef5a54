"""A model that stays loaded: on ranks of its own, or on those that torchrun has started."""

import contextlib
import gc
import threading
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch

from seqpar_kernels.errors import UsageError

from ... import launch
from ...comm import distributed
from ...options.declarations import Request, Setup
from ..job import Job
from ..prepare import choose_ranks, locate
from ..resolver import Resolver
from ..results import Cancelled, Progress, Result
from .coordinator import Together
from .process_group import Ranks


class OnOwnRanks:
    """`defaults` are for every request. `close` may come from any thread."""

    def __init__(self, setup: Setup, defaults: Request) -> None:
        model = locate(setup)
        self.defaults, self._resolver = defaults, Resolver(model)
        self.rules, sample = self._resolver.rules, self._resolver.sample(defaults)
        self._model, self._warm_up = model.fetch([sample], stays=True), sample if setup.warmup else None
        self._lock, self._closed = threading.Lock(), False
        self._ranks: Ranks | None = None
        self.start()

    @property
    def alive(self) -> bool:
        return self._ranks is not None and self._ranks.alive

    def start(self) -> Ranks:
        """The ranks, started again if they have ended."""
        with self._lock:
            if self._closed:
                raise UsageError("this model has been closed")
            if self._ranks is not None:
                if self._ranks.alive:
                    return self._ranks
                self._ranks.stop()
            self._ranks = ranks = Ranks(self._model, self._warm_up)
        ranks.wait_until_loaded()
        return ranks

    def resolve(self, values: Mapping[str, Any]) -> Job:
        job = self._resolver.job(self.defaults.updated(values))
        self._model.check_fits(job)
        return job

    def run(self, job: Job, progress: Progress, cancel: threading.Event) -> Result:
        ranks = self.start()
        if cancel.is_set():
            raise Cancelled("cancelled before the first step")
        with _saying_what_is_kept(job):
            return ranks.run(job, progress, cancel)

    def close(self) -> None:
        with self._lock:
            self._closed, ranks, self._ranks = True, self._ranks, None
        if ranks is not None:
            ranks.stop()


class OnJoinedRanks:
    """Every rank makes one, and asks it for the same things in the same order. torch.distributed outlives it."""

    def __init__(self, setup: Setup, defaults: Request) -> None:
        from ..engine import Engine

        _, device = choose_ranks(setup)
        distributed.start(timedelta(seconds=setup.dist_timeout) if setup.dist_timeout else None, device=device)
        self._defaults, self._together = defaults, Together(device)
        try:
            located = self._together.locate(setup)
            self._resolver = self._together.each(lambda: Resolver(located))
            (sample,) = self._together.resolve(lambda seed: [self._resolver.sample(defaults.updated({"seed": seed}))])
            self._model = self._together.fetch(lambda: located.fetch([sample], stays=True))
            self._engine: Engine | None = Engine(self._model)
            if setup.warmup:
                self._engine.warm_up(sample)
        except BaseException:
            self._together.close()
            raise

    def resolve(self, values: Mapping[str, Any]) -> Job:
        def resolve(seed: int) -> list[Job]:
            jobs = self._resolver.jobs({"": self._defaults.updated(values)}, seed, writes=launch.is_first())
            self._model.check_fits(jobs[0])
            return jobs

        return self._together.resolve(resolve)[0]

    def run(self, job: Job, progress: Progress, cancel: threading.Event) -> Result:
        """An error in one rank's `progress` cancels the job on all."""
        errors: list[Exception] = []

        def watch(done: int, steps: int) -> bool:
            try:
                progress(done, steps)
            except Exception as error:
                errors.append(error)
            return bool(errors) or cancel.is_set()

        assert self._engine is not None
        try:
            with _saying_what_is_kept(job):
                return self._engine.run(job, watch)
        except Cancelled as cancelled:
            raise (errors[0] if errors else cancelled) from None

    def close(self) -> None:
        self._together.close()
        self._engine = None
        gc.collect()
        torch.cuda.empty_cache()


@contextlib.contextmanager
def _saying_what_is_kept(job: Job) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if (advice := job.output.after_failure()) is not None and isinstance(error, Exception):
            raise launch.JobFailed(f"{error}\n{advice}") from error
        raise
