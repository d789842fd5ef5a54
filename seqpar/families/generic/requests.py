"""What a pipeline takes, and its defaults, learnt from a copy of it that has no weights."""

import contextlib
import dataclasses
import inspect
import math
import re
from typing import Any

from seqpar_kernels.errors import UsageError

from ...generate.job import Checked, Extent
from ...generate.prepare import Model
from ...logs import muted
from ...options import sizes
from ...options.declarations import Request, flag
from ...weights import components
from . import pipeline

_OURS = ("seed", "preset", "output_path", "output_file_name")  # no argument of a pipeline's
_FPS = 24  # where the pipeline names none


class _ChecksPassed(Exception):
    pass


class PipelineRules:
    def __init__(self, model: Model) -> None:
        self._model, checkpoint = model, model.checkpoint
        self._class = pipeline.class_of(checkpoint)
        self._defaults = takes = pipeline.defaults(self._class)
        self._outline = outline = pipeline.build(self._class, checkpoint, self._part)
        self.makes_video = "num_frames" in takes
        # Many pipelines that cannot do without an image give it a default of None.
        from_images = re.search(r"(Image|Img)(To|2)|I2V|Edit", self._class.__name__) or "prompt" not in takes
        self.needs_image = "image" in takes and bool(from_images or takes["image"] is inspect.Parameter.empty)
        self.fps: float = takes.get("frame_rate") or takes.get("fps") or _FPS
        self.frames_a_token = _first(outline, "vae_scale_factor_temporal", "vae_temporal_compression_ratio")
        latent = _first(outline, "vae_scale_factor_spatial", "vae_spatial_compression_ratio", "vae_scale_factor")
        processor = getattr(outline, "video_processor", None) or getattr(outline, "image_processor", None)
        patch = _first(getattr(outline, checkpoint.experts[0]).config, "patch_size")
        self._pixels_a_token = math.lcm(latent * patch, _first(getattr(processor, "config", None), "vae_scale_factor"))

    def check(self, request: Request) -> Checked:
        self._check_names(request)
        notes = self._check_guidance(request)
        image, multiple = request.image_path, self._pixels_a_token
        assert not isinstance(image, str)
        preset, shape = sizes.PRESETS[request.preset or "480p"], None if image is None else (image.height, image.width)
        size = sizes.video_size(request.height, request.width, preset, shape, multiple)  # pipelines round in silence
        if request.preset is not None:
            request = dataclasses.replace(request, height=size[0], width=size[1])
        if self.makes_video:
            request = dataclasses.replace(request, fps=request.fps or self.fps)
        asked = self._defaults | pipeline.arguments(self._class, request)
        asked |= self._own_checks(request)
        height, width = asked.get("height") or size[0], asked.get("width") or size[1]
        extent = Extent(height, width, asked.get("num_frames") or 1, asked.get("num_inference_steps") or 1)
        if request.num_frames is not None:
            sizes.token_grid(request.num_frames, height, width, self.frames_a_token, multiple)
        what = f"video: {width}x{height}, {extent.frames} frames" if self.makes_video else f"image: {width}x{height}"
        return Checked(request, extent, [*notes, f"{what}, {extent.steps} steps, by {self._class.__name__}"])

    def _part(self, name: str) -> Any:
        checkpoint = self._model.checkpoint
        if checkpoint.index[name][0] != "diffusers":
            return None
        if name == "scheduler":
            return components.load(checkpoint, name)
        return components.skeleton(checkpoint, name) if checkpoint.has_weights(name) else None

    def _check_names(self, request: Request) -> None:
        takes, kind = self._defaults.keys(), self._class.__name__
        known = {*_OURS, *(ours for ours, theirs in pipeline.ARGUMENTS.items() if takes & theirs)}
        known |= {"fps"} if self.makes_video else set()
        known |= {"save_latents"} if "callback_on_step_end" in takes else set()
        known -= set() if "height" in takes else {"preset"}
        for name in request.given():
            if name not in known:
                raise UsageError(
                    f"{flag(str(request.preset) if name == 'preset' else name)} is not a setting of {kind}"
                )
        if request.prompt is None and "prompt" in takes:
            raise UsageError("--prompt or --prompt-path is required")
        if request.image_path is None and self.needs_image:
            raise UsageError(f"--image-path is required by {kind}")

    def _check_guidance(self, request: Request) -> list[str]:
        """Where a pipeline has both scales, the true one switches the second pass on, and the other is embedded."""
        asked = self._defaults | pipeline.arguments(self._class, request)
        has_both = "true_cfg_scale" in asked
        switch = "true_cfg_scale" if has_both else "guidance_scale"
        is_on = asked.get(switch) is None or asked[switch] > 1
        if request.negative_prompt and not is_on:
            raise UsageError(f"--negative-prompt needs guidance; set {flag(switch)} above 1")
        if has_both and request.true_cfg_scale is not None and is_on and request.negative_prompt is None:
            raise UsageError("--true-cfg-scale needs a --negative-prompt, which may be empty")
        if self._model.setup.enable_cfg_parallel and not (
            is_on and (request.negative_prompt is not None or not has_both)
        ):
            raise UsageError(
                f"--enable-cfg-parallel needs guidance; set {flag(switch)} above 1, with a negative prompt"
            )
        is_idle = has_both and self._model.checkpoint.transformer.get("guidance_embeds") is False
        return ["--guidance-scale: no effect, as this model does not embed it"] * (
            is_idle and request.guidance_scale is not None
        )

    def _own_checks(self, request: Request) -> dict[str, Any]:
        """Call the pipeline as far as its `check_inputs`. Returns the size that it has chosen by then."""
        outline, size = self._outline, {}
        if (check := getattr(self._class, "check_inputs", None)) is None:
            return {}

        def check_and_stop(*args: Any, **kwargs: Any) -> None:
            given = inspect.signature(check).bind(outline, *args, **kwargs).arguments
            size.update({name: given[name] for name in ("height", "width") if given.get(name)})
            check(outline, *args, **kwargs)
            raise _ChecksPassed

        outline.check_inputs = check_and_stop
        try:
            # An AttributeError means that it wanted a text encoder or a tokenizer first. The ranks have those.
            with muted(), contextlib.suppress(_ChecksPassed, AttributeError):
                outline(**pipeline.arguments(self._class, request))
        except ValueError as error:
            raise UsageError(f"{self._class.__name__} refuses this request: {error}") from None
        return size


def _first(owner: object, *names: str) -> int:
    """The first of these attributes that is a whole number, or 1."""
    return next((x for name in names if isinstance(x := getattr(owner, name, None), int)), 1)
