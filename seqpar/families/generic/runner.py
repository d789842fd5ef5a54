"""Run any diffusers pipeline on one rank, with its denoisers spread over the mesh.

A request has up to three stages: text encoding, the pipeline's call, and decoding. The first and the last are part of
the call, unless the family has the hooks that let seqpar run them itself.
"""

import contextlib
import dataclasses
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import diffusers
import safetensors.torch
from torch import Tensor

from seqpar_kernels.errors import UsageError

from ...comm import Comm
from ...comm.agreement import all_gather_json
from ...logs import StageLog, suppress_warnings
from ...media.decoding import SoundFile, VideoFile
from ...media.values import Media, Sound
from ...mesh import Mesh
from ...models import parallelize
from ...models.api import Handle
from ...options.declarations import Request
from ...wan.sparse import Sparse
from ...wan.vae.frames import FrameSink
from ..base import PROMPTS_AHEAD, CheckedRequest, LoadConfig, ProgressCallback, RequestFailed
from . import arguments, input_fitting, results
from .calling import PipelineCaller, Returned
from .loaded import LoadedComponents
from .pipeline import PipelineClass
from .prompts import SharedPrompts

with suppress_warnings():  # CPU ranks fork after this module is imported, so they share the commonest pipelines
    _ = diffusers.WanPipeline, diffusers.WanImageToVideoPipeline


