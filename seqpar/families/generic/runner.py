"""Run any diffusers pipeline: every rank holds all of it and calls it, with its denoiser spread over the mesh."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from ...comm import distributed
from ...logs import StageLog
from ...mesh import Mesh
from ...models import parallelize
from ...options.declarations import Request
from ...weights import components, libraries
from .. import noise
from ..base import CheckedRequest, Frames, LoadConfig, ProgressCallback
from . import pipeline


class GenericRunner:
    can_decode_saved_latents = False

    def __init__(self, config: LoadConfig, mesh: Mesh, log: StageLog) -> None:
        self._rank, self._log = distributed.world(config.device).rank, log
        options, checkpoint = config.options, config.checkpoint
        offloads = bool(options.text_encoder_cpu_offload)
        if offloads and config.device == "cuda":
            log("memory: text encoders on the host")

        def load(name: str) -> Any:
            component = components.load(checkpoint, name, config.dtype)
            if checkpoint.has_weights(name):
                components.move(component, mesh.device, offloads and "text_encoder" in name)
            if name in checkpoint.denoisers and options.enable_torch_compile:
                libraries.compile_blocks(component)
            return component

        with log.stage("loading"):
            self._class = pipeline.class_of(checkpoint)
            self._pipeline = pipeline.build(libraries.running_on(self._class, mesh.device), checkpoint, load)
            self._pipeline.set_progress_bar_config(disable=config.stays_loaded or self._rank > 0, desc="denoising")
            self._scheduler = self._pipeline.scheduler
            parallelize(self._pipeline, mesh, backend=config.backend, wire=options.wire, fuse_norms=options.fuse_norms)

    def run(
        self, request: CheckedRequest, progress: ProgressCallback, save_latents: Callable[[Tensor], object]
    ) -> tuple[Frames | None, Tensor | None]:
        with self._log.stage("generating"):
            pixels, latents = self._call(request.request, progress, request.size.steps)
        if not np.isfinite(pixels).all():
            raise RuntimeError("the result holds NaN or infinity")
        if self._rank > 0:
            return None, latents
        frames = pixels.reshape(-1, *pixels.shape[-3:])
        return np.stack([(frame * 255).round().astype(np.uint8) for frame in frames]), latents

    def warm_up(self, request: CheckedRequest) -> None:
        self._call(dataclasses.replace(request.request, num_inference_steps=2), lambda *_: None, 2)

    def _call(self, request: Request, progress: ProgressCallback, steps: int) -> tuple[np.ndarray, Tensor | None]:
        """The pixels from 0 to 1, and the latents after the last step if the pipeline has a step callback."""
        latents = None

        def after_step(running: Any, index: int, timestep: Tensor, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            nonlocal latents
            latents = tensors.get("latents")
            progress(index + 1, getattr(running, "num_timesteps", steps))
            return tensors

        arguments = pipeline.call_arguments(self._class, request)
        if "callback_on_step_end" in pipeline.call_defaults(self._class):
            arguments["callback_on_step_end"] = after_step
        self._pipeline.scheduler = scheduler = type(self._scheduler).from_config(self._scheduler.config)
        generator = noise.seeded_generator(scheduler, request.seed or 0)
        return self._pipeline(**arguments, generator=generator, output_type="np")[0][0], latents
