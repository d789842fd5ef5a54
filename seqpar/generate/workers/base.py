"""The ranks of one replica of a model, however they were started."""

import abc
import threading
from concurrent.futures import Future

from ... import launch
from ...families.base import LoadConfig, ProgressCallback, RequestFailed
from ...logs import log
from ..job import Job
from ..results import Cancelled, MachineLost, Result
from ..writer import Writer, Writing


class Workers(abc.ABC):
    """`assign` says what the ranks are to load, and they load it in `ensure_started` or `start`."""

    can_restart = True  # whether a further job can run after the ranks have failed
    is_placed = True  # whether there is a machine for the ranks
    config: LoadConfig

    def __init__(self) -> None:
        self._writer = Writer()
        self.loading_timings: dict[str, float] = {}  # of the stages of the latest start

    def assign(self, config: LoadConfig, jobs: list[Job]) -> None:
        """`jobs` are a batch's, or the default job of a model that stays loaded. A warm-up uses the first."""
        self.config = config
        self._jobs = self._jobs_to_load_for = jobs

    def start(self, job: Job, progress: ProgressCallback, cancel: threading.Event | None = None) -> "Future[Result]":
        """Run the job, on new ranks if the earlier ones have failed. Only a model that stays loaded takes `cancel`.

        It returns once the ranks are free, while the job's files are still being written. `result` waits for those.
        If the job fails, its partial files are removed. If its latents were saved, the error says how to use them.
        """
        self.ensure_started()
        if job.requests_after is not None:
            self._jobs_to_load_for = [self._jobs[0], *self._jobs[len(self._jobs) - job.requests_after :]]
        if cancel is not None and cancel.is_set() and self.can_restart:  # under torchrun, only a step's vote cancels
            raise Cancelled("cancelled before the first step")
        self._writer.wait(leaving=1)  # if files take longer than jobs, results must not pile up in memory
        writing = Writing(self._writer, self.config, job)
        try:
            self._run(job, progress, cancel, writing)
            return writing.saved
        except BaseException as error:
            writing.abandon()
            advice = job.output.clean_up_after_failure()
            if advice is None:
                raise
            if not isinstance(error, Exception):  # Ctrl-C or SIGTERM
                log.warning("seqpar: %s", advice)
                raise
            if isinstance(error, MachineLost):
                raise
            kind = RequestFailed if isinstance(error, RequestFailed) else launch.JobFailed
            raise kind(f"{launch.describe_error(error)}\n{advice}") from error

    def result(self, saving: "Future[Result]") -> Result:
        """Wait for what `start` returned. If the files cannot be written, `RequestFailed` says where the work is."""
        return saving.result()

    def wait_for_files(self) -> None:
        self._writer.wait()

    def close(self) -> None:
        """Free the model, and finish the files of the jobs that the ranks have made."""
        try:
            self._free_the_model()
        finally:
            self.wait_for_files()

    @property
    @abc.abstractmethod
    def alive(self) -> bool:
        """Whether the ranks have been started, and have not ended."""

    def is_responsive(self) -> bool:
        return True

    @abc.abstractmethod
    def ensure_started(self) -> None:
        """If the ranks are not running, start them, and wait until they have loaded the model."""

    @abc.abstractmethod
    def _free_the_model(self) -> None: ...

    @abc.abstractmethod
    def _run(self, job: Job, progress: ProgressCallback, cancel: threading.Event | None, writing: Writing) -> None:
        """Give `writing` all that the ranks make."""
