"""What `Generator` and the server need of a model that stays loaded, however its ranks were started."""

import abc
import contextlib
import dataclasses
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from ... import launch
from ...families.base import ProgressCallback, RequestFailed
from ...options.declarations import LoadOptions, Request
from ..coordinator import Coordinator
from ..job import Job
from ..prepare import prepare
from ..results import Result


class Workers(abc.ABC):
    """The ranks of a loaded model. `defaults` apply to every request."""

    def __init__(self, options: LoadOptions, defaults: Request, coordinator: Coordinator) -> None:
        self.defaults, self._coordinator = defaults, coordinator
        self._model = prepare(options, lambda resolver, seed: [resolver.default_job(defaults, seed)], True, coordinator)
        self.checker, self.default_job = self._model.resolver.checker, self._model.jobs[0]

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

    @abc.abstractmethod
    def run(self, job: Job, progress: ProgressCallback, cancel: threading.Event) -> Result: ...

    @abc.abstractmethod
    def close(self) -> None:
        """Free the model."""


@contextlib.contextmanager
def cleaning_up_on_failure(job: Job) -> Iterator[None]:
    """If the job fails, remove its partial files. If its latents were saved, the error then says how to use them."""
    try:
        yield
    except BaseException as error:
        if (advice := job.output.clean_up_after_failure()) is not None and isinstance(error, Exception):
            raise (RequestFailed if isinstance(error, RequestFailed) else launch.JobFailed)(
                f"{error}\n{advice}"
            ) from error
        raise
