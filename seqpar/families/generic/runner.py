"""Run any diffusers pipeline. Every rank calls it, and its denoisers are spread over the mesh."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from seqpar_kernels.errors import UsageError

from ...comm import distributed
from ...logs import StageLog
from ...media.decoding import SoundFile, VideoFile
from ...media.values import Media
from ...mesh import Mesh
from ...models import parallelize
from ...models.api import Handle
from ...planning.fitting import MemoryPlan
from ...weights import components, libraries
from .. import loading
from ..base import CheckedRequest, LoadConfig, ProgressCallback
from . import arguments, results
from .calling import MakeScheduler, PipelineCaller, Returned, intercept
from .pipeline import PipelineClass


class GenericRunner:
    can_decode_saved_latents = False

    def __init__(
        self, config: LoadConfig, mesh: Mesh, log: StageLog, vae_dtype: Any, make_scheduler: MakeScheduler
    ) -> None:
        self._config, self._mesh, self._world, self._log = config, mesh, distributed.world(config.device), log
        self._kind, checkpoint = PipelineClass(config.checkpoint), config.checkpoint
        self._handle: Handle | None = None
        # The encoders that are not streamed. They wait on the host for the first request's plan.
        self._encoders: list[Any] = []
        self._offloads_vae = False

        def load(name: str) -> Any:
            if name in checkpoint.denoisers:
                return self._denoisers.models[name]
            component = components.load(checkpoint, name, vae_dtype if name == "vae" else config.dtype)
            if checkpoint.has_weights(name) and components.is_from_transformers(checkpoint, name):
                self._encoders.append(component)
            elif checkpoint.has_weights(name):
                component.to(mesh.device)
            return component

        with log.stage("loading"):
            self._denoisers, self._step_cache = loading.load_denoisers(config, mesh.device, log)
            self._pipeline = self._kind.build(load, mesh.device)
            self._caller = PipelineCaller(self._kind, self._pipeline, mesh.device, make_scheduler)
            self._vae = getattr(self._pipeline, "vae", None)
            if config.options.vae_tiling or self._kind.quirks.only_tiled_vae:
                self._pipeline.vae.enable_tiling()
            if config.memory is not None and self._vae is not None:
                self._share_the_gpu_with_the_vae()

    def run(
        self, request: CheckedRequest, progress: ProgressCallback, save_latents: Callable[[Tensor], object]
    ) -> tuple[Media | None, Tensor | None]:
        if (plan := self._prepare(request)) is not None:
            self._log(loading.describe_plan(plan))
        with self._log.stage("generating"):
            fields, latents = self._call(request, progress)
        for line in self._step_cache.report(self._world) if self._step_cache is not None else ():
            self._log(line)
        media, notes = results.to_media(fields, self._pipeline)  # on every rank, so that all raise if it holds NaN
        for note in notes:
            self._log(note)
        given: Any = request.request.audio_path
        if isinstance(given, SoundFile) and request.is_video and media.clips[0].sound is None:  # the video follows it
            media = dataclasses.replace(media, clips=[clip._replace(sound=given.sound()) for clip in media.clips])
        return media if self._world.rank == 0 else None, latents

    def warm_up(self, request: CheckedRequest) -> None:
        if request.total_steps is None:
            self._log("warm-up is skipped, since no request is known that this pipeline takes")
            return
        self._prepare(request)

        def stop_after_two(done: int, steps: int) -> None:
            if done == 2:
                raise _WarmedUp

        with contextlib.suppress(_WarmedUp):
            self._call(request, stop_after_two)

    def _prepare(self, request: CheckedRequest) -> MemoryPlan | None:
        """Move whatever must make room for this request, and give the denoisers its LoRAs. There is no plan on CPU."""
        memory, device = self._config.memory, self._mesh.device
        plan = None if memory is None else memory.plan(request.workload, placement=self._denoisers.placement)
        self._offloads_vae = plan is not None and plan.offload_vae
        self._move_vae(self._offloads_vae)
        while self._encoders and plan is not None and plan.offload_text_encoder:
            components.stream_blocks(self._encoders.pop(), device)
        loading.prepare_denoisers(self._denoisers, request, plan, self._unwrap)
        for encoder in self._encoders:
            encoder.to(device)
        if self._handle is None:
            self._handle = self._parallelize()
        return plan

    def _parallelize(self) -> Handle:
        options = self._config.options
        settings: dict[str, Any] = {
            "backend": self._config.backend,
            "wire": options.wire,
            "fuse_norms": options.fuse_norms,
        }
        return parallelize(self._pipeline, self._mesh, **settings)

    def _unwrap(self) -> None:
        if self._handle is not None:
            self._handle.remove()
        self._handle = None

    def _call(self, checked: CheckedRequest, progress: ProgressCallback) -> Returned:
        request, total, done = checked.request, checked.total_steps or checked.size.steps, 0
        call = arguments.decoded(self._kind, arguments.assign(self._kind, request), VideoFile.frames)
        bar = tqdm(total=total, desc="denoising", disable=self._config.stays_loaded or self._world.rank > 0)

        def end_step() -> None:
            nonlocal done
            done += 1
            bar.update()
            if self._step_cache is not None:
                self._step_cache.end_step()
            progress(done, max(done, total))

        if self._step_cache is not None:
            self._step_cache.reset()
        try:
            return self._caller(request, call, end_step)
        except ValueError as error:
            raise UsageError(f"{self._kind.name} refuses this request: {error}") from error
        finally:
            bar.close()
            self._denoisers.free_gathered_blocks()

    def _share_the_gpu_with_the_vae(self) -> None:
        """While the VAE runs, the denoisers' gathered blocks leave the GPU. If it is offloaded, it leaves for them."""

        def run(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._denoisers.free_gathered_blocks()
            self._move_vae(to_host=False)
            try:
                return method(*args, **kwargs)
            finally:
                self._move_vae(self._offloads_vae)

        libraries.reporting_device(self._vae, self._mesh.device)
        for name in ("encode", "decode"):
            intercept(self._vae, name, run)

    def _move_vae(self, to_host: bool) -> None:
        """Its buffers stay, because pipelines read the latents' statistics from them."""
        for parameter in self._vae.parameters() if self._vae is not None else ():
            parameter.data = parameter.to("cpu" if to_host else self._mesh.device)


class _WarmedUp(BaseException):
    """Ends a warm-up. It is no `Exception`, since a modular pipeline logs each of those as an error."""
