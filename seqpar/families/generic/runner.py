"""Every rank holds the whole pipeline and calls it; its transformer is spread over the mesh."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ...comm import Comm
from ...generate.job import Job
from ...generate.prepare import Model
from ...generate.results import Progress
from ...logs import Log
from ...mesh import Mesh
from ...models import parallelize
from ...options.declarations import Request
from ...weights import components, libraries
from .. import noise
from . import pipeline


class PipelineRunner:
    def __init__(self, model: Model, mesh: Mesh, world: Comm, log: Log, only: Sequence[Job] | None) -> None:
        self._world, self._log = world, log
        setup, checkpoint = model.setup, model.checkpoint

        def part(name: str) -> Any:
            loaded = components.load(checkpoint, name, model.dtype)
            if checkpoint.has_weights(name):
                components.move(loaded, world.device, bool(setup.text_encoder_cpu_offload) and "text_encoder" in name)
            if name in checkpoint.experts and setup.enable_torch_compile:
                libraries.compile_blocks(loaded)
            return loaded

        with log.stage("loading"):
            self._class = pipeline.class_of(checkpoint)
            self._pipeline = pipeline.build(libraries.running_on(self._class, world.device), checkpoint, part)
            self._pipeline.set_progress_bar_config(disable=only is None or world.rank > 0, desc="denoising")
            self._scheduler = self._pipeline.scheduler
            parallelize(self._pipeline, mesh, backend=model.backend, wire=setup.wire, fuse_norms=setup.fuse_norms)

    def make(self, job: Job, progress: Progress) -> tuple[np.ndarray | None, Tensor | None]:
        """The frames on rank 0, and the latents if the pipeline shows them."""
        with self._log.stage("generating"):
            pixels, latents = self._call(job.request, progress, job.extent.steps)
        if not np.isfinite(pixels).all():
            raise RuntimeError("the result holds NaN or infinity")
        if self._world.rank > 0:
            return None, latents
        return np.stack(
            [(frame * 255).round().astype(np.uint8) for frame in pixels.reshape(-1, *pixels.shape[-3:])]
        ), latents

    def warm_up(self, job: Job) -> None:
        self._call(dataclasses.replace(job.request, num_inference_steps=2), lambda *_: None, 2)

    def _call(self, request: Request, progress: Progress, steps: int) -> tuple[np.ndarray, Tensor | None]:
        latents = None

        def after_step(running: Any, index: int, timestep: Tensor, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            nonlocal latents
            latents = tensors.get("latents")
            progress(index + 1, getattr(running, "num_timesteps", steps))
            return tensors

        arguments = pipeline.arguments(self._class, request)
        if "callback_on_step_end" in pipeline.defaults(self._class):
            arguments["callback_on_step_end"] = after_step
        self._pipeline.scheduler = scheduler = type(self._scheduler).from_config(self._scheduler.config)
        output = self._pipeline(**arguments, generator=noise.seed(scheduler, request.seed or 0), output_type="np")
        return output[0][0], latents
