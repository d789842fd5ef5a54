"""Wan's stages on one rank: prompts encoded once for all ranks, diffusers' own denoising loop, and the decoder."""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from typing import Any

import accelerate
import diffusers
import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ...comm import Comm
from ...mesh import Mesh
from ...models import parallelize
from ...models.api import Handle
from ...models.wan.solvers import make_solver
from ...models.wan.vae import WrappedVae
from .. import components, noise
from ..job import Job
from ..log import Log
from ..model import Model
from ..placement import release
from ..settings import Request
from . import loading
from .step_cache import StepCache

TEXT_TOKENS = 512  # as the pipelines pad their prompts


class Prompts:
    """Rank 0 holds the text encoder, and all ranks get its embeddings."""

    def __init__(self, model: Model, world: Comm, only: Sequence[str]) -> None:
        """The texts in `only` are encoded at once, and the encoder is freed."""
        self._model, self._world = model, world
        self._known: dict[str, Tensor] = {}
        if world.rank > 0:
            return
        encoder = components.load(model.checkpoint, "text_encoder", model.dtype)
        if model.setup.text_encoder_cpu_offload and model.device == "cuda":
            accelerate.cpu_offload(encoder, world.device)  # each layer visits the GPU while it runs
        else:
            encoder.to(world.device)
        tokenizer = components.load(model.checkpoint, "tokenizer")
        self._pipeline = diffusers.WanPipeline(tokenizer, encoder, vae=None, scheduler=None)
        self._known = {text: self._encode(text) for text in dict.fromkeys(only)}
        del self._pipeline, encoder
        gc.collect()

    def share(self, text: str) -> Tensor:
        mine = torch.empty(1, TEXT_TOKENS, self._model.checkpoint.transformer.get("text_dim", 4096))
        if self._world.rank == 0:
            mine = self._known[text]
        return self._world.broadcast(mine.to(self._world.device, self._model.dtype))

    def _encode(self, text: str) -> Tensor:
        options = {"do_classifier_free_guidance": False, "max_sequence_length": TEXT_TOKENS}
        return self._pipeline.encode_prompt(text, device=self._world.device, **options)[0].cpu()


def _texts(request: Request) -> dict[str, str]:
    """By the pipeline's argument. There is no negative prompt without guidance."""
    texts = {"prompt_embeds": request.prompt, "negative_prompt_embeds": request.negative_prompt}
    return {name: text for name, text in texts.items() if text is not None}


class WanRunner:
    def __init__(self, model: Model, mesh: Mesh, world: Comm, log: Log, only: Sequence[Job]) -> None:
        self._model, self._mesh, self._world, self._log = model, mesh, world, log
        self._vae = loading.load_vae(model, world.device)
        self._wrapped_vae = WrappedVae(self._vae, mesh.groups.replica)
        self._wrapped_vae.attach()
        self._experts: dict[str, Any] = {}
        self._pipeline: Any = None
        self._handle: Handle | None = None
        self._cache: StepCache | None = None
        denoising = [job for job in only if not job.request.from_latents]
        self._last = denoising[-1] if denoising else None
        if not denoising:
            return
        with log.stage("text encoding"):
            self._prompts = Prompts(model, world, [text for job in denoising for text in _texts(job.request).values()])
        with log.stage("loading"):
            self._scheduler = components.load(model.checkpoint, "scheduler")
            self._experts, self._cache = loading.load_experts(model, world.device, log)

    def denoise(self, job: Job) -> Tensor:
        request = job.request
        if request.from_latents:
            return safetensors.torch.load_file(request.from_latents)["latents"]
        self._prepare_pipeline(request)
        self._describe(job)
        with self._timed(request):
            latents = self._call_pipeline(request)
        if job is self._last:
            self._drop_pipeline()
            self._experts, self._cache = {}, None
            gc.collect()
        return latents

    def warm_up(self, job: Job) -> None:
        """A step of each expert, at the job's size."""
        request = job.request.updated({"scheduler": "euler", "flow_shift": 1, "num_inference_steps": 2})
        request = request.updated({"boundary_ratio": 0.75} if len(self._experts) == 2 else {})
        self._prepare_pipeline(request)
        self._call_pipeline(request)

    def _call_pipeline(self, request: Request) -> Tensor:
        embeddings = {name: self._prompts.share(text) for name, text in _texts(request).items()}
        if self._cache is not None:
            self._cache.reset()
        try:
            return self._pipeline(
                **(
                    {}
                    if request.image_path is None
                    else {"image": request.image_path, "last_image": request.last_image_path}
                ),
                **embeddings,
                height=request.height,
                width=request.width,
                num_frames=request.num_frames,
                num_inference_steps=request.num_inference_steps,
                guidance_scale=request.guidance_scale,
                guidance_scale_2=request.guidance_scale_2,
                generator=noise.seed(self._pipeline.scheduler, request.seed or 0),
                output_type="latent",
                callback_on_step_end=self._after_step,
            ).frames
        finally:
            release(list(self._experts.values()))  # make room for the decoder

    def _after_step(self, pipeline: Any, index: int, timestep: Tensor, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._cache is not None:
            self._cache.note(pipeline.transformer if self._is_noisy(timestep) else pipeline.transformer_2, index + 1)
        return tensors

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
            self._pipeline.set_progress_bar_config(disable=self._world.rank > 0, desc="denoising")
            options: dict[str, Any] = {"wire": setup.wire, "fuse_norms": setup.fuse_norms}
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

    def _describe(self, job: Job) -> None:
        request, log, config = job.request, self._log, self._pipeline.scheduler.config
        if job.recipe is not None:
            log(f"the defaults are Wan's own for {job.recipe}")
        size = f"{request.width}x{request.height}, {request.num_frames} frames"
        log(f"video: {size}, {request.num_inference_steps} steps, {request.fps:g} fps")
        kind = type(self._pipeline.scheduler).__name__
        log(f"scheduler: {kind}, flow shift {config.get('flow_shift', config.get('shift', 1)):g}")
        if request.negative_prompt is None:
            log("guidance: off")
        else:
            second = "" if request.guidance_scale_2 is None else f", then {request.guidance_scale_2:g} at low noise"
            log(f"guidance: {request.guidance_scale:g}{second}; negative prompt: {request.negative_prompt!r}")
        log(f"seed: {request.seed}")

    @contextlib.contextmanager
    def _timed(self, request: Request) -> Iterator[None]:
        """The pipeline encodes the image and then denoises; the first call of an expert lies between the two."""
        log, marks = self._log, [self._log.now()]

        def first_pass(*_: object) -> None:
            if len(marks) == 1:
                marks.append(log.now())
                if self._model.setup.vae_cpu_offload:
                    self._vae.to("cpu")

        self._vae.to(self._world.device)
        with contextlib.ExitStack() as hooks:
            for expert in self._experts.values():
                hooks.enter_context(expert.register_forward_pre_hook(first_pass))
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
