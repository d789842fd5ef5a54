"""Turn requests into jobs. Whatever can be refused is refused here, before any rank starts on it."""

import collections
import dataclasses
import functools
import secrets
from collections.abc import Callable, Sequence

from PIL import Image

from seqpar_kernels.errors import UsageError

from ..families.base import LoadConfig
from ..options.declarations import Request
from . import inputs
from .inputs import SourcedRequest
from .job import Job
from .outputs import Output


def new_seed() -> int:
    return secrets.randbelow(2**31)


class Resolver:
    """`seed`, in each method, is for the requests that have none."""

    def __init__(self, config: LoadConfig, saves_results: bool) -> None:
        """`saves_results` is whether this process, or the ranks that it starts, will write the files."""
        self.checker, self._saves_results = config.family.request_checker(config), saves_results

    def job(self, request: Request, seed: int) -> Job:
        return self.jobs([SourcedRequest(request)], seed)[0]

    def jobs(self, requests: Sequence[SourcedRequest], seed: int) -> list[Job]:
        """If there are several, their files are numbered, except for those that have a file name of their own."""
        load_image = functools.cache(inputs.load_image)  # a URL or a pipe should be read only once
        names = [(each.request.output_path, each.request.output_file_name) for each in requests]
        uses, jobs = collections.Counter(names), []
        for number, (each, name) in enumerate(zip(requests, names), 1):
            is_numbered = len(requests) > 1 and (name[1] is None or uses[name] > 1)
            with each.errors_located():
                jobs.append(self._job(each.request, seed, load_image, number if is_numbered else None))
                if self._saves_results:
                    jobs[-1].output.check_writable()
        for target, count in collections.Counter(job.output.target for job in jobs if job.output.overwrites).items():
            if count > 1:
                raise UsageError(f"two of the requests would both be saved as {target}")
        return jobs

    def default_job(self, defaults: Request, seed: int) -> Job:
        """A job that adds as little as it can to `defaults`. It serves to check them, to plan memory and to warm up."""
        image = Image.new("RGB", (832, 480)) if self.checker.needs_image else None
        return self._job(Request("a sample", image_path=image).updated(defaults.given()), seed, inputs.load_image, None)

    def _job(self, request: Request, seed: int, load: Callable[[str, str], Image.Image], number: int | None) -> Job:
        images = {
            name: load(image, name) if isinstance(image, str) else inputs.to_rgb(image)
            for name in ("image_path", "last_image_path")
            if (image := getattr(request, name)) is not None
        }
        seed = seed if request.seed is None else request.seed
        checked = self.checker.check(dataclasses.replace(request, seed=seed).updated(images))
        request, suffixes = checked.request, [".mp4"] if self.checker.makes_video else []
        suffixes += [".png"] if checked.size.frames == 1 else []
        output = Output.of(request.output_path, request.output_file_name, request.prompt or "", suffixes, number)
        return Job(request, checked.size, checked.notes, output)
