"""What a Wan model takes, and its defaults."""

import dataclasses
from pathlib import Path

from PIL.Image import Image

from seqpar_kernels.errors import UsageError

from ...generate.job import Checked, Extent
from ...generate.prepare import Model
from ...options import sizes
from ...options.declarations import Request
from ...weights.checkpoint import Checkpoint
from ...weights.sources import Source
from .recipes import Recipe, recipe_for

DEMO_PROMPT = "a red circle moving right"
_DEMO_RECIPE = Recipe(steps=12, guidance=3.0, frames=17)


class WanRules:
    makes_video = True

    def __init__(self, model: Model) -> None:
        self._model, checkpoint = model, model.checkpoint
        self._recipe = _DEMO_RECIPE if checkpoint.built_in else recipe_for(checkpoint.index, checkpoint.transformer)
        self.needs_image, self.frames_a_token = checkpoint.needs_image, checkpoint.frames_a_token
        self.fps: float = self._recipe.fps

    def check(self, request: Request) -> Checked:
        checkpoint, recipe, image = self._model.checkpoint, self._recipe, request.image_path
        assert not isinstance(image, str)
        if request.prompt is None and not (checkpoint.built_in or request.from_latents):
            raise UsageError("--prompt or --prompt-path is required")
        if request.true_cfg_scale is not None:
            raise UsageError("--true-cfg-scale is not one of Wan's settings; its --guidance-scale is that")
        if request.from_latents:
            path, saved_size = _latents_file(request.from_latents, checkpoint)
            request = dataclasses.replace(request, from_latents=path)
        _check_image(checkpoint, request, image)
        if request.last_image_path is not None:
            _check_last_image(checkpoint, request)

        frames = recipe.frames if request.num_frames is None else request.num_frames
        steps = request.num_inference_steps or recipe.steps
        prompt = "" if request.from_latents else DEMO_PROMPT
        request = Request(prompt, num_frames=frames, fps=self.fps, num_inference_steps=steps).updated(request.given())
        request = _with_size(request, checkpoint, image)
        request = _with_guidance(request, self._model, recipe)
        request = _with_schedule(request, checkpoint, recipe)
        notes = [f"the defaults are Wan's own for {recipe.name}"] if recipe.name else []
        size = saved_size if request.from_latents else (request.height or 0, request.width or 0, frames)
        return Checked(request, Extent(*size, steps), notes)


def _latents_file(given: str, checkpoint: Checkpoint) -> tuple[str, tuple[int, int, int]]:
    """The file's absolute path, and the height, width and frames of the video that it decodes to."""
    path = Path(given).expanduser().absolute()
    entry = Source("--from-latents", path.parent).header(path.name).tensors.get("latents")
    if entry is None or len(entry.shape) != 5 or entry.shape[:2] != (1, checkpoint.vae.get("z_dim", 16)):
        raise UsageError(f"--from-latents {given!r} holds no latents of this model's VAE")
    (frames, rows, columns), scale = entry.shape[2:], checkpoint.vae.get("scale_factor_spatial") or 8
    return str(path), (rows * scale, columns * scale, (frames - 1) * checkpoint.frames_a_token + 1)


def _check_last_image(checkpoint: Checkpoint, request: Request) -> None:
    config = checkpoint.transformer
    # Of Wan2.1's models, which also see the images through CLIP, only the one made for two has places for both.
    sees_one_image = config.get("image_dim") and not config.get("pos_embed_seq_len")
    if not checkpoint.needs_image or checkpoint.index.get("expand_timesteps") or sees_one_image:
        raise UsageError("--last-image-path cannot be used: this model would ignore it. I2V-A14B takes one")
    if request.num_frames == 1:
        raise UsageError("--last-image-path needs more than one frame")


def _check_image(checkpoint: Checkpoint, request: Request, image: Image | None) -> None:
    if image is None and checkpoint.needs_image and not request.from_latents:
        raise UsageError("--image-path is required: this model is image-to-video")
    if image is not None and not checkpoint.takes_image:
        raise UsageError("--image-path cannot be used: this model is text-to-video only")


def _with_size(request: Request, checkpoint: Checkpoint, image: Image | None) -> Request:
    preset = sizes.PRESETS[request.preset or ("720p" if checkpoint.index.get("expand_timesteps") else "480p")]
    if checkpoint.built_in and request.preset is None:
        preset = (80, 80)
    shape = None if image is None else (image.height, image.width)
    height, width = sizes.video_size(request.height, request.width, preset, shape, checkpoint.pixels_a_token)
    assert request.num_frames is not None
    grid = sizes.token_grid(request.num_frames, height, width, checkpoint.frames_a_token, checkpoint.pixels_a_token)
    if max(grid) > (limit := checkpoint.transformer.get("rope_max_seq_len", 1024)) and not request.from_latents:
        raise UsageError(f"--num-frames, --height and --width give {grid} tokens, and the model takes {limit} a side")
    if height % 16 or width % 16:  # the pipelines' own rule, whatever the VAE
        raise UsageError(f"--height and --width must be multiples of 16, got {height} and {width}")
    return dataclasses.replace(request, height=height, width=width)


def _with_guidance(request: Request, model: Model, recipe: Recipe) -> Request:
    has_boundary = model.checkpoint.index.get("boundary_ratio") is not None or request.boundary_ratio is not None
    if request.guidance_scale_2 is not None and not has_boundary:
        raise UsageError("--guidance-scale-2 is for a second expert, and this model has one")
    defaults = Request(guidance_scale=recipe.guidance, guidance_scale_2=recipe.guidance_2)
    if (scale := request.guidance_scale) is not None:
        defaults = Request()  # given alone, it is for both experts
    if scale is None or scale > 1:
        return dataclasses.replace(defaults, negative_prompt=recipe.negative_prompt).updated(request.given())
    # diffusers switches guidance on or off for both experts by the first scale.
    needing = {
        "--enable-cfg-parallel": model.setup.enable_cfg_parallel,
        "--negative-prompt": request.negative_prompt,
        "--guidance-scale-2": (request.guidance_scale_2 or 0) > 1,
    }
    for name, given in needing.items():
        if given:
            raise UsageError(f"{name} needs guidance, which --guidance-scale {scale} turns off; set it above 1")
    return dataclasses.replace(request, negative_prompt=None)


def _with_schedule(request: Request, checkpoint: Checkpoint, recipe: Recipe) -> Request:
    if request.boundary_ratio is not None and len(checkpoint.experts) < 2:
        raise UsageError("--boundary-ratio divides the steps between two experts, and this model has one")
    config = checkpoint.config("scheduler")
    if request.flow_shift is None:
        return dataclasses.replace(request, flow_shift=recipe.shift_for(config))
    shifts = config.get("use_flow_sigmas", "shift" in config) and not config.get("use_dynamic_shifting")
    if request.scheduler is None and not shifts:
        raise UsageError(f"--flow-shift: this model's {config.get('_class_name')} has no fixed shift; add --scheduler")
    return request
