"""A loaded model on ranks that torchrun, or the user's own launcher, has started."""

import gc
import threading
from datetime import timedelta

import torch

from ...comm import distributed
from ...families.base import ProgressCallback
from ...options.declarations import LoadOptions, Request
from ..coordinator import RankCoordinator
from ..engine import Engine
from ..job import Job
from ..prepare import choose_ranks
from ..results import Cancelled, Result
from .base import Workers, cleaning_up_on_failure


class TorchrunWorkers(Workers):
    """Every rank makes one, and makes the same calls in the same order. `close` leaves torch.distributed running."""

    def __init__(self, options: LoadOptions, defaults: Request) -> None:
        _, device = choose_ranks(options)
        distributed.start(timedelta(seconds=options.dist_timeout) if options.dist_timeout else None, device=device)
        coordinator = RankCoordinator(device)
        try:
            super().__init__(options, defaults, coordinator)
            self._engine: Engine | None = Engine(self._model.config, self._model.jobs)
        except BaseException:
            coordinator.close()
            raise

    def run(self, job: Job, progress: ProgressCallback, cancel: threading.Event) -> Result:
        """An exception in one rank's `progress` cancels the job on all the ranks, and is then raised on that one."""
        errors: list[Exception] = []

        def should_cancel(done: int, steps: int) -> bool:
            try:
                progress(done, steps)
            except Exception as error:
                errors.append(error)
            return bool(errors) or cancel.is_set()

        assert self._engine is not None
        try:
            with cleaning_up_on_failure(job):
                return self._engine.run(job, should_cancel)
        except Cancelled as cancelled:
            raise (errors[0] if errors else cancelled) from None

    def close(self) -> None:
        self._coordinator.close()
        self._engine = None
        gc.collect()
        torch.cuda.empty_cache()
