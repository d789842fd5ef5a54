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
from ..options.spelling import OptionError
from ..weights import fingerprints
from ..weights.files import check_disk_space
from ..weights.loras import lists
from . import inputs, settings
from .inputs import SourcedRequest
from .job import Job
from .saving import latents, records
from .saving.outputs import Output

LoadInput = Callable[[Any, str, str], Any]
_READ_OPTIONS = (*INPUT_OPTIONS, "pipeline_args")


def new_seed() -> int:
    return secrets.randbelow(2**31)


class Resolver:
    """`seed`, in each method, is for the requests that have none."""

    def __init__(self, config: LoadConfig, saves_results: bool) -> None:
        """`saves_results` is whether this process will write the files."""
        self._config = config
        self._saves_results = saves_results
        self.checker = preparing.request_checker(config)
        self.fingerprints = fingerprints.of_model(config.checkpoint)
        self._check_loras = functools.lru_cache(64)(self._check_and_fetch_loras)
        self._spool = inputs.Spool()

    def job(self, request: Request, seed: int) -> Job:
        return self.jobs([SourcedRequest(request)], seed)[0]

    def jobs(self, requests: Sequence[SourcedRequest], seed: int) -> list[Job]:
        """One job for each output. If there are several, those that have no name of their own are numbered.

        Of several requests, each one's inputs are checked and then dropped, until `with_inputs_read` is called.
        """
        is_batch = len(requests) > 1
        load = _remembering(self._spool if is_batch else None)
        names = [(x.request.output_path, x.request.output_file_name) for x in requests for _ in _offsets(x.request)]
        uses = collections.Counter(names)
        jobs = list[Job]()
        folders = set[Path]()
        for each in requests:
            with each.errors_located():
                checked = self._check(each.request, seed, load, self.checker.check)
                with_digests = _with_digests(checked.request) if is_batch else checked.request
                unread = each if is_batch and settings.file_names(each.request).keys() - {"from_latents"} else None
                checked = dataclasses.replace(checked, request=with_digests)
                for offset in _offsets(each.request):
                    name = names[len(jobs)]
                    is_numbered = len(names) > 1 and (name[1] is None or uses[name] > 1)
                    job = self._job(each, checked, offset, len(jobs) + 1 if is_numbered else None)
                    jobs.append(job := dataclasses.replace(job, unread=unread))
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
        return self._job(SourcedRequest(defaults), checked, 0, None)

    def read_inputs(self, job: Job) -> Request | None:
        """The job's request as it was given, with its files read, if the job lacks them. Any thread may call this."""
        if job.unread is None:
            return None
        with self._config.spelling.active(), job.unread.errors_located():
            return with_inputs(job.unread.request, 0, _remembering(self._spool))

    def with_inputs_read(self, job: Job, read: Request | None) -> Job:
        """The job as the ranks need it. `read` is from `read_inputs`, and must hold what the job was checked with."""
        if job.unread is None or read is None:
            return job
        with self._config.spelling.active(), job.unread.errors_located():
            again = self.checker.check(dataclasses.replace(read, num_outputs_per_prompt=None)).request
            found = _with_digests(again)
            for name in _READ_OPTIONS:
                if getattr(found, name) != getattr(job.request, name):
                    raise OptionError(name, "names a file that has changed since the batch started")
        request = dataclasses.replace(job.request, **{name: getattr(again, name) for name in _READ_OPTIONS})
        return dataclasses.replace(job, request=request, unread=None)

    def for_this_machine(self, job: Job) -> Job:
        """A job that another machine has checked, with this machine's LoRA files and its own plan of memory."""
        checked = self._check(job.request, 0, inputs.load_input, self.checker.check)
        if settings.model_key(self._config, self.fingerprints, checked.loras) != job.model_key:
            raise UsageError("the machines disagree on the contents of this request's LoRAs")
        return dataclasses.replace(job, loras=checked.loras, lora_bytes=checked.lora_bytes, trace=checked.trace)

    def _job(self, given: SourcedRequest, checked: CheckedRequest, seed_offset: int, number: int | None) -> Job:
        first_seed = checked.request.seed or 0
        request = checked.request.updated({"seed": first_seed + seed_offset})  # which checks its range
        is_drawn = given.request.seed is None
        model_key = settings.model_key(self._config, self.fingerprints, checked.loras)
        key = settings.job_key(checked, model_key, ("drawn", seed_offset) if is_drawn else request.seed)
        record = records.find(Path(request.from_latents)) if request.from_latents else None
        return Job(
            **vars(dataclasses.replace(checked, request=request)),
            output=Output.of(request, checked.is_video, checked.size.frames, number, key),
            key=key,
            model_key=model_key,
            input_names=settings.file_names(given.request),
            drawn_seed=first_seed if is_drawn else None,
            inherited=None if record is None else record.origin.stored,
            location=given.location,
        )

    def _check(
        self, request: Request, seed: int, load: LoadInput, check: Callable[[Request], CheckedRequest]
    ) -> CheckedRequest:
        if request.from_latents and self.checker.takes("from_latents"):
            saved = latents.saved_options(Path(request.from_latents).expanduser().absolute())
            request = dataclasses.replace(saved, **request.given())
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


def _remembering(read: inputs.ReadSource | None) -> LoadInput:
    """Requests often share a file, so the last few are kept as they were decoded."""
    load_path = functools.lru_cache(2)(functools.partial(inputs.load_input, read=read))

    def load(source: Any, kind: str, option: str) -> Any:
        return (load_path if isinstance(source, str) else inputs.load_input)(source, kind, option)

    return load


def _with_digests(request: Request) -> Request:
    given = (name for name in _READ_OPTIONS if getattr(request, name))
    return dataclasses.replace(request, **{name: inputs.with_digests(getattr(request, name)) for name in given})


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
