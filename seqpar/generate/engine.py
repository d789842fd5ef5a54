"""One rank's part in generating: load the model once, and then run jobs."""

import contextlib
import resource
import secrets
import sys
import time
import zlib
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from .. import launch
from ..comm import distributed
from ..comm.agreement import all_gather_json, require_agreement
from ..families.base import LoadConfig, RequestFailed
from ..logs import StageLog
from ..mesh import init
from ..options.declarations import LoadOptions
from ..options.spelling import spell
from ..schedulers import error_meter
from . import settings
from .gpus.links import warm_up_links
from .job import Job
from .results import Cancelled, Made
from .saving.latents import serialised
from .to_host import FrameReader, passing_frames_to

_FAILING_TOGETHER_SECONDS = 3  # how long a rank that has failed waits for the others to fail in the same way


class Engine:
    """Every rank makes one, and gives it the same jobs in the same order."""

    @torch.no_grad()
    def __init__(self, config: LoadConfig, jobs: Sequence[Job]) -> None:
        """`jobs` are all that will run, or the default job of a model that stays loaded. Warm-up uses the first."""
        from ..families.generic.runner import Runner  # here, since the process that starts the ranks needs no diffusers

        self._config = config
        world = distributed.world(config.device)
        replicas = world.size // config.ranks  # several only under torchrun
        self._mesh = mesh = init(*config.degrees, replicas, timeout=config.options.dist_timeout, device=config.device)
        self.ranks = world if replicas == 1 else mesh.groups.replica
        if config.device == "cuda":
            warm_up_links(mesh, config.family.follows_tokens)
        self.log = StageLog(self.ranks)
        self._runs_many_jobs = config.stays_loaded or len(jobs) > 1
        self._jobs_started = 0
        self._name = all_gather_json(self.ranks, secrets.token_hex(8))[0]  # tells its keys in the store from another's
        with config.spelling.active():
            self._log_options()
            self._runner = Runner(config, mesh, self.ranks, self.log, jobs)
        if config.options.warmup and not jobs[0].request.from_latents:
            with self.log.stage("warm-up"):
                self._runner.warm_up(jobs[0])

    @torch.no_grad()
    def run(self, job: Job, should_cancel: Callable[[int, int], bool], reader: FrameReader) -> Made:
        """`should_cancel` is told the progress. If it is true on any rank after a step, all raise `Cancelled`.

        Where seqpar runs the decoder itself, rank 0 gives `reader` the frames as they are made.
        After `Cancelled` or `RequestFailed` the engine can run further jobs. After any other error it cannot.
        """
        self._jobs_started += 1
        try:
            with self._config.spelling.active():
                return self._run(job, should_cancel, reader)
        except (Cancelled, RequestFailed, MemoryError, torch.OutOfMemoryError, torch.AcceleratorError, dist.DistError):
            raise
        except Exception as error:
            if not (self._runs_many_jobs and self._failed_on_every_rank(error)):
                raise
            raise RequestFailed(launch.describe_error(error)) from error

    def barrier(self) -> None:
        all_gather_json(self.ranks, None)

    def _run(self, job: Job, should_cancel: Callable[[int, int], bool], reader: FrameReader) -> Made:
        def progress(done: int, steps: int) -> None:
            vote = int(should_cancel(done, steps))
            if done == 0 or not self._config.stays_loaded:  # a batch cannot be cancelled, and is spared the collective
                return
            if any(votes[0] for votes in require_agreement(self.ranks, "a step", lambda: ({}, [vote]))):
                raise Cancelled(f"cancelled after {done} of {steps} steps")

        log = self.log
        start = self.log.now()
        seed = job.request.seed or 0
        log.timings = {}
        for note in [] if job.request.from_latents else [*job.notes, f"seed: {seed}"]:
            log(note)

        def save_latents(tensor: torch.Tensor) -> None:
            if self.ranks.rank == 0:
                job.output.save_recovery_latents(serialised(tensor, job.request), settings.origin(self._config, job))

        meter = error_meter.ErrorMeter()
        with meter.measuring(self._mesh), passing_frames_to(reader) as sink:
            media, latents = self._runner.run(job, progress, save_latents, sink)
        if (error := meter.result()) is not None:
            log(str(error))
        peak = max(all_gather_json(self.ranks, self._peak_memory()))
        latents = None if latents is None else latents.cpu()
        return Made(media, latents, log.timings | {"total": log.now() - start}, peak)

    def _peak_memory(self) -> int:
        """In bytes: of this rank's GPU, or for a CPU rank of the host."""
        if self._config.device == "cuda":
            return torch.cuda.max_memory_allocated()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def _failed_on_every_rank(self, error: Exception) -> bool:
        """Whether all the ranks have raised this same error, in which case no transfer is in flight.

        They compare through the store, because a rank that has not failed may be waiting in a collective.
        """
        if self.ranks.size == 1:
            return True
        assert dist.group.WORLD is not None
        store = dist.group.WORLD.get_group_store()
        deadline = time.monotonic() + _FAILING_TOGETHER_SECONDS
        key = f"seqpar failure {self._name} {self._jobs_started} {zlib.crc32(repr(error).encode(errors='replace'))}"
        with contextlib.suppress(RuntimeError):  # the store has gone with the rank that held it
            store.add(key, 1)
            while time.monotonic() < deadline:
                if store.add(key, 0) == self.ranks.size:
                    return True
                time.sleep(0.01)
        return False

    def _log_options(self) -> None:
        config, options, log = self._config, self._config.options, self.log
        if options.device is None and config.device == "cpu" and (reason := launch.why_on_cpu(config.ranks)):
            log(reason)
        log("mesh: ulysses {} x ring {} x cfg {}, on {}".format(*config.degrees, config.device))
        for note in config.notes:
            log(note)
        if options.attention_backend == "fa":
            found = "no flash-attn can run here, so auto" if config.backend == "auto" else config.backend
            log(f"{spell('attention_backend', 'fa')}: {found}")
        given = options.given()
        declared = LoadOptions.options()
        lossy = {name: x for name, x in given.items() if declared[name].lossy and x not in ("fp32", "none")}
        lossy |= {"lora_merge_mode": "merge"} if options.lora_merge_mode == "merge" else {}
        lossy |= {"attention_backend": config.backend} if config.backend in error_meter.BACKENDS else {}
        if lossy:
            log(f"lossy: {', '.join(spell(name, value) for name, value in lossy.items())}")
        unused = [spell(name) for name, value in given.items() if value and declared[name].gpu_only]
        if config.device != "cuda" and unused:
            log(f"{', '.join(unused)}: no effect on CPU")
        elif options.pin_cpu_memory and config.placement in ("resident", "sharded"):
            log(f"{spell('pin_cpu_memory')}: no effect, as only offloaded transformer weights are pinned")
