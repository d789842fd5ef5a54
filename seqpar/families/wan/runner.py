"""Wan's stages on one rank: encode the prompts once for all ranks, run diffusers' denoising loop, and decode."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import diffusers
import safetensors.torch
import torch
from torch import Tensor

from ...comm import distributed
from ...comm.agreement import all_gather_json
from ...logs import StageLog, suppress_warnings
from ...media.values import Clip, Frames, Media
from ...mesh import Mesh
from ...models import parallelize
from ...models.api import Handle
from ...options.declarations import Request
from ...planning.fitting import MemoryPlan
from ...wan.sparse import Sparse
from ...wan.vae.parallel import WrappedVae, set_decoder_dtype
from ...weights import components, libraries
from ...weights.denoisers import Denoisers
from .. import loading, noise
from ..base import CheckedRequest, LoadConfig, ProgressCallback, RequestFailed
from ..step_cache import StepCache
from .checkpoints import is_built_in
from .prompts import PromptEncoder
from .solvers import make_solver

with suppress_warnings():  # importing a pipeline reports each optional package that is missing
    _ = diffusers.WanPipeline, diffusers.WanImageToVideoPipeline


class WanRunner:
    can_decode_saved_latents = True

    def __init__(self, config: LoadConfig, mesh: Mesh, log: StageLog, requests: Sequence[CheckedRequest]) -> None:
        self._config, self._mesh, self._world, self._log = config, mesh, distributed.world(config.device), log
        if is_built_in(config.checkpoint.folder):
            log("this is the small built-in Wan2.2 model, which knows only prompts of the form")
            log("  'a red|green|blue|yellow circle|square moving left|right|up|down'")
        # It is float32 on GPUs too, as Wan's makers and diffusers run it. It waits on the host until it is needed.
        self._vae = components.load(config.checkpoint, "vae")
        if config.options.vae_precision == "bf16":
            set_decoder_dtype(self._vae, torch.bfloat16)
        self._wrapped_vae = WrappedVae(self._vae, mesh.groups.replica, recovers=True)
        self._wrapped_vae.attach()
        self._denoisers: Denoisers | None = None
        self._pipeline: Any = None
        self._handle: Handle | None = None
        self._step_cache: StepCache | None = None
        self._prompts: PromptEncoder | None = None
        self._offloads_vae = False
        denoised = [each for each in requests if not each.request.from_latents]
        self._last_denoised = denoised[-1] if denoised and not config.stays_loaded else None
        if denoised or config.stays_loaded:
            self._load_text_encoder(denoised)
            with log.stage("loading"):
                self._scheduler = components.load(config.checkpoint, "scheduler")
                self._denoisers, self._step_cache = loading.load_denoisers(config, self._world.device, log)

    @property
    def _experts(self) -> dict[str, Any]:
        return {} if self._denoisers is None else self._denoisers.models

    def run(
        self, request: CheckedRequest, progress: ProgressCallback, save_latents: Callable[[Tensor], object]
    ) -> tuple[Media | None, Tensor]:
        if (plan := self._make_room(request)) is not None:
            self._log(loading.describe_plan(plan))
        latents = self.denoise(request, progress).cpu()
        if not all(all_gather_json(self._world, bool(latents.isfinite().all()))):
            raise RequestFailed("the latents hold NaN or infinity, so there is no video to decode")
        save_latents(latents)  # before decoding, since a process that runs out of memory may get no chance afterwards
        try:
            with self._log.stage("decoding"):
                frames = self.decode(latents)
        except BaseException:
            save_latents(latents)  # again, in case their folder has been removed meanwhile
            raise
        return None if frames is None else Media([Clip(frames)]), latents

    def denoise(self, checked: CheckedRequest, progress: ProgressCallback) -> Tensor:
        request = checked.request
        if request.from_latents:
            return safetensors.torch.load_file(request.from_latents)["latents"]
        assert self._prompts is not None
        self._prepare_pipeline(request)
        self._log_settings(request)
        with self._log.stage("text encoding") if self._config.stays_loaded else contextlib.nullcontext():
            embeddings = self._prompts.embeddings(request)
        with self._logging_results(request):
            latents = self._call_pipeline(request, embeddings, progress)
        if checked is self._last_denoised:
            self._drop_pipeline()
            self._denoisers = self._step_cache = None
            gc.collect()
        return latents

    def decode(self, latents: Tensor) -> Frames | None:
        """The frames on rank 0, and None on the other ranks."""
        self._vae.to(self._world.device)
        frames = self._wrapped_vae.decode_frames(latents)
        return None if frames is None else frames.numpy()

    def warm_up(self, request: CheckedRequest) -> None:
        two_steps = request.request.updated({"scheduler": "euler", "flow_shift": 1, "num_inference_steps": 2})
        two_steps = two_steps.updated({"boundary_ratio": 0.75} if len(self._experts) == 2 else {})  # one for each
        assert self._prompts is not None
        self._make_room(request)
        self._prepare_pipeline(two_steps)
        self._call_pipeline(two_steps, self._prompts.embeddings(two_steps), lambda *_: None)

    def _load_text_encoder(self, requests: Sequence[CheckedRequest]) -> None:
        """Unless the model stays loaded, all the prompts are encoded now and the encoder is freed."""
        config = self._config
        with self._log.stage("loading the text encoder" if config.stays_loaded else "text encoding"):
            self._prompts = PromptEncoder(config, self._world)
            if not config.stays_loaded:
                plan = None if config.memory is None else config.memory.plan(requests[0].workload)
                self._prompts.place_encoder(offload=plan is not None and plan.offload_text_encoder)
                self._prompts.encode_all([each.request for each in requests])

    def _make_room(self, request: CheckedRequest) -> MemoryPlan | None:
        """Offload what must make room for this request, and set its LoRAs and the VAE's bands. CPU has no plan."""
        denoisers, memory, plan = self._denoisers, self._config.memory, None
        if memory is not None:
            is_last = request is self._last_denoised or denoisers is None
            plan = memory.plan(request.workload, is_last, None if denoisers is None else denoisers.placement)
            self._wrapped_vae.set_bands(plan.encode_bands, plan.decode_bands)
            self._offloads_vae = plan.offload_vae
            if plan.offload_vae:
                self._vae.to("cpu")
        if denoisers is not None:
            loading.prepare_denoisers(denoisers, request, plan, self._drop_pipeline)
        if plan is not None and self._prompts is not None:
            self._prompts.place_encoder(plan.offload_text_encoder)
        return plan

    def _prepare_pipeline(self, request: Request) -> None:
        """TI2V needs one pipeline class for requests with an image and another for those without."""
        config, options, with_image = self._config, self._config.options, bool(request.image_path)
        if self._pipeline is None or isinstance(self._pipeline, diffusers.WanImageToVideoPipeline) != with_image:
            self._drop_pipeline()
            self._pipeline = self._build_pipeline(with_image)
            hides_bar = config.stays_loaded or self._world.rank > 0
            self._pipeline.set_progress_bar_config(disable=hides_bar, desc="denoising")
            settings: dict[str, Any] = {"wire": options.wire, "fuse_norms": options.fuse_norms}
            settings["sparse"] = None if options.sparse_attention is None else Sparse(options.sparse_attention)
            self._pipeline.vae = None  # hidden from `parallelize`: it is already wrapped, and outlives the pipeline
            self._handle = parallelize(self._pipeline, self._mesh, backend=config.backend, **settings)
            self._pipeline.vae = self._vae
        self._pipeline.scheduler = make_solver(self._scheduler, request.scheduler, request.flow_shift)
        default = config.checkpoint.index.get("boundary_ratio")
        boundary = default if request.boundary_ratio is None else request.boundary_ratio
        self._pipeline.register_to_config(boundary_ratio=boundary)

    def _build_pipeline(self, with_image: bool) -> Any:
        """It has no text encoder, since it is given embeddings, and no scheduler, since each request has its own."""
        checkpoint, device, cls = self._config.checkpoint, self._world.device, diffusers.WanPipeline
        parts = {"vae": self._vae, **self._experts} | dict.fromkeys(("tokenizer", "text_encoder", "scheduler"))
        if with_image:
            cls, encoder = diffusers.WanImageToVideoPipeline, components.load(checkpoint, "image_encoder")
            parts["image_encoder"] = encoder and encoder.to(device)
            parts["image_processor"] = components.load(checkpoint, "image_processor")
        expand_timesteps = checkpoint.index.get("expand_timesteps", False)
        return libraries.running_on(cls, device)(**parts, expand_timesteps=expand_timesteps)

    def _drop_pipeline(self) -> None:
        if self._handle is not None:
            self._handle.remove()
        self._pipeline = self._handle = None

    def _call_pipeline(self, request: Request, embeddings: dict[str, Tensor], progress: ProgressCallback) -> Tensor:
        def after_step(pipeline: Any, index: int, timestep: Tensor, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            if self._step_cache is not None:
                self._step_cache.end_step()
            progress(index + 1, pipeline.num_timesteps)
            return tensors

        assert self._denoisers is not None
        images = {}
        if request.image_path:
            images = {"image": request.image_path[0], "last_image": request.last_image_path}
            self._vae.to(self._world.device)
        if self._step_cache is not None:
            self._step_cache.reset()
        if self._handle is not None:
            self._handle.sparse_loss(reset=True)
        with contextlib.ExitStack() as stack:
            stack.callback(self._denoisers.free_gathered_blocks)  # to make room for the decoder
            if self._offloads_vae:
                stack.enter_context(self._before_first_step(lambda: self._vae.to("cpu")))
            return self._pipeline(
                **images,
                **embeddings,
                height=request.height,
                width=request.width,
                num_frames=request.num_frames,
                num_inference_steps=request.num_inference_steps,
                guidance_scale=request.guidance_scale,
                guidance_scale_2=request.guidance_scale_2,
                generator=noise.seeded_generator(self._pipeline.scheduler, request.seed or 0),
                output_type="latent",
                callback_on_step_end=after_step,
            ).frames

    @contextlib.contextmanager
    def _before_first_step(self, action: Callable[[], object]) -> Iterator[None]:
        """The pipeline encodes the image and then denoises. `action` runs between the two."""
        pending = [action]

        def hook(*_: object) -> None:
            if pending:
                pending.pop()()

        with contextlib.ExitStack() as hooks:
            for expert in self._experts.values():
                hooks.enter_context(expert.register_forward_pre_hook(hook, prepend=True))
            yield

    def _is_high_noise(self, timestep: Tensor) -> bool:
        """Whether the first expert runs this timestep."""
        boundary = self._pipeline.config.boundary_ratio
        return boundary is None or bool(timestep >= boundary * self._pipeline.scheduler.config.num_train_timesteps)

    def _log_settings(self, request: Request) -> None:
        log, scheduler = self._log, self._pipeline.scheduler
        size = f"{request.width}x{request.height}, {request.num_frames} frames"
        log(f"video: {size}, {request.num_inference_steps} steps, {request.fps:g} fps")
        shift = scheduler.config.get("flow_shift", scheduler.config.get("shift", 1))
        log(f"scheduler: {type(scheduler).__name__}, flow shift {shift:g}")
        if request.negative_prompt is None:
            log("guidance: off")
        else:
            second = "" if request.guidance_scale_2 is None else f", then {request.guidance_scale_2:g} at low noise"
            log(f"guidance: {request.guidance_scale:g}{second}; negative prompt: {request.negative_prompt!r}")

    @contextlib.contextmanager
    def _logging_results(self, request: Request) -> Iterator[None]:
        """Around the pipeline's call: log the times of its two stages, and what the lossy speed-ups did."""
        log, times = self._log, [self._log.now()]
        with self._before_first_step(lambda: times.append(log.now())):
            yield
        (start, first_step), timesteps = times, self._pipeline.scheduler.timesteps
        seconds = log.now() - first_step
        if request.image_path:
            log.record("image encoding", first_step - start)
        log.record("denoising", seconds, f", {seconds / len(timesteps):.3f} s per step")
        if len(self._experts) == 2:
            high = sum(map(self._is_high_noise, timesteps.cpu()))
            log(f"experts: {high} steps at high noise, {len(timesteps) - high} at low noise")
        if self._step_cache is not None:
            for line in self._step_cache.report(self._world):
                log(line)
        if self._handle is not None and self._config.options.sparse_attention is not None:
            loss = self._handle.sparse_loss()
            log(str(loss or "sparse attention never applied: the early steps and blocks are dense"))
