"""Turn requests into jobs. Whatever can be refused is refused here, before any rank starts on it."""

import collections
import dataclasses
import functools
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from seqpar_kernels.errors import UsageError

from ..families.base import CheckedRequest, LoadConfig
from ..families.generic import preparing
from ..options.declarations import INPUT_OPTIONS, Request
from ..weights.files import check_disk_space
from ..weights.loras import lists
from . import inputs, settings
from .inputs import SourcedRequest
from .job import Job
from .saving.outputs import Output

LoadInput = Callable[[Any, str, str], Any]


def new_seed() -> int:
    return secrets.randbelow(2**31)


class Resolver:
    """`seed`, in each method, is for the requests that have none."""

    def __init__(self, config: LoadConfig, saves_results: bool) -> None:
        """`saves_results` is whether this process, or the ranks that it starts, will write the files."""
        self._config = config
        self._saves_results = saves_results
        self.checker = preparing.request_checker(config)
        self._check_loras = functools.lru_cache(64)(self._check_and_fetch_loras)

    def job(self, request: Request, seed: int) -> Job:
        return self.jobs([SourcedRequest(request)], seed)[0]

    def jobs(self, requests: Sequence[SourcedRequest], seed: int) -> list[Job]:
        """One job for each output. If there are several, those that have no name of their own are numbered."""
        read_once = functools.cache(inputs.load_input)  # a URL or a pipe should be read only once

        def load(source: Any, kind: str, option: str) -> Any:
            return (read_once if isinstance(source, str) else inputs.load_input)(source, kind, option)

        names = [(x.request.output_path, x.request.output_file_name) for x in requests for _ in _offsets(x.request)]
        uses = collections.Counter(names)
        jobs = list[Job]()
        folders = set[Path]()
        for each in requests:
            with each.errors_located():
                checked = self._check(each.request, seed, load, self.checker.check)
                for offset in _offsets(each.request):
                    name = names[len(jobs)]
                    is_numbered = len(names) > 1 and (name[1] is None or uses[name] > 1)
                    jobs.append(job := _job(each, checked, offset, len(jobs) + 1 if is_numbered else None))
                    if self._saves_results and job.output.folder not in folders:
                        job.output.check_writable()
                        folders.add(job.output.folder)
                    job.output.check_replaceable()
        for target, count in collections.Counter(job.output.target for job in jobs if job.output.overwrites).items():
            if count > 1:
                raise UsageError(f"two of the requests would both be saved as {target}")
        return jobs

    def default_job(self, defaults: Request, seed: int) -> Job:
        """A job that adds as little as it can to `defaults`. It serves to check them, to plan memory and to warm up."""
        checked = self._check(defaults, seed, inputs.load_input, self.checker.check_defaults)
        return _job(SourcedRequest(defaults), checked, 0, None)

    def _check(
        self, request: Request, seed: int, load: LoadInput, check: Callable[[Request], CheckedRequest]
    ) -> CheckedRequest:
        checked = check(dataclasses.replace(with_inputs(request, seed, load), num_outputs_per_prompt=None))
        config = self._config
        if (own := config.loras.of_request(request, config.options, config.checkpoint)) is None:
            return checked
        lora_bytes = self._check_loras(tuple(config.loras.unmerged(own).items()))
        return dataclasses.replace(checked, loras=own, lora_bytes=lora_bytes)

    def _check_and_fetch_loras(self, loras: tuple[tuple[str, tuple[lists.Lora, ...]], ...]) -> int:
        from ..weights import denoisers

        size = denoisers.check_loras(self._config.checkpoint, dict(loras))
        files = lists.files_of(dict(loras))
        check_disk_space(files)
        for each in files:
            lists.fetch(each)
        return size


def _offsets(request: Request) -> range:
    """What each of the request's outputs adds to its seed."""
    return range(request.num_outputs_per_prompt or 1)


def _job(given: SourcedRequest, checked: CheckedRequest, seed_offset: int, number: int | None) -> Job:
    request = checked.request.updated({"seed": (checked.request.seed or 0) + seed_offset})  # which checks its range
    return Job(
        **vars(dataclasses.replace(checked, request=request)),
        output=Output.of(request, checked.is_video, checked.size.frames, number),
        input_names=settings.file_names(given.request),
        has_drawn_seed=given.request.seed is None,
        location=given.location,
    )


def with_inputs(request: Request, seed: int, load: LoadInput = inputs.load_input) -> Request:
    """The request with a seed, and with what each of its input files holds in place of that file's path."""

    def loaded(value: Any, kind: str, option: str) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(loaded(each, kind, option) for each in value)
        return load(value, kind, option) if isinstance(value, str | Image.Image | inputs.Upload) else value

    values = {name: loaded(getattr(request, name), name, name) for name in INPUT_OPTIONS}
    arguments = {
        name: value if (kind := inputs.kind_of_argument(name)) is None else loaded(value, kind, "pipeline_args")
        for name, value in (request.pipeline_args or {}).items()
    }
    seed = seed if request.seed is None else request.seed
    return dataclasses.replace(request, seed=seed, pipeline_args=arguments or None, **values)
