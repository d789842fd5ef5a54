"""One rank's part of generating: the model is loaded once, and then runs jobs."""

import resource
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..comm import distributed
from ..comm.agreement import share
from ..launch import JobFailed
from ..mesh import init
from . import libraries
from .job import Job
from .log import Log
from .model import Model
from .settings import flag
from .wan.runner import WanRunner

_LOSSY = ("quantization", "step_cache", "wire", "vae_precision", "lora_merge_mode")
_EXACT = (None, "fp32", "auto", "dynamic")
_GPU_ONLY = (
    "text_encoder_cpu_offload",
    "dit_cpu_offload",
    "dit_layerwise_offload",
    "vae_cpu_offload",
    "pin_cpu_memory",
)


class Engine:
    """Every rank makes one, and gives it the same jobs in the same order."""

    @torch.no_grad()
    def __init__(self, model: Model, only: Sequence[Job]) -> None:
        """`only` holds all the jobs that will come, so that each part can be freed after its last use."""
        self._model = model
        mesh = init(*model.degrees, timeout=model.setup.dist_timeout, device=model.device)
        self._world = distributed.world(model.device)
        self.log = Log(self._world)
        libraries.hide_progress_bars()
        self._announce()
        self._runner = WanRunner(model, mesh, self._world, self.log, only)

    @torch.no_grad()
    def run(self, job: Job) -> None:
        latents = self._runner.denoise(job)
        if self._world.rank > 0:
            with self.log.stage("decoding"):
                self._runner.decode(latents)
            return
        latents = latents.cpu()
        job.output.keep_latents(latents)  # first, since a decode that runs out of memory may give no chance later
        try:
            with self.log.stage("decoding"):
                frames = self._runner.decode(latents)
            self._save(job, frames, latents)
        except BaseException:
            job.output.keep_latents(latents)  # their folder may have gone meanwhile
            raise
        job.output.drop_latents()

    @torch.no_grad()
    def warm_up(self, job: Job) -> None:
        with self.log.stage("warm-up"):
            self._runner.warm_up(job)

    def peak_memory(self) -> int:
        """Bytes on the fullest rank: of its GPU, or resident on the host."""
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return max(share(self._world, torch.cuda.max_memory_allocated() if self._model.device == "cuda" else resident))

    def _save(self, job: Job, frames: Any, latents: Tensor) -> None:
        try:
            with self.log.stage("writing"):
                path = job.output.write_video(frames, job.request.fps or 16)
            if job.request.save_latents:
                self.log(f"saved {job.output.write_latents(latents, path)}")
        except OSError as error:
            raise JobFailed(f"{job.output.folder} cannot be written to: {error.strerror}") from error
        self.log(f"saved {path}")

    def _announce(self) -> None:
        model, setup, log = self._model, self._model.setup, self.log
        if model.checkpoint.built_in:
            log("no --model-path, so this is the small built-in Wan2.2 model, which knows only prompts of the form")
            log("  'a red|green|blue|yellow circle|square moving left|right|up|down'")
        if setup.device is None and model.device == "cpu" and (gpus := torch.cuda.device_count()):
            log(f"{model.ranks} ranks need a GPU each and this machine has {gpus}, so they run on CPU")
        log("mesh: ulysses {} x ring {} x cfg {}, on {}".format(*model.degrees, model.device))
        if setup.attention_backend == "fa":
            log(
                f"--attention-backend fa: {'no flash-attn serves here, so ' * (model.backend == 'auto')}{model.backend}"
            )
        if lossy := [f"{flag(name)} {x}" for name in _LOSSY if (x := getattr(setup, name)) not in _EXACT]:
            log(f"lossy: {', '.join(lossy)}")
        idle = [flag(name) for name in _GPU_ONLY if getattr(setup, name)]
        if idle and model.device != "cuda":
            log(f"{', '.join(idle)}: no effect on CPU")
        elif setup.pin_cpu_memory and model.placement in ("resident", "sharded"):
            log("--pin-cpu-memory: no effect, as only offloaded transformer weights are pinned")


def run_once(model: Model, jobs: Sequence[Job]) -> None:
    engine = Engine(model, jobs)
    if model.setup.warmup and not jobs[0].request.from_latents:
        engine.warm_up(jobs[0])
    for job in jobs:
        engine.run(job)
    where = "GPU" if model.device == "cuda" else "resident on the host"
    engine.log(f"peak memory: {engine.peak_memory() / 1e9:.2f} GB a rank ({where})")
