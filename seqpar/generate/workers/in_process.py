"""A model whose rank is this process: one that torchrun or the user's own launcher started, or the only rank."""

import gc
import threading
from concurrent.futures import Future

import torch

from ... import launch
from ...comm import Comm
from ...families.base import ProgressCallback, RequestFailed
from ..coordinator import Coordinator
from ..engine import Engine
from ..job import Job
from ..results import Cancelled, Result
from ..writer import Writing
from .base import Workers


class InProcessWorkers(Workers):
    """Under torchrun every rank makes one, and makes the same calls in the same order."""

    def __init__(self, coordinator: Coordinator) -> None:
        super().__init__()
        self.can_restart = not launch.already_started()
        self._coordinator = coordinator
        self._engine: Engine | None = None

    @property
    def alive(self) -> bool:
        return self._engine is not None

    @property
    def ranks(self) -> Comm:
        """Those of this replica, once they have started."""
        assert self._engine is not None
        return self._engine.ranks

    def ensure_started(self) -> None:
        if self._engine is None:
            if self.loading_timings:
                gc.collect()  # the traceback of the failure held the earlier model
            self._engine = Engine(self.config, self._jobs_to_load_for)
            self.loading_timings = self._engine.log.timings

    def result(self, saving: "Future[Result]") -> Result:
        """Rank 0 writes the files, and tells the other ranks how that went."""
        if not launch.already_started():
            return saving.result()
        if launch.is_rank_zero():
            error = saving.exception()
            self._coordinator.all_gather({"error": str(error)} if error else saving.result().as_json())
            return saving.result()
        outcome = self._coordinator.all_gather(None)[0]
        if "error" in outcome:
            raise RequestFailed(outcome["error"])
        return Result.from_json(outcome)

    def _free_the_model(self) -> None:
        """torch.distributed is left running."""
        if self._engine is not None:
            self._engine = None
            gc.collect()
            torch.cuda.empty_cache()

    def _run(self, job: Job, progress: ProgressCallback, cancel: threading.Event | None, writing: Writing) -> None:
        """An exception in one rank's `progress` cancels the job on all the ranks, and is then raised on that one."""
        errors: list[Exception] = []

        def should_cancel(done: int, steps: int) -> bool:
            try:
                progress(done, steps)
            except Exception as error:
                errors.append(error)
            return bool(errors) or (cancel is not None and cancel.is_set())

        assert self._engine is not None
        try:
            writing.finish(self._engine.run(job, should_cancel, writing))
        except Cancelled as cancelled:
            raise (errors[0] if errors else cancelled) from None
        except Exception as error:
            if self.can_restart and not isinstance(error, RequestFailed):  # the model's state is unknown
                self._engine = None
            raise
