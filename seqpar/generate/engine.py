"""One rank's part of generating: the model is loaded once, and then runs jobs."""

import resource
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import launch
from ..comm import distributed
from ..comm.agreement import agree, share
from ..families.generic.runner import PipelineRunner
from ..families.wan.runner import WanRunner
from ..logs import Log
from ..mesh import init
from ..options.declarations import flag
from .job import Job
from .prepare import Model
from .results import Cancelled, NotWritten, Result

_LOSSY = ("quantization", "step_cache", "sparse_attention", "wire", "vae_precision", "lora_merge_mode")
_EXACT = (None, "fp32", "auto", "dynamic")
_GPU_ONLY = (
    "max_gpu_memory",
    "text_encoder_cpu_offload",
    "dit_cpu_offload",
    "dit_layerwise_offload",
    "vae_cpu_offload",
    "pin_cpu_memory",
)


class Engine:
    """Every rank makes one, and gives it the same jobs in the same order."""

    @torch.no_grad()
    def __init__(self, model: Model, only: Sequence[Job] | None = None) -> None:
        """If `only` these jobs will come, each part is freed after its last use. Otherwise all stay loaded."""
        self._model, self._stays = model, only is None
        mesh = init(*model.degrees, timeout=model.setup.dist_timeout, device=model.device)
        self._world = distributed.world(model.device)
        self.log = Log(self._world)
        self._announce()
        self._runner = (WanRunner if model.checkpoint.is_wan else PipelineRunner)(
            model, mesh, self._world, self.log, only
        )

    @torch.no_grad()
    def run(self, job: Job, watch: Callable[[int, int], bool] = lambda *_: False) -> Result:
        """`watch` is told the progress after each step. If it answers True on any rank, all raise `Cancelled`."""

        def progress(done: int, steps: int) -> None:
            if self._stays:
                vote = int(watch(done, steps))
                if any(votes[0] for votes in agree(self._world, "a step", lambda: ({}, [vote]))):
                    raise Cancelled(f"cancelled after {done} of {steps} steps")

        log, start, seed = self.log, self.log.now(), job.request.seed or 0
        log.timings = {}
        for note in [] if job.request.from_latents else [*job.notes, f"seed: {seed}"]:
            log(note)
        frames, latents = self._runner.make(job, progress)
        outcome = {} if frames is None else self._save(job, frames, latents)
        outcome = share(self._world, outcome | {"timings": log.timings | {"total": log.now() - start}})[0]
        if "error" in outcome:
            raise NotWritten(outcome["error"])
        return Result(Path(outcome["path"]), seed, outcome["timings"])

    @torch.no_grad()
    def warm_up(self, job: Job) -> None:
        with self.log.stage("warm-up"):
            self._runner.warm_up(job)

    def meet(self) -> None:
        share(self._world, None)

    def peak_memory(self) -> int:
        """Bytes on the fullest rank: of its GPU, or resident on the host."""
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return max(share(self._world, torch.cuda.max_memory_allocated() if self._model.device == "cuda" else resident))

    def _save(self, job: Job, frames: np.ndarray, latents: Tensor | None) -> dict[str, Any]:
        """The "path", or an "error"."""
        output, request = job.output, job.request
        try:
            with self.log.stage("writing"):
                path = output.write(frames, request.fps)
            if request.save_latents and latents is not None:
                self.log(f"saved {output.write_latents(latents, path)}")
        except OSError as error:
            rescued = self._rescue(job, frames, latents)
            return {"error": f"{output.folder} cannot be written to: {error.strerror}{rescued}"}
        output.drop_latents()
        self.log(f"saved {path}")
        return {"path": str(path)}

    def _rescue(self, job: Job, frames: np.ndarray, latents: Tensor | None) -> str:
        """Wan's latents are small, and can be decoded again. Of another model, only the result itself is of use."""
        if self._model.checkpoint.is_wan and latents is not None:
            job.output.keep_latents(latents)
            return ""
        path = job.output.write_elsewhere(frames, job.request.fps)
        return "" if path is None else f"; the result is at {path}"

    def _announce(self) -> None:
        model, setup, log = self._model, self._model.setup, self.log
        if model.checkpoint.built_in:
            log("no --model-path, so this is the small built-in Wan2.2 model, which knows only prompts of the form")
            log("  'a red|green|blue|yellow circle|square moving left|right|up|down'")
        if setup.device is None and model.device == "cpu" and (reason := launch.why_on_cpu(model.ranks)):
            log(reason)
        log("mesh: ulysses {} x ring {} x cfg {}, on {}".format(*model.degrees, model.device))
        if setup.attention_backend == "fa":
            log(f"--attention-backend fa: {'no flash-attn serves, so ' * (model.backend == 'auto')}{model.backend}")
        if setup.text_encoder_cpu_offload and model.device == "cuda" and not model.checkpoint.is_wan:
            log("memory: text encoders on the host")
        if lossy := [f"{flag(name)} {x}" for name in _LOSSY if (x := getattr(setup, name)) not in _EXACT]:
            log(f"lossy: {', '.join(lossy)}")
        idle = [flag(name) for name in _GPU_ONLY if getattr(setup, name)]
        if idle and model.device != "cuda":
            log(f"{', '.join(idle)}: no effect on CPU")
        elif setup.pin_cpu_memory and model.placement in ("resident", "sharded"):
            log("--pin-cpu-memory: no effect, as only offloaded transformer weights are pinned")
