"""Find and build a checkpoint's own pipeline class, and turn a request into the arguments of its call."""

import inspect
from collections.abc import Callable
from typing import Any

import diffusers

from ...options.declarations import Request
from ...options.spelling import OptionError
from ...weights import components
from ...weights.checkpoint import Checkpoint

# Each option of a request, with the names that pipelines give to that argument.
ARGUMENT_NAMES = {
    "image_path": ("image",),
    "last_image_path": ("last_image",),
    "fps": ("frame_rate", "fps"),
    **{name: (name,) for name in ("prompt", "negative_prompt", "height", "width", "num_frames", "num_inference_steps")},
    **{name: (name,) for name in ("guidance_scale", "guidance_scale_2", "true_cfg_scale")},
}


def class_of(checkpoint: Checkpoint) -> Any:
    """The pipeline's class, which must be one of diffusers' own, since no code from the model's folder is run."""
    name = checkpoint.pipeline_name
    cls = getattr(diffusers, name, None) if isinstance(name, str) else None

    def refusal(reason: str) -> OptionError:
        return OptionError("model_path", f"holds a {name}, {reason}")

    if not (isinstance(cls, type) and issubclass(cls, diffusers.DiffusionPipeline)):
        raise refusal("which diffusers does not have; a folder's own code is never run")
    defaults = call_defaults(cls)
    if not ({"generator", "output_type"} <= defaults.keys() and defaults.keys() & {"height", "image"}):
        raise refusal("which makes no image or video")
    if sound := [x for x in checkpoint.components if "audio" in x or "vocoder" in x]:
        raise refusal(f"whose {sound[0]} is for sound, which generate cannot save")
    required = [x for x, default in defaults.items() if default is inspect.Parameter.empty]
    if missing := [x for x in required if x not in ("prompt", "image")]:
        raise refusal(f"which needs a {missing[0]}; generate can give it only a prompt and an image")
    return cls


def call_defaults(cls: Any) -> dict[str, Any]:
    """Each argument of the pipeline's call, with its default."""
    _, *parameters = inspect.signature(cls.__call__).parameters.values()
    return {x.name: x.default for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}


def build(cls: Any, checkpoint: Checkpoint, load: Callable[[str], Any]) -> Any:
    """Construct the pipeline with `load(name)` for each component, and the index's other entries as they are."""
    arguments = {}
    for name, parameter in inspect.signature(cls).parameters.items():
        entry = checkpoint.index.get(name)
        if name in checkpoint.components:
            components.class_of(checkpoint, name)  # refuses a class that we do not load
            arguments[name] = load(name)
        elif name in checkpoint.index or parameter.default is parameter.empty:
            arguments[name] = None if entry == [None, None] else entry
    return cls(**arguments)


def call_arguments(cls: Any, request: Request) -> dict[str, Any]:
    """Only the options that the request gives are passed, so that the pipeline's own defaults hold for the rest."""
    accepted, given = call_defaults(cls), request.given()
    pairs = ((argument, value) for name, value in given.items() for argument in ARGUMENT_NAMES.get(name, ()))
    return {argument: value for argument, value in pairs if argument in accepted}
