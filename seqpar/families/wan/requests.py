"""Check a request against a Wan model, and fill in the model's defaults."""

import dataclasses
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from ...options import sizes
from ...options.declarations import Request
from ...options.spelling import OptionError, spell
from ...planning.model_sizes import TEXT_TOKENS
from ...weights.sources import Source
from ..base import CheckedRequest, LoadConfig, RequestSize, keep_at_most
from .checkpoints import WanConfigs, is_built_in
from .recipes import Recipe, recipe_for

_DEMO_PROMPT = "a red circle moving right"
_DEMO_WORDS = ("red", "green", "blue", "yellow"), ("circle", "square"), ("left", "right", "up", "down")
_DEMO_RECIPE = Recipe(steps=12, guidance=3.0, frames=17)
_DEMO_SIZE = 80, 80


class WanRequestChecker:
    makes_video = True

    def __init__(self, config: LoadConfig) -> None:
        self._checkpoint, self._cfg_parallel = config.checkpoint, config.options.enable_cfg_parallel
        self._configs = configs = WanConfigs.of(config.checkpoint)
        self._is_built_in = is_built_in(config.checkpoint.folder)
        self._recipe = _DEMO_RECIPE if self._is_built_in else recipe_for(configs.index, configs.transformer)
        self.frames_per_token = configs.frames_per_token
        self.fps: float = self._recipe.fps
        self.argument_defaults: Mapping[str, Any] = {}
        demos = ("a {} {} moving {}".format(*words) for words in itertools.product(*_DEMO_WORDS))
        self.known_prompts = tuple(demos) if self._is_built_in else ()
        # Wan2.1 also embeds the images with CLIP, and only its first-and-last-frame model has positions for two.
        self._needs_last_image = bool(configs.transformer.get("pos_embed_seq_len"))
        embeds_one_image = configs.transformer.get("image_dim") and not self._needs_last_image
        has = {
            "image_path": configs.needs_image or configs.per_token_timesteps,
            "last_image_path": configs.needs_image and not (configs.per_token_timesteps or embeds_one_image),
            **dict.fromkeys(("guidance_scale_2", "boundary_ratio"), len(config.checkpoint.denoisers) == 2),
            **dict.fromkeys(("true_cfg_scale", "mask_path", "video_path", "audio_path"), False),
        }
        self.options = {name for name in Request.options() if has.get(name, True)}

    def check_defaults(self, defaults: Request) -> CheckedRequest:
        blank = Image.new("RGB", (832, 480))
        sample = Request("a sample", (blank,) * self._configs.needs_image, blank if self._needs_last_image else None)
        return self.check(dataclasses.replace(sample, **defaults.given()))

    def check(self, request: Request) -> CheckedRequest:
        recipe, saved_size = self._recipe, None
        if request.prompt is None and not (self._is_built_in or request.from_latents):
            raise OptionError("prompt", "is required")
        if request.true_cfg_scale is not None:
            raise OptionError("true_cfg_scale", f"is not one of Wan's settings; use {spell('guidance_scale')}")
        for name in {"mask_path", "video_path", "audio_path"} & request.given().keys():
            raise OptionError(
                name, f"is not a setting of {self._checkpoint.pipeline_name}; Wan's VACE takes a video and a mask"
            )
        for name, value in (request.pipeline_args or {}).items():
            if name != "max_sequence_length" or type(value) is not int or not 0 < value <= TEXT_TOKENS:
                takes = f"Wan takes only max_sequence_length, from 1 to {TEXT_TOKENS}"
                raise OptionError("pipeline_args", f": {takes}; got {name}={value!r:.80}")
        request, notes = keep_at_most(1, "image_path", request, "Wan")
        if request.from_latents:
            path, saved_size = self._read_latents_header(request.from_latents)
            request = dataclasses.replace(request, from_latents=path)
        self._check_images(request)

        frames = recipe.frames if request.num_frames is None else request.num_frames
        steps = request.num_inference_steps or recipe.steps
        prompt = "" if request.from_latents else _DEMO_PROMPT
        request = dataclasses.replace(
            Request(prompt, num_frames=frames, fps=self.fps, num_inference_steps=steps), **request.given()
        )
        height, width = self._size(request, frames)
        request = self._with_schedule(self._with_guidance(dataclasses.replace(request, height=height, width=width)))
        notes += [f"the defaults are Wan's own for {recipe.name}"] if recipe.name else []
        return CheckedRequest(request, RequestSize(*(saved_size or (height, width, frames)), steps), notes)

    def _read_latents_header(self, given: str) -> tuple[str, tuple[int, int, int]]:
        """The file's absolute path, and the height, width and frames of the video that it decodes to."""
        path, configs = Path(given).expanduser().absolute(), self._configs
        latents = Source("from_latents", path.parent).header(path.name).tensors.get("latents")
        if latents is None or len(latents.shape) != 5 or latents.shape[:2] != (1, configs.latent_channels):
            raise OptionError("from_latents", f"{given!r} holds no latents of this model's VAE")
        (frames, rows, columns), scale = latents.shape[2:], configs.pixels_per_latent
        return str(path), (rows * scale, columns * scale, (frames - 1) * configs.frames_per_token + 1)

    def _check_images(self, request: Request) -> None:
        configs = self._configs
        if not request.image_path and configs.needs_image and not request.from_latents:
            raise OptionError("image_path", "is required: this model is image-to-video")
        if request.image_path and "image_path" not in self.options:
            raise OptionError("image_path", "cannot be used: this model is text-to-video only")
        if request.last_image_path is None:
            if self._needs_last_image and not request.from_latents:
                raise OptionError("last_image_path", "is required: this model takes a first and a last frame")
            return
        if "last_image_path" not in self.options:
            raise OptionError("last_image_path", "cannot be used: this model would ignore it. I2V-A14B takes one")
        if request.num_frames == 1:
            raise OptionError("last_image_path", "needs more than one frame")

    def _size(self, request: Request, frames: int) -> tuple[int, int]:
        configs, image = self._configs, next(iter(request.image_path), None)
        preset = sizes.PRESETS[request.preset or ("720p" if configs.per_token_timesteps else "480p")]
        if self._is_built_in and request.preset is None:
            preset = _DEMO_SIZE
        shape = None if image is None else (image.height, image.width)
        height, width = sizes.video_size(request.height, request.width, preset, shape, configs.pixels_per_token)
        grid = sizes.token_grid(frames, height, width, configs.frames_per_token, configs.pixels_per_token)
        limit = configs.transformer.get("rope_max_seq_len", 1024)
        for name, tokens in zip(("num_frames", "height", "width"), grid):
            if tokens > limit and not request.from_latents:
                raise OptionError(name, f"gives {tokens} tokens along its axis, and the model takes at most {limit}")
        for name, side in (("height", height), ("width", width)):
            if side % 16:  # diffusers' pipelines ask for this, whatever the VAE
                raise OptionError(name, f"must be a multiple of 16, got {side}")
        return height, width

    def _with_guidance(self, request: Request) -> Request:
        recipe, scale = self._recipe, request.guidance_scale
        has_boundary = self._configs.index.get("boundary_ratio") is not None or request.boundary_ratio is not None
        if request.guidance_scale_2 is not None and not has_boundary:
            raise OptionError("guidance_scale_2", "is for a second expert, and this model has only one")
        if scale is None or scale > 1:
            defaults = Request(negative_prompt=recipe.negative_prompt)
            if scale is None:  # a scale that is given alone applies to both experts
                defaults = defaults.updated({"guidance_scale": recipe.guidance, "guidance_scale_2": recipe.guidance_2})
            return dataclasses.replace(defaults, **request.given())
        # diffusers turns guidance on or off for both experts according to the first scale.
        if self._cfg_parallel:
            raise OptionError("guidance_scale", f"must be above 1, since {spell('enable_cfg_parallel')} needs guidance")
        if request.negative_prompt or (request.guidance_scale_2 or 0) > 1:
            name = "negative_prompt" if request.negative_prompt else "guidance_scale_2"
            raise OptionError(name, f"needs guidance, which {spell('guidance_scale', scale)} turns off; set it above 1")
        return dataclasses.replace(request, negative_prompt=None)

    def _with_schedule(self, request: Request) -> Request:
        if request.boundary_ratio is not None and len(self._checkpoint.denoisers) < 2:
            raise OptionError("boundary_ratio", "divides the steps between two experts, and this model has only one")
        config = self._checkpoint.config("scheduler")
        if request.flow_shift is None:
            return dataclasses.replace(request, flow_shift=self._recipe.shift_for(config))
        has_fixed_shift = config.get("use_flow_sigmas", "shift" in config) and not config.get("use_dynamic_shifting")
        if request.scheduler is None and not has_fixed_shift:
            kind = config.get("_class_name")
            raise OptionError("flow_shift", f": this model's {kind} has no fixed shift; add {spell('scheduler')}")
        return request
