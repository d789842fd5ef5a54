"""`seqpar generate`: check everything, download, start the ranks, run the jobs and end."""

import contextlib
import os
import shlex
import sys
from collections.abc import Sequence

from .. import launch
from . import inputs
from .job import Job, new_seed, resolve_all
from .model import Model, choose_ranks, locate
from .settings import Request, Setup
from .together import Together


def generate(setup: Setup, request: Request, prompt_path: str | None = None) -> None:
    """`request`, or one like it for each line of the file at `prompt_path`."""

    def read() -> list[Request]:
        if prompt_path is None:
            return [request]
        return [request.updated({"prompt": prompt}) for prompt in inputs.load_prompts(prompt_path)]

    if not launch.already_started():
        model = locate(setup)
        jobs = resolve_all(model, read(), new_seed())
        model.fetch(_decode_only(jobs))
        _launch(model, jobs)
        return
    _, device = choose_ranks(setup)
    with launch.joined(setup.dist_timeout, device):
        with contextlib.closing(Together(device)) as together:
            model = together.locate(setup)
            jobs = together.resolve(model, read)
            together.fetch(model, _decode_only(jobs))
        _launch(model, jobs)


def _decode_only(jobs: Sequence[Job]) -> bool:
    return all(job.request.from_latents for job in jobs)


def _launch(model: Model, jobs: Sequence[Job]) -> None:
    try:
        launch.run(_run, (model, jobs), model.ranks, model.setup.dist_timeout, [f"{__package__}.engine"], model.device)
    except BaseException:
        for job in jobs if os.environ.get("RANK", "0") == "0" else ():
            job.output.sweep()
            if (path := job.output.kept_latents()) is not None:
                finish = f"--from-latents {shlex.quote(str(path))}"
                print(f"seqpar: the latents are kept; to finish, run again with {finish}", file=sys.stderr, flush=True)
        raise


def _run(model: Model, jobs: Sequence[Job]) -> None:
    from .engine import run_once

    run_once(model, jobs)
