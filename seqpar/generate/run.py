"""One rank's part of `seqpar generate`."""

import contextlib
import gc
import resource
import sys
import time
from collections.abc import Iterator
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ..comm import Comm, distributed
from ..comm.agreement import share
from ..mesh import Mesh, init
from ..models import parallelize
from ..models.wan.vae import WrappedVae
from . import loading
from .placement import release
from .request import Request

_GPU_ONLY = (
    "text_encoder_cpu_offload",
    "dit_cpu_offload",
    "dit_layerwise_offload",
    "vae_cpu_offload",
    "pin_cpu_memory",
)


class Log:
    """Rank 0 speaks for the job."""

    def __init__(self, world: Comm) -> None:
        self._world = world

    def __call__(self, message: str) -> None:
        if self._world.rank == 0:
            print(f"seqpar: {message}", flush=True)

    def now(self) -> float:
        if self._world.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = self.now()
        yield
        self(f"{name}: {self.now() - start:.2f} s")


@torch.no_grad()
def run(request: Request) -> None:
    flags, checkpoint = request.flags, request.checkpoint
    mesh = init(*request.degrees, timeout=flags.dist_timeout)
    world = distributed.world()
    log = Log(world)
    loading.quiet_libraries()
    _announce(request, mesh, log)
    vae = loading.load_vae(request, world.device)

    if flags.from_latents:
        WrappedVae(vae, mesh.groups.replica).attach()
        _finish(request, 0, safetensors.torch.load_file(flags.from_latents)["latents"], vae, world, log)
    else:
        with log.stage("text encoding"):
            embeddings = loading.encode_prompts(request, world.device) if world.rank == 0 else None
        with log.stage("loading"):
            pipeline = loading.load_pipeline(request, vae, world)
            parallelize(pipeline, mesh, backend=flags.attention_backend, wire=flags.wire, fuse_norms=flags.fuse_norms)
        pipeline.set_progress_bar_config(disable=world.rank > 0, desc="denoising")
        negative = loading.share_prompt(embeddings, 0, request, world)
        for index in range(len(request.prompts)):
            prompt = loading.share_prompt(embeddings, 1 + index, request, world)
            latents = _denoise(request, pipeline, prompt, negative, log)
            # Make room for the decoder.
            release([getattr(pipeline, name) for name in checkpoint.experts])
            if index + 1 == len(request.prompts):
                pipeline.register_modules(**dict.fromkeys(checkpoint.experts))
                gc.collect()
            _finish(request, index, latents, vae, world, log)

    cuda = world.device.type == "cuda"
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = max(share(world, torch.cuda.max_memory_allocated() if cuda else resident))
    log(f"peak memory: {peak / 1e9:.2f} GB a rank ({'GPU' if cuda else 'resident on the host'})")


def _announce(request: Request, mesh: Mesh, log: Log) -> None:
    if request.checkpoint.built_in:
        log("no --model-path, so this is the small built-in Wan2.2 model, which knows only prompts of the form")
        log("  'a red|green|blue|yellow circle|square moving left|right|up|down'")
    log(f"mesh: ulysses {mesh.ulysses} x ring {mesh.ring} x cfg {mesh.cfg}, on {mesh.device.type}")
    if not request.flags.from_latents:
        log(f"video: {request.width}x{request.height}, {request.frames} frames, {request.steps} steps")
        log(f"seed: {request.seed}")
    idle = [f"--{name.replace('_', '-')}" for name in _GPU_ONLY if getattr(request.flags, name)]
    if idle and mesh.device.type != "cuda":
        log(f"{', '.join(idle)}: no effect on CPU")
    elif request.flags.pin_cpu_memory and loading.placement(request, mesh.device) in ("resident", "sharded"):
        log("--pin-cpu-memory: no effect, as only offloaded transformer weights are pinned")


def _denoise(request: Request, pipeline: Any, prompt: Tensor, negative: Tensor, log: Log) -> Tensor:
    flags, marks = request.flags, [log.now()]

    def first_pass(*_: object) -> None:
        if len(marks) == 1:
            marks.append(log.now())
            if flags.vae_cpu_offload:
                pipeline.vae.to("cpu")

    pipeline.vae.to(prompt.device)
    hooks = [getattr(pipeline, name).register_forward_pre_hook(first_pass) for name in request.checkpoint.experts]
    (latents,) = pipeline(
        **({} if request.image is None else {"image": request.image}),
        prompt_embeds=prompt,
        negative_prompt_embeds=negative,
        height=request.height,
        width=request.width,
        num_frames=request.frames,
        num_inference_steps=request.steps,
        guidance_scale=request.guidance,
        guidance_scale_2=flags.guidance_scale_2,
        generator=torch.Generator().manual_seed(request.seed),  # on the host, so the noise is the same on any GPU
        output_type="latent",
        return_dict=False,
    )
    seconds = log.now() - marks[1]
    for hook in hooks:
        hook.remove()
    if request.image is not None:
        log(f"image encoding: {marks[1] - marks[0]:.2f} s")
    log(f"denoising: {seconds:.2f} s, {seconds / request.steps:.3f} s per step")
    return latents


def _finish(request: Request, index: int, latents: Tensor, vae: Any, world: Comm, log: Log) -> None:
    outputs, flags = request.outputs, request.flags
    name = outputs.name(index, request.prompts[index])
    # On disk first, since a decode that runs out of memory may give no chance later.
    kept = outputs.keep_latents(name, latents) if world.rank == 0 else None
    with log.stage("decoding"):
        mean, std = (torch.tensor(x).view(1, -1, 1, 1, 1) for x in (vae.config.latents_mean, vae.config.latents_std))
        video = vae.to(world.device).decode((latents.cpu().float() * std + mean).to(world.device)).sample[0]
    if kept is None:
        return
    if not video.isfinite().all():
        raise RuntimeError("the decoded video holds NaN or infinity")
    with log.stage("writing"):
        frames = (
            (frame / 2 + 0.5).mul(255).round().byte().contiguous().cpu().numpy() for frame in video.permute(1, 2, 3, 0)
        )
        path = outputs.write_video(name, frames, flags.fps)
    if flags.save_latents:
        log(f"saved {kept.replace(path.with_suffix('.latents.safetensors'))}")
    else:
        kept.unlink()
    log(f"saved {path}")
