"""The `ModelRules` of Wan's main pipelines. They follow from its configs and its makers' recipes, with no dry run."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...media.values import BlankImage
from ...options import sizes
from ...options.declarations import Request
from ...options.spelling import OptionError, spell
from ...weights.checkpoint import Checkpoint
from ...weights.sources import Source
from .. import prompt_limits
from ..base import CheckedRequest, Guidance, InputFit, RequestSize, keep_at_most
from ..flow_shift import shift_key
from .checkpoints import WanConfigs, is_built_in
from .model_sizes import TEXT_TOKENS
from .recipes import Recipe, recipe_for

_DEMO_PROMPT = "a red circle moving right"
_DEMO_WORDS = ("red", "green", "blue", "yellow"), ("circle", "square"), ("left", "right", "up", "down")
_DEMO_RECIPE = Recipe(steps=12, guidance=3.0, frames=17)
_DEMO_SIZE = 80, 80
_DEMO_NOTES = [
    "this is the small built-in Wan2.2 model, which knows only prompts of the form",
    "  'a red|green|blue|yellow circle|square moving left|right|up|down'",
]
_SCHEDULER_CLASSES = {"euler": "Euler", "unipc": "UniPCMultistepScheduler"}


class WanRules:
    makes_video = True

    def __init__(self, configs: WanConfigs, checkpoint: Checkpoint | None = None) -> None:
        """With no `checkpoint` there is no tokenizer, so prompts are not checked."""
        self._configs = configs
        self._checkpoint = checkpoint
        is_demo = checkpoint is not None and is_built_in(checkpoint.folder)
        self._is_demo = is_demo
        self._recipe = _DEMO_RECIPE if is_demo else recipe_for(configs.index, configs.transformer)
        self.name = str(configs.index["_class_name"])
        self.frames_per_token = configs.frames_per_token
        self.fps: float = self._recipe.fps
        self.needs_prompt = not is_demo
        self.argument_defaults: Mapping[str, Any] = {"max_sequence_length": TEXT_TOKENS}
        demos = ("a {} {} moving {}".format(*words) for words in itertools.product(*_DEMO_WORDS))
        self.known_prompts = tuple(demos) if is_demo else ()
        # Wan2.1 also embeds the images with CLIP, and only its first-and-last-frame model has positions for two.
        self._needs_last_image = bool(configs.transformer.get("pos_embed_seq_len"))
        self.refusals: Mapping[str, str] = self._refusals()
        self.options = Request.options().keys() - self.refusals.keys()

    @staticmethod
    def of(checkpoint: Checkpoint) -> "WanRules":
        return WanRules(WanConfigs.of(checkpoint), checkpoint)

    def sample(self, defaults: Request) -> CheckedRequest:
        blank = BlankImage(*self._preset(defaults))
        images = (blank,) if self._configs.needs_image else ()
        sample = Request("a sample", images, blank if self._needs_last_image else None)
        return self.complete(dataclasses.replace(sample, **defaults.given()))

    def complete(self, request: Request) -> CheckedRequest:
        self._check_pipeline_args(request)
        request, notes = keep_at_most(1, "image_path", request, "Wan")
        if request.from_latents:
            path, saved_size = self._read_latents_header(request.from_latents)
            request = dataclasses.replace(request, from_latents=path)
        self._check_images(request)
        self._check_prompts(request)

        recipe = self._recipe
        frames = recipe.frames if request.num_frames is None else request.num_frames
        steps = request.num_inference_steps or recipe.steps
        prompt = "" if request.from_latents else _DEMO_PROMPT
        defaults = Request(prompt, num_frames=frames, fps=self.fps, num_inference_steps=steps)
        request = dataclasses.replace(defaults, **request.given())
        height, width = self._size(request, frames)
        request = dataclasses.replace(request, height=height, width=width)
        request = self._with_flow_shift(self._with_guidance(request))

        size = RequestSize(*(saved_size if request.from_latents else (height, width, frames)), steps)
        is_guided = request.negative_prompt is not None
        guidance = Guidance("guidance_scale", is_guided, is_guided)
        fit = InputFit((height, width))
        pictures = {"image": next(iter(request.image_path), None), "last image": request.last_image_path}
        crops = {name: x and sizes.describe_crop((x.height, x.width), (height, width)) for name, x in pictures.items()}
        notes += self._describe(request) + [f"the {name} {crop}" for name, crop in crops.items() if crop]
        return CheckedRequest(request, size, notes, total_steps=steps, guidance=guidance, input_fit=fit)

    def _refusals(self) -> dict[str, str]:
        configs = self._configs
        for_vace = f"is not a setting of {self.name}; Wan's VACE takes a video and a mask"
        refusals = dict.fromkeys(("mask_path", "video_path", "audio_path"), for_vace)
        refusals["true_cfg_scale"] = "is not one of Wan's settings; set the guidance scale instead"
        if not (configs.needs_image or configs.per_token_timesteps):
            refusals["image_path"] = "cannot be used: this model is text-to-video only"
        embeds_one_image = configs.transformer.get("image_dim") and not self._needs_last_image
        if not configs.needs_image or configs.per_token_timesteps or embeds_one_image:
            refusals["last_image_path"] = "cannot be used: this model would ignore it. I2V-A14B takes one"
        if configs.experts < 2:
            refusals["boundary_ratio"] = "divides the steps between two experts, and this model has only one"
        if configs.experts < 2 and configs.index.get("boundary_ratio") is None:
            refusals["guidance_scale_2"] = "is for a second expert, and this model has only one"
        return refusals

    def _check_pipeline_args(self, request: Request) -> None:
        for name, value in (request.pipeline_args or {}).items():
            if name != "max_sequence_length" or type(value) is not int or not 0 < value <= TEXT_TOKENS:
                takes = f"Wan takes only max_sequence_length, from 1 to {TEXT_TOKENS}"
                raise OptionError("pipeline_args", f": {takes}; got {name}={value!r:.80}")

    def _read_latents_header(self, given: str) -> tuple[str, tuple[int, int, int]]:
        """The file's absolute path, and the height, width and frames of the video that it decodes to."""
        path = Path(given).expanduser().absolute()
        configs = self._configs
        latents = Source("from_latents", path.parent).header(path.name).tensors.get("latents")
        if latents is None or len(latents.shape) != 5 or latents.shape[:2] != (1, configs.latent_channels):
            raise OptionError("from_latents", f"{given!r} holds no latents of this model's VAE")
        frames, rows, columns = latents.shape[2:]
        scale = configs.pixels_per_latent
        return str(path), (rows * scale, columns * scale, (frames - 1) * configs.frames_per_token + 1)

    def _check_images(self, request: Request) -> None:
        if request.from_latents:
            return
        if self._configs.needs_image and not request.image_path:
            raise OptionError("image_path", "is required: this model is image-to-video")
        if self._needs_last_image and request.last_image_path is None:
            raise OptionError("last_image_path", "is required: this model takes a first and a last frame")
        if request.last_image_path is not None and request.num_frames == 1:
            raise OptionError("last_image_path", "needs more than one frame")

    def _check_prompts(self, request: Request) -> None:
        limit = (request.pipeline_args or {}).get("max_sequence_length", TEXT_TOKENS)
        for option in ("prompt", "negative_prompt") if self._checkpoint is not None else ():
            text = getattr(request, option)
            if text and text != self._recipe.negative_prompt and prompt_limits.most_tokens(text) > limit:
                from diffusers.pipelines.wan.pipeline_wan import prompt_clean

                reader = prompt_limits.Reader(self._tokenizer, limit)
                prompt_limits.check(option, prompt_clean(text), [reader], lambda tokens: tokens <= TEXT_TOKENS)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        from ...weights import components

        assert self._checkpoint is not None
        self._checkpoint.fetch_small_files(["tokenizer"])
        return components.load(self._checkpoint, "tokenizer")

    def _preset(self, request: Request) -> tuple[int, int]:
        if request.preset is not None:
            return sizes.PRESETS[request.preset]
        if self._is_demo:
            return _DEMO_SIZE
        return sizes.PRESETS["720p" if self._configs.per_token_timesteps else "480p"]

    def _size(self, request: Request, frames: int) -> tuple[int, int]:
        configs = self._configs
        image = next(iter(request.image_path), None)
        preset = self._preset(request)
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
        """The request has a negative prompt afterwards if, and only if, it is guided."""
        has_boundary = self._configs.index.get("boundary_ratio") is not None or request.boundary_ratio is not None
        if request.guidance_scale_2 is not None and not has_boundary:
            raise OptionError("guidance_scale_2", f"is for the second expert, which needs a {spell('boundary_ratio')}")
        if request.guidance_scale is not None and request.guidance_scale <= 1:
            return dataclasses.replace(request, negative_prompt=None)
        recipe = self._recipe
        defaults = Request(negative_prompt=recipe.negative_prompt)
        if request.guidance_scale is None:  # a scale that is given alone applies to both experts
            defaults = dataclasses.replace(defaults, guidance_scale=recipe.guidance, guidance_scale_2=recipe.guidance_2)
        return dataclasses.replace(defaults, **request.given())

    def _with_flow_shift(self, request: Request) -> Request:
        config = self._configs.scheduler
        if request.flow_shift is None:
            return dataclasses.replace(request, flow_shift=self._recipe.shift_for(config))
        if request.scheduler is None and shift_key(config) is None:
            kind = config.get("_class_name")
            raise OptionError("flow_shift", f": this model's {kind} has no fixed shift; add {spell('scheduler')}")
        return request

    def _describe(self, request: Request) -> list[str]:
        """Lines for the log, which say what the defaults have made of the request."""
        lines = list(_DEMO_NOTES) if self._is_demo else []
        if self._recipe.name:
            lines.append(f"the defaults are Wan's own for {self._recipe.name}")
        size = f"{request.width}x{request.height}, {request.num_frames} frames"
        lines.append(f"video: {size}, {request.num_inference_steps} steps, {request.fps:g} fps")
        config = self._configs.scheduler
        scheduler = _SCHEDULER_CLASSES[request.scheduler] if request.scheduler else config.get("_class_name")
        shift = request.flow_shift or config.get("flow_shift", config.get("shift", 1))
        lines.append(f"scheduler: {scheduler}, flow shift {shift:g}")
        if request.negative_prompt is None:
            return [*lines, "guidance: off"]
        second = "" if request.guidance_scale_2 is None else f", then {request.guidance_scale_2:g} at low noise"
        return [*lines, f"guidance: {request.guidance_scale:g}{second}; negative prompt: {request.negative_prompt!r}"]