class Runner:
    def __init__(
        self, config: LoadConfig, mesh: Mesh, ranks: Comm, log: StageLog, requests: Sequence[CheckedRequest]
    ) -> None:
        """`ranks` are this replica's. `requests` are a batch's, or the default request of a model that stays loaded."""
        self._config = config
        self._family = config.family
        self._mesh = mesh
        self._world = ranks
        self._log = log
        self._requests = requests
        self._components = LoadedComponents(config, mesh, ranks)
        self._class_named = functools.cache(functools.partial(PipelineClass, config.checkpoint))
        self._prompts: SharedPrompts | None = None
        self._caller: PipelineCaller | None = None
        self._handle: Handle | None = None

        to_denoise = _to_denoise(requests)
        if to_denoise and self._family.encode_prompt is not None:
            self._load_text_encoder(to_denoise)
        with log.stage("loading"):
            if to_denoise:
                self._components.load_denoisers(log)
                self._build_pipeline(to_denoise[0])
            else:
                self._components.get("vae")

    def run(
        self,
        checked: CheckedRequest,
        progress: ProgressCallback,
        save_latents: Callable[[Tensor], object],
        sink: FrameSink,
    ) -> tuple[Media | None, Tensor | None]:
        """The result on rank 0, and the final latents if the pipeline shows them.

        Where the family `decodes_latents`, they are given to `save_latents` first, in case the decoding fails. The
        frames then go to `sink` as they are decoded, and are not returned.
        """
        self._prepare(checked, logs_plan=True)
        if not self._family.decodes_latents:
            return self._generate(checked, progress)
        latents = self.denoise(checked, progress).cpu()
        if not all(all_gather_json(self._world, bool(latents.isfinite().all()))):
            raise RequestFailed("the latents hold NaN or infinity, so there is no video to decode")
        save_latents(latents)  # before decoding, since a process that runs out of memory may get no chance afterwards
        try:
            with self._log.stage("decoding"):
                self.decode(latents, sink)
        except BaseException:
            save_latents(latents)  # again, in case their folder has been removed meanwhile
            raise
        return None, latents

    def denoise(self, checked: CheckedRequest, progress: ProgressCallback) -> Tensor:
        request = checked.request
        if request.from_latents:
            return safetensors.torch.load_file(request.from_latents)["latents"]
        self._encode_prompts(checked)
        with self._timing_the_steps(request):
            latents = self._call(checked, progress).fields["frames"]
        self._log_lossy_speed_ups()
        if self._is_last_to_denoise(checked):
            self._drop_pipeline()
            self._components.denoisers = self._components.step_cache = None
            gc.collect()
        return latents

    def decode(self, latents: Tensor, sink: FrameSink) -> None:
        assert self._components.banded_vae is not None
        self._components.fetch_vae()
        self._components.banded_vae.decode_frames(latents, sink)

    def warm_up(self, checked: CheckedRequest) -> None:
        """Run two steps at the request's size."""
        if checked.total_steps is None:
            self._log("warm-up is skipped, since no request is known that this pipeline takes")
            return
        settings = dict(self._family.warm_up_settings)
        if len(self._config.checkpoint.denoisers) < 2:
            settings.pop("boundary_ratio", None)
        checked = dataclasses.replace(checked, request=checked.request.updated(settings))
        self._prepare(checked, logs_plan=False)
        if self._prompts is not None:
            self._prompts.give_to(self._pipeline, checked)

        def stop_after_two(done: int, steps: int) -> None:
            if done == 2:
                raise _WarmedUp

        with contextlib.suppress(_WarmedUp):
            self._call(checked, stop_after_two)

    @property
    def _pipeline(self) -> Any:
        assert self._caller is not None
        return self._caller.pipeline

    def _class_for(self, request: Request) -> PipelineClass:
        name_for = self._family.pipeline_name
        return self._class_named(None if name_for is None else name_for(request))

    def _to_denoise_after(self, checked: CheckedRequest) -> list[CheckedRequest] | None:
        """The requests of the batch that will be denoised after this one, or None if any request may still come."""
        if checked.requests_after is None:
            return None
        return _to_denoise(self._requests[len(self._requests) - checked.requests_after :])

    def _is_last_to_denoise(self, checked: CheckedRequest) -> bool:
        return self._to_denoise_after(checked) == []

    def _load_text_encoder(self, requests: Sequence[CheckedRequest]) -> None:
        """A short batch's prompts are all encoded now, so that the encoder is freed before the denoisers load."""
        config = self._config
        encodes_now = not config.stays_loaded and len(requests) <= PROMPTS_AHEAD
        with self._log.stage("text encoding" if encodes_now else "loading the text encoder"):
            self._prompts = SharedPrompts(
                config, self._world, self._class_for(requests[0].request).defaults, requests[0]
            )
            if encodes_now:
                plan = None if config.memory is None else config.memory.plan(requests[0].workload)
                self._prompts.place_encoder(offload=plan is not None and plan.offload_text_encoder)
                self._prompts.encode_all(requests)

    def _encode_prompts(self, checked: CheckedRequest) -> None:
        """Near the end of a long batch, the remaining prompts are encoded too, and the encoder is freed."""
        prompts = self._prompts
        if prompts is None:
            return
        with contextlib.nullcontext() if prompts.has_encoded_all else self._log.stage("text encoding"):
            later = self._to_denoise_after(checked)
            if not prompts.has_encoded_all and later is not None and len(later) < PROMPTS_AHEAD:
                prompts.encode_all([checked, *later])
            prompts.give_to(self._pipeline, checked)

    def _prepare(self, checked: CheckedRequest, logs_plan: bool) -> None:
        """Make room for the request, give the denoisers its LoRAs, and wrap its pipeline. There is no plan on CPU."""
        components, denoisers = self._components, self._components.denoisers
        placement = None if denoisers is None else denoisers.placement
        is_denoised = not checked.request.from_latents
        if is_denoised:
            self._build_pipeline(checked)
        plan = None
        if self._config.memory is not None:
            is_last = denoisers is None or (is_denoised and self._is_last_to_denoise(checked))
            plan = self._config.memory.plan(checked.workload, is_last, placement)
            if denoisers is not None:
                denoisers.set_residency(plan.residency)  # first, since it may free the room that the rest needs
            components.make_room(plan)
            if logs_plan:
                self._log(f"memory: {plan.describe()}; modelled to take {plan.describe_memory()}")
        if denoisers is not None:
            placement = denoisers.placement if plan is None else plan.placement
            if denoisers.needs_update(checked.loras, placement):
                self._unwrap()
                denoisers.update(checked.loras, placement)
        components.place_encoders()
        if self._prompts is not None and plan is not None:
            self._prompts.place_encoder(plan.offload_text_encoder)
        if is_denoised and self._handle is None:
            self._handle = self._parallelize()

    def _build_pipeline(self, checked: CheckedRequest) -> None:
        kind = self._class_for(checked.request)
        if self._components.set_other_loras(checked.loras):
            self._drop_pipeline()
            gc.collect()  # so that the outdated encoder leaves the GPU before the new one comes
        if self._caller is not None and self._caller.kind is kind:
            return
        self._drop_pipeline()
        pipeline = kind.build(self._components.get, self._mesh.device)
        if self._config.options.vae_tiling or kind.quirks.only_tiled_vae:
            pipeline.vae.enable_tiling()
        self._caller = PipelineCaller(kind, pipeline, self._mesh.device, self._family)

    def _parallelize(self) -> Handle:
        options, pipeline = self._config.options, self._pipeline
        wrap = functools.partial(
            parallelize,
            pipeline,
            self._mesh,
            backend=self._config.backend,
            wire=options.wire,
            fuse_norms=options.fuse_norms,
            sparse=None if options.sparse_attention is None else Sparse(options.sparse_attention),
        )
        if self._components.banded_vae is None:
            return wrap()
        vars(pipeline)["vae"] = None  # hidden from `parallelize`, since it is already wrapped
        try:
            return wrap()
        finally:
            vars(pipeline)["vae"] = self._components.get("vae")

    def _unwrap(self) -> None:
        if self._handle is not None:
            self._handle.remove()
        self._handle = None

    def _drop_pipeline(self) -> None:
        self._unwrap()
        self._caller = None

    def _generate(self, checked: CheckedRequest, progress: ProgressCallback) -> tuple[Media | None, Tensor | None]:
        """Run a pipeline that decodes its own latents."""
        self._encode_prompts(checked)
        with self._log.stage("generating"):
            fields, latents = self._call(checked, progress)
        self._log_lossy_speed_ups()
        media, notes = results.to_media(fields, self._pipeline)  # on every rank, so that all raise if it holds NaN
        for note in notes:
            self._log(note)
        if checked.is_video and media.clips[0].sound is None and self._world.rank == 0:
            sound = self._given_sound(checked.request, frames=media.clips[0].frames.shape[0])
            media = dataclasses.replace(media, clips=[clip._replace(sound=sound) for clip in media.clips])
        return media if self._world.rank == 0 else None, latents

    def _given_sound(self, request: Request, frames: int) -> Sound | None:
        """For a pipeline that makes none: the sound that the result follows, or that of the video which it follows."""
        file: object = request.audio_path
        if isinstance(file, SoundFile):
            return file.sound()
        kind = self._class_for(request)
        video = input_fitting.main_video(arguments.assign(kind, request)) if kind.quirks.follows_video else None
        if video is None or (sound := video.sound()) is None:
            return None
        return sound._replace(samples=sound.samples[:, : round(frames / (request.fps or video.fps) * sound.rate)])

    def _call(self, checked: CheckedRequest, progress: ProgressCallback) -> Returned:
        assert self._caller is not None and self._handle is not None
        kind, step_cache = self._caller.kind, self._components.step_cache
        given = input_fitting.fitted(kind.quirks, arguments.assign(kind, checked.request), checked.input_fit)
        call = arguments.decoded(kind, given, VideoFile.frames)
        total = checked.total_steps or checked.size.steps
        done = 0

        def end_step() -> None:
            nonlocal done
            done += 1
            if step_cache is not None:
                step_cache.end_step()
            progress(done, max(done, total))

        if step_cache is not None:
            step_cache.reset()
        self._handle.sparse_loss(reset=True)
        progress(0, total)
        try:
            return self._caller(checked.request, call, end_step)
        except ValueError as error:
            raise UsageError(f"{kind.name} refuses this request: {error}") from error
        finally:
            self._components.free_gathered_blocks()  # to make room for the decoder

    @contextlib.contextmanager
    def _timing_the_steps(self, request: Request) -> Iterator[None]:
        """Around a call that encodes any image and then denoises: log the time of each, and the experts' shares."""
        assert self._components.denoisers is not None
        log = self._log
        experts = self._components.denoisers.models.values()
        times = [log.now()]

        def note_the_first_step(*_: object) -> None:
            if len(times) == 1:
                times.append(log.now())

        with contextlib.ExitStack() as hooks:
            for expert in experts:
                hooks.enter_context(expert.register_forward_pre_hook(note_the_first_step, prepend=True))
            yield
        start, first_step = times
        seconds = log.now() - first_step
        scheduler = self._pipeline.scheduler
        steps = len(scheduler.timesteps)
        if request.image_path:
            log.record("image encoding", first_step - start)
        log.record("denoising", seconds, f", {seconds / steps:.3f} s per step")
        if len(experts) == 2:
            boundary = (self._pipeline.config.boundary_ratio or 0) * scheduler.config.num_train_timesteps
            high = int((scheduler.timesteps.cpu() >= boundary).sum())
            log(f"experts: {high} steps at high noise, {steps - high} at low noise")

    def _log_lossy_speed_ups(self) -> None:
        if self._components.step_cache is not None:
            for line in self._components.step_cache.report(self._world):
                self._log(line)
        if self._handle is not None and self._config.options.sparse_attention is not None:
            loss = self._handle.sparse_loss()
            self._log(str(loss or "sparse attention never applied: the early steps and blocks are dense"))


def _to_denoise(requests: Sequence[CheckedRequest]) -> list[CheckedRequest]:
    return [each for each in requests if not each.request.from_latents]


class _WarmedUp(BaseException):
    """Ends a warm-up. It is no `Exception`, since a modular pipeline logs each of those as an error."""
