"""Wan's stages on one rank: prompts encoded once for all ranks, diffusers' own denoising loop, and the decoder."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import diffusers
import numpy as np
import safetensors.torch
from torch import Tensor

from ...comm import Comm
from ...generate.job import Job
from ...generate.prepare import Model
from ...generate.results import Progress
from ...logs import Log
from ...mesh import Mesh
from ...models import Sparse, parallelize
from ...models.api import Handle
from ...options.declarations import Request
from ...planning.fitting import MemoryPlan
from ...weights import components
from ...weights.placement import release, start_streaming
from .. import noise
from . import loading
from .prompts import Prompts
from .solvers import make_solver
from .step_cache import StepCache
from .vae.parallel import WrappedVae


class WanRunner:
    def __init__(self, model: Model, mesh: Mesh, world: Comm, log: Log, only: Sequence[Job] | None) -> None:
        self._model, self._mesh, self._world, self._log = model, mesh, world, log
        self._vae = loading.load_vae(model)
        self._wrapped_vae = WrappedVae(self._vae, mesh.groups.replica)
        self._wrapped_vae.attach()
        self._experts: dict[str, Any] = {}
        self._pipeline: Any = None
        self._handle: Handle | None = None
        self._cache: StepCache | None = None
        self._prompts: Prompts | None = None
        self._placement, self._offloads_vae = model.placement, False
        self._shows_bar = only is not None and world.rank == 0
        denoising = None if only is None else [job for job in only if not job.request.from_latents]
        self._last = denoising[-1] if denoising else None
        if denoising == []:
            return
        with log.stage("loading the text encoder" if denoising is None else "text encoding"):
            self._prompts = Prompts(model, world)
            if denoising is not None:
                plan = None if model.memory is None else model.memory.plan(denoising[0].workload)
                self._prompts.place_encoder(offload=plan is not None and plan.offload_text_encoder)
                self._prompts.encode_all([job.request for job in denoising])
        with log.stage("loading"):
            self._scheduler = components.load(model.checkpoint, "scheduler")
            self._experts, self._cache = loading.load_experts(model, world.device, log)

    def make(self, job: Job, progress: Progress) -> tuple[np.ndarray | None, Tensor]:
        """The frames on rank 0, and the latents."""
        if (plan := self._make_room(job)) is not None:
            self._log(f"memory: {plan.describe()}; modelled to take {plan.describe_memory()}")
        latents = self.denoise(job, progress).cpu()
        keep = job.output.keep_latents if self._world.rank == 0 else lambda _: None
        keep(latents)  # first, since a decode that runs out of memory may give no chance later
        try:
            with self._log.stage("decoding"):
                return self.decode(latents), latents
        except BaseException:
            keep(latents)  # their folder may have gone meanwhile
            raise

    def _make_room(self, job: Job) -> MemoryPlan | None:
        """Move off the GPU whatever this job needs the room of, and set the VAE's bands. There is no plan on CPU."""
        if self._model.memory is None:
            return None
        is_last = job is self._last or not self._experts
        plan = self._model.memory.plan(job.workload, is_last, self._placement)
        self._wrapped_vae.encode_bands, self._wrapped_vae.decode_bands = plan.encode_bands, plan.decode_bands
        self._offloads_vae = plan.offload_vae
        if plan.offload_vae:
            self._vae.to("cpu")
        if plan.placement != self._placement:
            self._drop_pipeline()
            start_streaming(list(self._experts.values()), self._world.device, self._model.setup.pin_cpu_memory)
            self._placement = plan.placement
        if self._prompts is not None:
            self._prompts.place_encoder(plan.offload_text_encoder)
        return plan

    def denoise(self, job: Job, progress: Progress) -> Tensor:
        request = job.request
        if request.from_latents:
            return safetensors.torch.load_file(request.from_latents)["latents"]
        assert self._prompts is not None
        self._prepare_pipeline(request)
        self._describe(request)
        with self._log.stage("text encoding") if self._last is None else contextlib.nullcontext():
            embeddings = self._prompts.share(request)
        with self._timed(request):
            latents = self._call_pipeline(request, embeddings, progress)
        if job is self._last:
            self._drop_pipeline()
            self._experts, self._cache = {}, None
            gc.collect()
        return latents

    def warm_up(self, job: Job) -> None:
        """A step of each expert, at the job's size."""
        request = job.request.updated({"scheduler": "euler", "flow_shift": 1, "num_inference_steps": 2})
        request = request.updated({"boundary_ratio": 0.75} if len(self._experts) == 2 else {})
        assert self._prompts is not None
        self._make_room(job)
        self._prepare_pipeline(request)
        self._call_pipeline(request, self._prompts.share(request), lambda *_: None)

    def _call_pipeline(self, request: Request, embeddings: dict[str, Tensor], progress: Progress) -> Tensor:
        def after_step(pipeline: Any, index: int, timestep: Tensor, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            if self._cache is not None:
                self._cache.note(
                    pipeline.transformer if self._is_noisy(timestep) else pipeline.transformer_2, index + 1
                )
            progress(index + 1, pipeline.num_timesteps)
            return tensors

        images = {"image": request.image_path, "last_image": request.last_image_path}
        if self._cache is not None:
            self._cache.reset()
        if self._handle is not None:
            self._handle.sparse_loss(reset=True)
        if request.image_path is not None:
            self._vae.to(self._world.device)
        with contextlib.ExitStack() as stack:
            stack.callback(release, list(self._experts.values()))  # make room for the decoder
            if self._offloads_vae:
                stack.enter_context(self._before_first_pass(lambda: self._vae.to("cpu")))
            return self._pipeline(
                **({} if request.image_path is None else images),
                **embeddings,
                height=request.height,
                width=request.width,
                num_frames=request.num_frames,
                num_inference_steps=request.num_inference_steps,
                guidance_scale=request.guidance_scale,
                guidance_scale_2=request.guidance_scale_2,
                generator=noise.seed(self._pipeline.scheduler, request.seed or 0),
                output_type="latent",
                callback_on_step_end=after_step,
            ).frames

    @contextlib.contextmanager
    def _before_first_pass(self, action: Callable[[], object]) -> Iterator[None]:
        """The pipeline encodes the image and then denoises. `action` runs between the two."""
        pending = [action]

        def hook(*_: object) -> None:
            if pending:
                pending.pop()()

        with contextlib.ExitStack() as hooks:
            for expert in self._experts.values():
                hooks.enter_context(expert.register_forward_pre_hook(hook, prepend=True))
            yield

    def _is_noisy(self, timestep: Tensor) -> bool:
        """Whether the first expert takes it."""
        boundary = self._pipeline.config.boundary_ratio
        return boundary is None or bool(timestep >= boundary * self._pipeline.scheduler.config.num_train_timesteps)

    def decode(self, latents: Tensor) -> np.ndarray | None:
        """uint8 (frames, height, width, 3), on rank 0."""
        self._vae.to(self._world.device)
        frames = self._wrapped_vae.decode_frames(latents)
        return None if frames is None else frames.numpy()

    def _prepare_pipeline(self, request: Request) -> None:
        """TI2V has one pipeline class for requests with an image and another for those without."""
        setup, index, with_image = self._model.setup, self._model.checkpoint.index, request.image_path is not None
        if self._pipeline is None or isinstance(self._pipeline, diffusers.WanImageToVideoPipeline) != with_image:
            self._drop_pipeline()
            parts = {"vae": self._vae, **self._experts}
            self._pipeline = loading.wan_pipeline(self._model.checkpoint, parts, with_image, self._world.device)
            self._pipeline.set_progress_bar_config(disable=not self._shows_bar, desc="denoising")
            options: dict[str, Any] = {"wire": setup.wire, "fuse_norms": setup.fuse_norms}
            options["sparse"] = None if setup.sparse_attention is None else Sparse(setup.sparse_attention)
            self._pipeline.vae = None  # it is wrapped already, and outlives the pipeline
            self._handle = parallelize(self._pipeline, self._mesh, backend=self._model.backend, **options)
            self._pipeline.vae = self._vae
        self._pipeline.scheduler = make_solver(self._scheduler, request.scheduler, request.flow_shift)
        boundary = index.get("boundary_ratio") if request.boundary_ratio is None else request.boundary_ratio
        self._pipeline.register_to_config(boundary_ratio=boundary)

    def _drop_pipeline(self) -> None:
        if self._handle is not None:
            self._handle.remove()
        self._pipeline = self._handle = None

    def _describe(self, request: Request) -> None:
        log, config = self._log, self._pipeline.scheduler.config
        size = f"{request.width}x{request.height}, {request.num_frames} frames"
        log(f"video: {size}, {request.num_inference_steps} steps, {request.fps:g} fps")
        kind = type(self._pipeline.scheduler).__name__
        log(f"scheduler: {kind}, flow shift {config.get('flow_shift', config.get('shift', 1)):g}")
        if request.negative_prompt is None:
            log("guidance: off")
        else:
            second = "" if request.guidance_scale_2 is None else f", then {request.guidance_scale_2:g} at low noise"
            log(f"guidance: {request.guidance_scale:g}{second}; negative prompt: {request.negative_prompt!r}")

    @contextlib.contextmanager
    def _timed(self, request: Request) -> Iterator[None]:
        log, marks = self._log, [self._log.now()]
        with self._before_first_pass(lambda: marks.append(log.now())):
            yield
        seconds, timesteps = log.now() - marks[1], self._pipeline.scheduler.timesteps
        if request.image_path is not None:
            log.record("image encoding", marks[1] - marks[0])
        log.record("denoising", seconds, f", {seconds / len(timesteps):.3f} s per step")
        if len(self._experts) == 2:
            high = sum(map(self._is_noisy, timesteps.cpu()))
            log(f"experts: {high} steps at high noise, {len(timesteps) - high} at low noise")
        if self._cache is not None:
            for line in self._cache.report(self._world, len(timesteps), guided=request.negative_prompt is not None):
                log(line)
        if self._handle is not None and self._model.setup.sparse_attention is not None:
            log(
                str(
                    self._handle.sparse_loss() or "sparse attention never applied: the early steps and blocks are dense"
                )
            )
