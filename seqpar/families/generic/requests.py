"""Check a request against any diffusers pipeline, using a copy of the pipeline that has no weights."""

import contextlib
import dataclasses
import inspect
import math
import re
from typing import Any

from seqpar_kernels.errors import UsageError

from ...logs import suppress_warnings
from ...options import sizes
from ...options.declarations import Request
from ...options.spelling import OptionError, current, spell
from ...weights import components
from ..base import CheckedRequest, LoadConfig, RequestSize
from . import pipeline

_HANDLED_BY_SEQPAR = ("seed", "preset", "output_path", "output_file_name")  # these are not passed to the pipeline
_DEFAULT_FPS = 24  # for a pipeline that names none


class _ChecksPassed(Exception):
    """Stops the pipeline's call once its `check_inputs` has returned."""


class GenericRequestChecker:
    def __init__(self, config: LoadConfig) -> None:
        self._config, checkpoint = config, config.checkpoint
        self._class = pipeline.class_of(checkpoint)
        self._defaults = defaults = pipeline.call_defaults(self._class)
        self._empty_pipeline = empty = pipeline.build(self._class, checkpoint, self._empty_component)
        self.makes_video = "num_frames" in defaults
        # Many pipelines that cannot do without an image give it a default of None, so the class's name is read too.
        from_images = re.search(r"(Image|Img)(To|2)|I2V|Edit", self._class.__name__) or "prompt" not in defaults
        self.needs_image = "image" in defaults and bool(from_images or defaults["image"] is inspect.Parameter.empty)
        self.fps: float = defaults.get("frame_rate") or defaults.get("fps") or _DEFAULT_FPS
        self.frames_per_token = _first_int(empty, "vae_scale_factor_temporal", "vae_temporal_compression_ratio")
        latent = _first_int(empty, "vae_scale_factor_spatial", "vae_spatial_compression_ratio", "vae_scale_factor")
        processor = getattr(empty, "video_processor", None) or getattr(empty, "image_processor", None)
        patch = _first_int(getattr(empty, checkpoint.denoisers[0]).config, "patch_size")
        self._side_multiple = math.lcm(
            latent * patch, _first_int(getattr(processor, "config", None), "vae_scale_factor")
        )

    def check(self, request: Request) -> CheckedRequest:
        self._check_names(request)
        notes = self._check_guidance(request)
        image, multiple = request.image_path, self._side_multiple
        preset, shape = sizes.PRESETS[request.preset or "480p"], None if image is None else (image.height, image.width)
        # This refuses a side that the pipeline would round in silence.
        height, width = sizes.video_size(request.height, request.width, preset, shape, multiple)
        if request.preset is not None:
            request = dataclasses.replace(request, height=height, width=width)
        if self.makes_video:
            request = dataclasses.replace(request, fps=request.fps or self.fps)
        call = self._defaults | pipeline.call_arguments(self._class, request) | self._run_check_inputs(request)
        height, width = call.get("height") or height, call.get("width") or width
        size = RequestSize(height, width, call.get("num_frames") or 1, call.get("num_inference_steps") or 1)
        if request.num_frames is not None:
            sizes.token_grid(request.num_frames, height, width, self.frames_per_token, multiple)
        what = f"video: {width}x{height}, {size.frames} frames" if self.makes_video else f"image: {width}x{height}"
        return CheckedRequest(request, size, [*notes, f"{what}, {size.steps} steps, by {self._class.__name__}"])

    def _empty_component(self, name: str) -> Any:
        checkpoint = self._config.checkpoint
        if checkpoint.index[name][0] != "diffusers":
            return None
        if name == "scheduler":
            return components.load(checkpoint, name)
        return components.empty_model(checkpoint, name) if checkpoint.has_weights(name) else None

    def _check_names(self, request: Request) -> None:
        """Refuse an option that the pipeline has no argument for, and a request that lacks one that it needs."""
        arguments, kind = self._defaults.keys(), self._class.__name__
        known = {*_HANDLED_BY_SEQPAR, *(name for name, theirs in pipeline.ARGUMENT_NAMES.items() if arguments & theirs)}
        known |= {"fps"} if self.makes_video else set()
        known |= {"save_latents"} if "callback_on_step_end" in arguments else set()
        known -= set() if "height" in arguments else {"preset"}
        for name in request.given():
            if name not in known:
                is_preset_flag = name == "preset" and current().of(name).startswith("--")
                raise OptionError(str(request.preset) if is_preset_flag else name, f"is not a setting of {kind}")
        if request.prompt is None and "prompt" in arguments:
            raise OptionError("prompt", "is required")
        if request.image_path is None and self.needs_image:
            raise OptionError("image_path", f"is required by {kind}")

    def _check_guidance(self, request: Request) -> list[str]:
        """Returns notes for the log.

        Where a pipeline has both scales, `true_cfg_scale` turns the second pass on, and `guidance_scale` is embedded.
        """
        call = self._defaults | pipeline.call_arguments(self._class, request)
        has_both = "true_cfg_scale" in call
        switch = "true_cfg_scale" if has_both else "guidance_scale"
        is_guided = call.get(switch) is None or call[switch] > 1
        if request.negative_prompt and not is_guided:
            raise OptionError("negative_prompt", f"needs guidance; set {spell(switch)} above 1")
        if has_both and request.true_cfg_scale is not None and is_guided and request.negative_prompt is None:
            raise OptionError("true_cfg_scale", f"needs a {spell('negative_prompt')}, which may be empty")
        has_two_passes = is_guided and (request.negative_prompt is not None or not has_both)
        if self._config.options.enable_cfg_parallel and not has_two_passes:
            reason = f"since {spell('enable_cfg_parallel')} needs guidance"
            raise OptionError(switch, f"must be above 1, with a negative prompt, {reason}")
        is_embedded = self._config.checkpoint.denoiser_config.get("guidance_embeds") is not False
        if has_both and not is_embedded and request.guidance_scale is not None:
            return [f"{spell('guidance_scale')}: no effect, as this model does not embed it"]
        return []

    def _run_check_inputs(self, request: Request) -> dict[str, Any]:
        """Call the pipeline as far as its `check_inputs`. Returns the height and width that it has chosen by then."""
        empty, size = self._empty_pipeline, {}
        if (check := getattr(self._class, "check_inputs", None)) is None:
            return {}

        def check_and_stop(*args: Any, **kwargs: Any) -> None:
            given = inspect.signature(check).bind(empty, *args, **kwargs).arguments
            size.update({name: given[name] for name in ("height", "width") if given.get(name)})
            check(empty, *args, **kwargs)
            raise _ChecksPassed

        empty.check_inputs = check_and_stop
        try:
            # An AttributeError means that it wanted a text encoder or a tokenizer first, which only the ranks have.
            with suppress_warnings(), contextlib.suppress(_ChecksPassed, AttributeError):
                empty(**pipeline.call_arguments(self._class, request))
        except ValueError as error:
            raise UsageError(f"{self._class.__name__} refuses this request: {error}") from None
        return size


def _first_int(owner: object, *names: str) -> int:
    """The first of these attributes that is an integer, or 1."""
    return next((x for name in names if isinstance(x := getattr(owner, name, None), int)), 1)
