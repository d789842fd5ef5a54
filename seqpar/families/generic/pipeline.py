"""A checkpoint's own pipeline class, and a request as its arguments."""

import inspect
from collections.abc import Callable
from typing import Any

import diffusers

from seqpar_kernels.errors import UsageError

from ...options.declarations import Request
from ...weights import components
from ...weights.checkpoint import Checkpoint

# A request's fields, by the names that pipelines give them.
ARGUMENTS = {
    "image_path": ("image",),
    "last_image_path": ("last_image",),
    "fps": ("frame_rate", "fps"),
    **{name: (name,) for name in ("prompt", "negative_prompt", "height", "width", "num_frames", "num_inference_steps")},
    **{name: (name,) for name in ("guidance_scale", "guidance_scale_2", "true_cfg_scale")},
}


def class_of(checkpoint: Checkpoint) -> Any:
    """One of diffusers' own: no code of the folder's is run."""
    name = checkpoint.index.get("_class_name")
    cls = getattr(diffusers, name, None) if isinstance(name, str) else None
    if not (isinstance(cls, type) and issubclass(cls, diffusers.DiffusionPipeline)):
        raise UsageError(
            f"--model-path holds a {name}, which diffusers does not have; a folder's own code is never run"
        )
    takes = defaults(cls)
    if not ({"generator", "output_type"} <= takes.keys() and takes.keys() & {"height", "image"}):
        raise UsageError(f"--model-path holds a {name}, which makes no image or video")
    if sound := [x for x in checkpoint.components if "audio" in x or "vocoder" in x]:
        raise UsageError(f"--model-path holds a {name}, whose {sound[0]} is for sound, which generate cannot save")
    if needed := [
        x for x, default in takes.items() if default is inspect.Parameter.empty and x not in ("prompt", "image")
    ]:
        raise UsageError(
            f"--model-path holds a {name}, which needs a {needed[0]}; generate gives a prompt and an image"
        )
    return cls


def defaults(cls: Any) -> dict[str, Any]:
    """By the names of the call's arguments."""
    _, *parameters = inspect.signature(cls.__call__).parameters.values()
    return {x.name: x.default for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}


def build(cls: Any, checkpoint: Checkpoint, part: Callable[[str], Any]) -> Any:
    """With `part(name)` for each component, and the index's other entries as they are."""
    arguments = {}
    for name, parameter in inspect.signature(cls).parameters.items():
        entry = checkpoint.index.get(name)
        if name in checkpoint.components:
            components.class_of(checkpoint, name)
            arguments[name] = part(name)
        elif name in checkpoint.index or parameter.default is parameter.empty:
            arguments[name] = None if entry == [None, None] else entry
    return cls(**arguments)


def arguments(cls: Any, request: Request) -> dict[str, Any]:
    """Only what was asked for, so that the pipeline's own defaults hold."""
    takes, given = defaults(cls), request.given()
    return {
        theirs: given[ours] for ours in ARGUMENTS.keys() & given.keys() for theirs in ARGUMENTS[ours] if theirs in takes
    }
