"""The `ModelRules` of any diffusers pipeline, which follow from its signature and from a dry run."""

import dataclasses
import math
import threading
import types
from collections.abc import Mapping
from typing import Any

from PIL import Image

from seqpar_kernels.errors import UsageError

from ...media.decoding import VideoFile
from ...options import sizes
from ...options.declarations import INPUT_OPTIONS, Request
from ...options.spelling import OptionError, spell
from ...planning.traced_model import UNKNOWN
from .. import prompt_limits
from ..base import CheckedRequest, Guidance, InputFit, LoadConfig, RequestSize, keep_at_most
from ..flow_shift import shift_key
from . import arguments, input_fitting, prompt_readers
from .dry_run import DryRun, Outcome, Refusal, Untraceable
from .pipeline import REQUIRED, VIDEO_FIELDS, PipelineClass

_PASSED_BY_SEQPAR = ("generator", "seed", "output_type", "return_dict", "callback_on_step_end", "callback")
_DRY_RUNS_KEPT = 256
_FEWEST_TOKENS = 77  # that any text encoder reads by default, which is CLIP's


class PipelineRules:
    known_prompts: tuple[str, ...] = ()
    refusals: Mapping[str, str] = types.MappingProxyType({})

    def __init__(self, config: LoadConfig) -> None:
        config.checkpoint.fetch_small_files(config.checkpoint.components)
        self._kind = kind = PipelineClass(config.checkpoint)
        is_tiled = config.options.vae_tiling or kind.quirks.only_tiled_vae
        self._dry_run = DryRun(kind, config.family, config.dtype, is_tiled)
        self._outcomes: dict[str, Outcome | Refusal | Untraceable] = {}
        self._readers: dict[str, dict[str, list[prompt_limits.Reader]]] = {}
        self._one_dry_run = threading.Lock()  # a server checks requests in several threads
        empty = self._dry_run.pipeline
        defaults = kind.defaults
        self._embeds_guidance = config.checkpoint.denoiser_config.get("guidance_embeds") is not False
        self.name = kind.name
        self.needs_prompt = "prompt" in defaults
        self.options = arguments.options_of(kind) | {*config.family.more_request_options}
        self.argument_defaults: Mapping[str, Any] = defaults
        self.makes_video = bool(
            self.options & {"num_frames", "video_path"} or {*VIDEO_FIELDS} & {*(kind.output_names or ())}
        )
        self.fps: float = defaults.get("frame_rate") or defaults.get("fps") or getattr(empty, "fps", kind.quirks.fps)
        self.frames_per_token = _first_int(empty, "vae_scale_factor_temporal", "vae_temporal_compression_ratio")
        latent = _first_int(empty, "vae_scale_factor_spatial", "vae_spatial_compression_ratio", "vae_scale_factor")
        processor = getattr(empty, "video_processor", None) or getattr(empty, "image_processor", None)
        patch = getattr(empty, config.checkpoint.denoisers[0]).config.get("patch_size")
        patch = patch[-1] if isinstance(patch, list | tuple) else patch  # a video's patch ends with its width
        patch = patch if isinstance(patch, int) else 1
        self._side_multiple = math.lcm(
            latent * patch, _first_int(getattr(processor, "config", None), "vae_scale_factor")
        )
        self._guider = getattr(empty, "guider", None)
        scheduler = getattr(empty, "scheduler", None)
        has = {
            "fps": self.makes_video,
            "num_frames": "video_path" in self.options,  # it then cuts the video
            "preset": "height" in defaults,
            "save_latents": "callback_on_step_end" in defaults,
            "guidance_scale": hasattr(self._guider, "guidance_scale"),
            "flow_shift": scheduler is not None and shift_key(scheduler.config) is not None,
            "boundary_ratio": empty.config.get("boundary_ratio") is not None,
        }
        self.options |= {"seed", "pipeline_args", *(name for name, present in has.items() if present)}

    def complete(self, request: Request) -> CheckedRequest:
        self._check_pipeline_args(request)
        request, notes = self._completed(request)
        given = arguments.assign(self._kind, request)
        self._check_needs(given)
        request, fit = self._fit_in_time(request, given)
        given = arguments.assign(self._kind, request)
        size = self._nominal_size(request, given)
        guidance = self._true_guidance(request, given)
        fit, call, outcome = self._fit_in_space(request, given, fit)
        notes += input_fitting.notes(input_fitting.lining_up(self._kind.quirks, given), fit)
        if not (isinstance(outcome, Outcome) and not sizes.unmet(request, outcome.shape)):
            self._check_multiples(request, size)  # if that is the cause, this gives the clearer message
        if isinstance(outcome, Refusal):
            raise UsageError(f"{self._kind.name} refuses this request: {outcome.message}{self._unused_inputs(request)}")
        if isinstance(outcome, Outcome) and (unmet := sizes.unmet(request, outcome.shape)):
            raise sizes.SizeNotMade(*unmet, self._kind.name, outcome.shape)
        self._check_prompts(request, call)
        if "true_cfg_scale" not in self._kind.defaults:
            guidance = self._guidance(request, call, outcome)
        elif request.guidance_scale is not None and not self._embeds_guidance:
            notes.append(f"{spell('guidance_scale')}: no effect, as this model does not embed it")
        return dataclasses.replace(self._checked(request, size, notes, outcome, guidance), input_fit=fit)

    def sample(self, defaults: Request) -> CheckedRequest:
        """A default size that does not suit the model, or a needed video, is no fault of the defaults."""
        request = dataclasses.replace(defaults, prompt="a sample" if "prompt" in self.options else None)
        self._check_pipeline_args(request)
        call = arguments.assign(self._kind, request)
        size = self._nominal_size(request, call)
        self._check_multiples(request, size)
        guidance = self._true_guidance(request, call)
        missing = list(map(arguments.option_for, self._missing(call)))
        blank = Image.new("RGB", (size.width, size.height))
        inputs = {
            "image_path": [blank] * missing.count("image_path"),
            "mask_path": blank if "mask_path" in missing else None,
        }
        request = self._completed(
            request.updated({name: x for name, x in inputs.items() if not getattr(request, name)})
        )[0]
        call = arguments.assign(self._kind, request)
        outcome = Untraceable("it needs further inputs") if self._missing(call) else self._outcome(request, call)
        return self._checked(request, size, [], outcome, guidance)

    def _checked(
        self,
        request: Request,
        size: RequestSize,
        notes: list[str],
        outcome: Outcome | Refusal | Untraceable,
        guidance: Guidance | None,
    ) -> CheckedRequest:
        known: dict[str, Any] = {"is_video": self.makes_video, "trace": UNKNOWN}
        if isinstance(outcome, Outcome):
            size = RequestSize(*outcome.shape[1:], outcome.shape[0], size.steps)
            known = {"is_video": outcome.is_video, "trace": outcome.trace, "total_steps": outcome.steps}
            known["denoisers_used"] = outcome.denoisers_used
            what = f"{'video' if outcome.is_video else 'image'}: {sizes.describe(outcome.shape)}"
            notes = [*notes, f"{what}, {size.steps} steps, by {self._kind.name}"]
        else:
            unknown = "so its result's size and its activations are not known in advance"
            notes = [*notes, f"{self._kind.name} cannot run without weights, {unknown} ({outcome.message})"]
        if known["is_video"] and request.fps is None:
            request = dataclasses.replace(request, fps=self.fps)
        return CheckedRequest(request, size, notes, guidance=guidance, **known)

    def _check_pipeline_args(self, request: Request) -> None:
        """Refuse each entry that the pipeline has no argument for, or that seqpar sets itself."""
        kind = self._kind
        for name in request.pipeline_args or ():
            option = arguments.option_for(name)
            if name in _PASSED_BY_SEQPAR or (option in self.options and option not in INPUT_OPTIONS):
                instead = f"; use {spell(option or name)}" if option or name == "seed" else ""
                raise OptionError("pipeline_args", f": {name} is set by seqpar{instead}")
            if name not in kind.defaults:
                others = [x for x in kind.defaults if x not in _PASSED_BY_SEQPAR and not arguments.option_for(x)]
                raise OptionError(
                    "pipeline_args", f": {kind.name} has no argument {name!r}; it has {', '.join(others)}"
                )

    def _completed(self, request: Request) -> tuple[Request, list[str]]:
        """Fit the inputs to the pipeline, and turn a preset into a size. Also returns notes for the log."""
        kind = self._kind
        notes = []
        limited_inputs = () if kind.quirks.reference_classes else ("image_path", "video_path")
        for option in limited_inputs:
            free = [name for name in arguments.names_for(kind, option) if name not in (request.pipeline_args or ())]
            if getattr(request, option) and not free:
                raise OptionError(option, f"sets the same argument as {spell('pipeline_args')} does")
            if not (option == "image_path" and kind.quirks.several_images):
                request, more = keep_at_most(len(free), option, request, kind.name)
                notes += more
        if request.num_frames is not None and not arguments.names_for(kind, "num_frames") and not request.video_path:
            raise OptionError("num_frames", f"cuts the {spell('video_path')} of {kind.name}, and none is given")
        if request.preset is not None:
            first: Any = next(iter((*request.video_path, *request.image_path)), None)
            shape = first and (first.height, first.width)
            preset = sizes.PRESETS[request.preset]
            height, width = sizes.video_size(request.height, request.width, preset, shape, self._side_multiple)
            request = dataclasses.replace(request, height=height, width=width)
        if self.makes_video:  # a result takes the rate of the video that it is made from, so that each frame is used
            video = input_fitting.main_video(arguments.assign(kind, request))
            own_rate = self.fps if video is None else min(max(video.fps, 0.1), 240)
            request = dataclasses.replace(request, fps=request.fps or own_rate)
        videos: Any = request.video_path
        notes += [f"input video: {x.width}x{x.height}, {x.length} frames at {x.fps:.4g} fps" for x in videos]
        return request, notes

    def _fit_in_time(self, request: Request, call: dict[str, Any]) -> tuple[Request, InputFit]:
        """A video keeps its speed. If the result follows it, and no length is given, it sets a shorter one."""
        if (video := input_fitting.main_video(call)) is None or request.fps is None:
            return request, InputFit(None)
        length_names = arguments.names_for(self._kind, "num_frames")
        if length_names and not self._kind.quirks.follows_video:
            return request, InputFit(None, request.fps)
        available = video.at_rate(request.fps).length
        if request.num_frames is not None and request.num_frames > available:
            has = f"{available} frames at {request.fps:.4g} fps"
            raise OptionError("num_frames", f"is {request.num_frames}, and the input video has only {has}")
        frames = request.num_frames
        if frames is None and length_names and isinstance(usual := self._kind.defaults[length_names[0]], int):
            frames = min(usual, (available - 1) // self.frames_per_token * self.frames_per_token + 1)
            request = dataclasses.replace(request, num_frames=frames) if frames < usual else request
        return request, InputFit(None, request.fps, frames)

    def _fit_in_space(
        self, request: Request, given: dict[str, Any], fit: InputFit
    ) -> tuple[InputFit, dict[str, Any], Outcome | Refusal | Untraceable]:
        """The fit with its size, the call with its inputs fitted, and what a dry run makes of that call.

        Where the request and the defaults leave the size to the pipeline, a first dry run shows which it chooses.
        """
        quirks = self._kind.quirks
        call = input_fitting.fitted(quirks, given, fit)
        if not input_fitting.lining_up(quirks, call):
            return fit, call, self._outcome(request, call)
        height, width = ((self._kind.defaults | call).get(name) for name in ("height", "width"))
        if not (type(height) is int and type(width) is int):
            if not isinstance(outcome := self._outcome(request, call), Outcome):
                return fit, call, outcome
            _, height, width = outcome.shape
        fit = fit._replace(size=(height, width))
        call = input_fitting.fitted(quirks, given, fit)
        outcome = self._outcome(request, call)
        if isinstance(outcome, Outcome) and outcome.shape[1:] != fit.size and not sizes.unmet(request, outcome.shape):
            fit = fit._replace(size=outcome.shape[1:])  # the pipeline has rounded the size
            call = input_fitting.fitted(quirks, given, fit)
            outcome = self._outcome(request, call)
        return fit, call, outcome

    def _missing(self, call: dict[str, Any]) -> list[str]:
        needs, defaults = self._kind.quirks.needs, self._kind.defaults
        needs += () if "prompt" in defaults else ("image",)
        return [x for x, default in defaults.items() if x not in call and (default is REQUIRED or x in needs)]

    def _check_needs(self, call: dict[str, Any]) -> None:
        for name in self._missing(call):
            if (option := arguments.option_for(name)) not in self.options:
                raise OptionError("pipeline_args", f"must give {name}, which {self._kind.name} requires")
            names = arguments.names_for(self._kind, str(option))
            order = f"; repeated, it sets {', '.join(names)} in that order" if len(names) > 1 else ""
            raise OptionError(str(option), f"is required by {self._kind.name}, for its {name}{order}")

    def _unused_inputs(self, request: Request) -> str:
        unused = [spell(name) for name in INPUT_OPTIONS if name in self.options and not getattr(request, name)]
        return f" (it can also take {', '.join(unused)})" if unused else ""

    def _nominal_size(self, request: Request, call: dict[str, Any]) -> RequestSize:
        """The size that the arguments and their defaults state, which is held to the limits before any dry run."""
        values = {name: x for name, x in (self._kind.defaults | call).items() if type(x) is int}
        length = next((values[name] for name in arguments.names_for(self._kind, "num_frames") if name in values), 1)
        height, width = sizes.video_size(request.height, request.width, sizes.PRESETS["480p"], None, multiple=1)
        height = values.get("height", height)
        width = values.get("width", width)
        sizes.token_grid(length if request.num_frames is None else request.num_frames, height, width, 1, 1)
        return RequestSize(height, width, length, values.get("num_inference_steps", 1))

    def _check_multiples(self, request: Request, size: RequestSize) -> None:
        sizes.video_size(request.height, request.width, (size.height, size.width), None, self._side_multiple)
        if request.num_frames is not None:
            sizes.token_grid(request.num_frames, size.height, size.width, self.frames_per_token, 1)

    def _outcome(self, request: Request, call: dict[str, Any]) -> Outcome | Refusal | Untraceable:
        """Requests that differ only in their seeds, their prompts or their inputs' contents share a dry run."""
        shapes = {
            name: bool(x) if name.endswith("prompt") and isinstance(x, str) else _outline(x) for name, x in call.items()
        }
        key = repr((shapes, request.guidance_scale, request.boundary_ratio, request.scheduler))
        if (outcome := self._outcomes.get(key)) is None:
            with self._one_dry_run:
                outcome = self._dry_run(request, call)
                if not isinstance(outcome, Refusal):  # the prompt may have been the cause
                    self._outcomes = dict([*self._outcomes.items(), (key, outcome)][-_DRY_RUNS_KEPT:])
        return outcome

    def _check_prompts(self, request: Request, call: dict[str, Any]) -> None:
        length = (self._kind.defaults | call).get("max_sequence_length")
        length = length if isinstance(length, int) else None
        given = {name: call[name] for name in prompt_readers.PROBES if isinstance(call.get(name), str) and call[name]}
        if max(map(prompt_limits.most_tokens, given.values()), default=0) <= min(length or math.inf, _FEWEST_TOKENS):
            return
        key = repr((list(given), request.pipeline_args and _outline(list(request.pipeline_args.values())), list(call)))
        with self._one_dry_run:
            if key not in self._readers:
                with prompt_readers.watching(self._dry_run.pipeline, length) as readers:
                    self._dry_run(request, call | {name: prompt_readers.PROBES[name] for name in given})
                self._readers = dict([*self._readers.items(), (key, readers)][-_DRY_RUNS_KEPT:])
            for name, text in given.items():
                prompt_limits.check(name, text, self._readers[key][name], lambda _: length is not None)

    def _true_guidance(self, request: Request, call: dict[str, Any]) -> Guidance | None:
        """Where a pipeline has `true_cfg_scale`, that turns the second pass on, and `guidance_scale` is embedded."""
        scale = (self._kind.defaults | call).get("true_cfg_scale")
        if scale is None:
            return None
        has_negative_prompt = request.negative_prompt is not None
        if request.true_cfg_scale is not None and scale > 1 and not has_negative_prompt:
            raise OptionError("true_cfg_scale", f"needs a {spell('negative_prompt')}, which may be empty")
        return Guidance("true_cfg_scale", scale > 1, scale > 1 and has_negative_prompt)

    def _guidance(self, request: Request, call: dict[str, Any], outcome: Outcome | Untraceable) -> Guidance:
        """What the pipeline said in its dry run, or else what its scale implies."""
        is_on = outcome.is_guided if isinstance(outcome, Outcome) else None
        if is_on is None:
            scale = (self._kind.defaults | call).get("guidance_scale", request.guidance_scale)
            if scale is None:
                scale = getattr(self._guider, "guidance_scale", None)
            is_on = scale is None or scale > 1
        return Guidance("guidance_scale", is_on, is_on)


def _outline(value: Any) -> Any:
    """An argument without the contents of its images."""
    if isinstance(value, list):
        return list(map(_outline, value))
    if isinstance(value, VideoFile):
        return value.length, value.height, value.width, value.fps
    return value.size if isinstance(value, Image.Image) else value


def _first_int(owner: object, *names: str) -> int:
    """The first of these attributes that is an integer, or 1."""
    return next((x for name in names if isinstance(x := getattr(owner, name, None), int)), 1)
