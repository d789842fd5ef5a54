"""The ranks of one model, however they were started. `generate`, `Generator` and `serve` are loops over them."""

import abc
import dataclasses
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from ... import launch
from ...families.base import LoadConfig, ProgressCallback, RequestFailed
from ...logs import log
from ...options.declarations import LoadOptions, Request
from ..coordinator import Coordinator
from ..job import Job
from ..prepare import Batch, prepare
from ..results import Cancelled, Result
from ..writer import Writer, Writing


class Workers(abc.ABC):
    """The constructor checks the options and downloads the model. The ranks load it in `ensure_started` or `start`.

    With a `batch`, all of `jobs` are run, in order, and each component is freed after its last use. Without one, the
    model stays loaded for any request, `defaults` apply to each, and `jobs` holds only the job that they describe.
    """

    can_restart = True  # whether a further job can run after the ranks have failed

    def __init__(self, options: LoadOptions, defaults: Request, coordinator: Coordinator, batch: Batch | None) -> None:
        self.defaults = defaults
        self._coordinator = coordinator
        self._writer = Writer()
        try:
            self._model = prepare(options, defaults, coordinator, batch, self._start_early)
        except BaseException:
            self.close()
            raise
        self.config = self._model.config
        self.checker = self._model.resolver.checker
        self.jobs = self._model.jobs
        self._jobs_to_load_for = self.jobs
        self.loading_timings: dict[str, float] = {}  # of the stages of the latest start

    def resolve(self, values: Mapping[str, Any], **uploads: Any) -> list[Job]:
        """The jobs for a request with these options, one for each output. A bad request raises ValueError.

        `uploads` are input options that hold an `Upload` in place of each path.
        """
        return self._model.resolve(
            lambda: dataclasses.replace(self.defaults.updated(values), **uploads), self._coordinator
        )

    def check_loras(self, values: Mapping[str, Any]) -> None:
        """Check and download the LoRAs that these options name, ahead of any request for them."""
        self._model.resolver.default_job(self.defaults.updated(values), seed=0)

    def start(self, job: Job, progress: ProgressCallback, cancel: threading.Event | None = None) -> "Future[Result]":
        """Run the job, on new ranks if the earlier ones have failed. Only a model that stays loaded takes `cancel`.

        It returns once the ranks are free, while the job's files are still being written. `result` waits for those.
        If the job fails, its partial files are removed. If its latents were saved, the error says how to use them.
        """
        self.ensure_started()
        if job.requests_after is not None:
            self._jobs_to_load_for = self.jobs[len(self.jobs) - job.requests_after :]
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

    @abc.abstractmethod
    def ensure_started(self) -> None:
        """If the ranks are not running, start them, and wait until they have loaded the model."""

    @abc.abstractmethod
    def _free_the_model(self) -> None: ...

    def _start_early(self, config: LoadConfig) -> None:  # noqa: B027 (it is optional)
        """Begin any part of the start that can go on while the weights are checked and downloaded."""

    @abc.abstractmethod
    def _run(self, job: Job, progress: ProgressCallback, cancel: threading.Event | None, writing: Writing) -> None:
        """Give `writing` all that the ranks make."""
