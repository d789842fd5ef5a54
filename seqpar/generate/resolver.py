"""From a `Request` to a `Job`. Whatever can be refused is refused here, before any rank starts on it."""

import dataclasses
import functools
import secrets
from collections.abc import Callable, Mapping

from PIL import Image

from seqpar_kernels.errors import UsageError

from ..families.wan.requests import WanRules
from ..options.declarations import Request, flag
from . import inputs
from .job import Job, Rules
from .outputs import Output
from .prepare import Model


def new_seed() -> int:
    return secrets.randbelow(2**31)


class Resolver:
    def __init__(self, model: Model) -> None:
        self.rules: Rules
        if model.checkpoint.is_wan:
            self.rules = WanRules(model)
        else:
            from ..families.generic.requests import PipelineRules  # which imports diffusers

            self.rules = PipelineRules(model)

    def jobs(self, requests: Mapping[str, Request], seed: int, writes: bool = True) -> list[Job]:
        """`requests` are by where they come from, which starts a refusal. Several are numbered, unless named apart.

        `seed` is for those that have none, and `writes` is whether this process saves them.
        """
        load_image = functools.cache(inputs.load_image)  # it may be a URL or a pipe
        names = [(request.output_path, request.output_file_name) for request in requests.values()]
        jobs = []
        for number, (where, request) in enumerate(requests.items(), 1):
            named_apart = request.output_file_name is not None and names.count(names[number - 1]) == 1
            try:
                jobs.append(self._job(request, seed, load_image, None if named_apart or len(names) == 1 else number))
                if writes:
                    jobs[-1].output.check_writable()
            except UsageError as error:
                raise UsageError(f"{where}{error}") from None
        targets = [job.output.target for job in jobs if job.output.replaces]
        if twice := [target for target in targets if targets.count(target) > 1]:
            raise UsageError(f"two of the requests would both be saved as {twice[0]}")
        return jobs

    def job(self, request: Request, writes: bool = True) -> Job:
        return self.jobs({"": request}, new_seed(), writes)[0]

    def sample(self, defaults: Request) -> Job:
        """A request that says as little as it can: to check `defaults` with, and to warm up on."""
        image = Image.new("RGB", (832, 480)) if self.rules.needs_image else None
        return self.job(Request("a sample", image_path=image).updated(defaults.given()), writes=False)

    def _job(self, request: Request, seed: int, load: Callable[[str, str], Image.Image], number: int | None) -> Job:
        given = {name: getattr(request, name) for name in ("image_path", "last_image_path")}
        images = {
            name: load(x, flag(name)) if isinstance(x, str) else inputs.to_rgb(x)
            for name, x in given.items()
            if x is not None
        }
        seed = seed if request.seed is None else request.seed
        request, extent, notes = self.rules.check(dataclasses.replace(request, seed=seed).updated(images))
        suffixes = [".mp4"] * self.rules.makes_video + [".png"] * (extent.frames == 1)
        output = Output.of(request.output_path, request.output_file_name, request.prompt or "", suffixes, number)
        return Job(request, extent, notes, output)
