"""`--resume`: decide from the folders' records which jobs are done, and how each of the others is to be made.

A job may replace only its own take: the one that an earlier version of its line has made.
"""

import contextlib
import dataclasses
import fcntl
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ...families.base import LoadConfig
from ...logs import log
from ...options.spelling import spell
from ..coordinator import Coordinator
from ..job import Job
from ..saving import latents, outputs
from ..saving.records import Record
from . import migration
from .takes import Takes

_LOCK_NAME = ".seqpar.lock"


class Start(NamedTuple):
    """How a job that is not done begins. It is plain data, which rank 0 sends to the others."""

    drawn_seed: int | None = None  # of an earlier run
    replaces: str | None = None  # the digest of its own earlier take
    latents: str | None = None  # that an earlier attempt has left
    obstacle: str | None = None  # why it cannot be made


@contextlib.contextmanager
def claimed(jobs: Sequence[Job]) -> Iterator[None]:
    """Wait for any other resumed run that has one of these jobs. Runs with different jobs share a folder freely."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def lock_file(folder: Path) -> int:
            return stack.enter_context((folder / _LOCK_NAME).open("ab")).fileno()

        # Each job locks one byte of its folder's file. All runs lock in the same order, so none waits for ever.
        for folder, key in sorted({(job.output.folder.resolve(), job.key) for job in jobs}):
            with contextlib.suppress(OSError):  # some network file systems have no locks
                descriptor = lock_file(folder)
                try:
                    fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, int(key[:12], 16))
                except (BlockingIOError, PermissionError):
                    log.warning("seqpar: another run is making these results in %s; waiting for it", folder)
                    fcntl.lockf(descriptor, fcntl.LOCK_EX, 1, int(key[:12], 16))
        yield


def select(
    config: LoadConfig, jobs: list[Job], root: Path, coordinator: Coordinator
) -> tuple[list[Job], list[tuple[Job, str]]]:
    """The jobs that are to run, and those that a file stands in the way of, each with a message.

    `root` is the batch's `--output-path`.
    """
    found = coordinator.run(lambda: _starts(config, jobs, root) if coordinator.rank == 0 else None)
    starts = [None if start is None else Start(*start) for start in coordinator.all_gather(found)[0]]
    seen = coordinator.all_gather([bool(start and start.latents and os.path.isfile(start.latents)) for start in starts])
    selected = []
    blocked = []
    for job, start, see_latents in zip(jobs, starts, zip(*seen)):
        if start is not None and start.obstacle is not None:
            blocked.append((job, start.obstacle))
        elif start is not None:
            selected.append(_started(job, start if all(see_latents) else start._replace(latents=None)))
    if coordinator.rank == 0:
        log.info("seqpar: %s: %d of %d results are there already", spell("resume"), starts.count(None), len(jobs))
    return selected, blocked


def _started(job: Job, start: Start) -> Job:
    output = dataclasses.replace(job.output, only_replaces=() if start.replaces is None else (start.replaces,))
    job = dataclasses.replace(job, output=output, is_resuming=True)
    if job.drawn_seed is not None and start.drawn_seed is not None and not job.request.from_latents:
        request = dataclasses.replace(job.request, seed=start.drawn_seed + job.seed_offset)
        job = dataclasses.replace(job, request=request, drawn_seed=start.drawn_seed)
    return job if start.latents is None else job.finishing_from(Path(start.latents))


def _starts(config: LoadConfig, jobs: list[Job], root: Path) -> list[Start | None]:
    """For each job, None if it is done."""
    takes = {folder: Takes(folder) for folder in {job.output.folder for job in jobs}}
    earlier_seeds = migration.migrate(config, jobs, root, takes)
    done = _done(jobs, takes)
    taken = {path for path, _ in done.values()}
    # A list that has been renamed is known by the takes that it has made for unchanged lines.
    own_lists = {
        jobs[0].shot_list,
        *(record.origin.shot_list for _, record in done.values() if record.origin.shot_list),
    }
    seeds = [record.origin.drawn_seed for _, record in done.values()] + list(earlier_seeds.values())
    batch_seed = next((seed for seed in seeds if seed is not None), None)
    leftovers = functools.cache(outputs.left_by_earlier_attempts)

    starts: list[Start | None] = []
    for index, job in enumerate(jobs):
        output, folder = job.output, takes[job.output.folder]
        start = None if index in done else _start(job, folder, taken, own_lists)
        prefix = outputs.start_of_key(job.key)
        for partial in leftovers(output.folder, ".part").pop(prefix, ()):
            outputs.remove(partial)
        if start is None:
            for path in leftovers(output.folder, latents.ENDING).pop(prefix, ()) if index in done else ():
                outputs.remove_latents(path)  # the run was killed just after it had saved the result
        elif start.obstacle is None:
            own_seeds = [start.drawn_seed, *(x.origin.drawn_seed for x in folder.records_for(job.key))]
            seed = next((x for x in (*own_seeds, earlier_seeds.get(index)) if x is not None), batch_seed)
            kept = (leftovers(each, latents.ENDING).get(prefix) for each in (output.folder, *output.fallback_folders))
            start = _with_latents(job, start._replace(drawn_seed=seed), next(filter(None, kept), []))
        starts.append(start)
    return starts


def _done(jobs: list[Job], takes: dict[Path, Takes]) -> dict[int, tuple[Path, Record]]:
    """The result of each job that has one, by the job's index. Two equal requests need a file each."""
    done = {}
    taken = set[Path]()
    for index, job in enumerate(jobs):
        results = takes[job.output.folder].results_for(job.key)
        free = [path for path in results if path not in taken and job.output.may_be_named(path.name)]
        if free:
            path = job.output.target if job.output.target in free else free[0]
            taken.add(path)
            done[index] = path, results[path]
    return done


def _start(job: Job, folder: Takes, taken: set[Path], own_lists: set[str | None]) -> Start | None:
    """For a job whose own result is not there. Returns None if a later take stands for it."""
    output = job.output
    if not output.overwrites or outputs.is_absent(output.target):
        return Start()
    take = folder.record_of(output.target)
    is_own = take is not None and output.target not in taken and take.origin.shot_list in own_lists
    if take is not None and job.key in take.supersedes and not (is_own and take.origin.was_resuming):
        log.warning("seqpar: %s is a later take, with other settings, and is kept", output.target)
        return None
    if take is not None and is_own:
        return Start(take.origin.drawn_seed, take.digest)
    if output.is_numbered:  # its number was never its own choice, so it can take the next free name
        return Start()
    what = "has no record, or has changed since it was made" if take is None else "was made by another command"
    return Start(obstacle=f"{output.target} {what}, so it is not replaced; move it away to have this request made")


def _with_latents(job: Job, start: Start, paths: list[Path]) -> Start:
    """A job that failed after its denoising is finished from the latents that it left, and has their seed."""
    while paths:
        path = paths.pop()
        with contextlib.suppress(ValueError):  # the file is damaged
            if (seed := latents.saved_options(path).seed) is not None:
                return start._replace(latents=str(path), drawn_seed=seed - job.seed_offset)
    return start
