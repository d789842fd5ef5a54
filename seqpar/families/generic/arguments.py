"""Turn a request into the arguments of a pipeline's call."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image

from ...media.decoding import SoundFile, VideoFile
from ...media.values import WITH_ALPHA, BlankImage
from ...options.declarations import Request
from .pipeline import PipelineClass

# Each option of a request, with the names that pipelines give to that argument.
_SETTINGS = {
    "fps": ("frame_rate", "fps"),
    "num_frames": ("num_frames", "frames", "video_length"),
    **{name: (name,) for name in ("prompt", "negative_prompt", "height", "width", "num_inference_steps")},
    **{name: (name,) for name in ("guidance_scale", "guidance_scale_2", "true_cfg_scale")},
}
# If a pipeline has several arguments for an input that can be repeated, the values fill them in this order.
_INPUTS = {
    "image_path": ("image", "images", "input_images", "reference_images", "ref_image", "cond_image", "control_image"),
    "last_image_path": ("last_image",),
    "mask_path": ("mask_image", "mask", "control_mask", "mask_video"),
    "video_path": ("video", "control_video", "driving_video", "pose_video", "face_video", "background_video"),
    "audio_path": ("audio",),
}
_ALWAYS_LISTS = ("images", "input_images", "reference_images")

ReadFrames = Callable[[VideoFile], list[Image.Image]]


def names_for(pipeline: PipelineClass, option: str) -> list[str]:
    """The pipeline's arguments that this option sets."""
    if option == "audio_path" and pipeline.quirks.sound_rate is None:
        return []  # nothing says in which form it takes its sound
    return [name for name in (_SETTINGS | _INPUTS).get(option, ()) if name in pipeline.defaults]


def option_for(argument: str) -> str | None:
    return next((option for option, names in (_SETTINGS | _INPUTS).items() if argument in names), None)


def options_of(pipeline: PipelineClass) -> set[str]:
    """The options that become arguments of this pipeline's call."""
    references = {"video_path", "audio_path"} if pipeline.quirks.reference_classes else set()
    return references | {option for option in _SETTINGS | _INPUTS if names_for(pipeline, option)}


def assign(pipeline: PipelineClass, request: Request) -> dict[str, Any]:
    """Only the options that the request gives are passed, so that the pipeline's own defaults hold for the rest.

    Videos and sounds are still files here. `decoded` opens them.
    """
    given = request.given()
    arguments = {name: given[option] for option in _SETTINGS if option in given for name in names_for(pipeline, option)}
    inputs = {x: [*given[x]] if isinstance(given[x], tuple) else [given[x]] for x in _INPUTS if x in given}
    if pipeline.quirks.reference_classes and (len(request.image_path) > 1 or request.video_path or request.audio_path):
        arguments["references"] = [
            x for option in ("image_path", "video_path", "audio_path") for x in inputs.pop(option, ())
        ]
    for option, values in inputs.items():
        names = [name for name in names_for(pipeline, option) if name not in (request.pipeline_args or ())]
        if (
            option == "image_path"
            and names
            and ((pipeline.quirks.several_images and len(values) > 1) or names[0] in _ALWAYS_LISTS)
        ):
            values = [values]
        arguments |= dict(zip(names, values))
    return arguments | (request.pipeline_args or {})


def decoded(pipeline: PipelineClass, arguments: dict[str, Any], read_frames: ReadFrames) -> dict[str, Any]:
    """The arguments with each file in the form that the pipeline takes."""

    def opened(value: Any) -> Any:
        if isinstance(value, BlankImage):
            return Image.new("RGB", (value.width, value.height))
        if isinstance(value, SoundFile):
            return torch.from_numpy(value.sound(pipeline.quirks.sound_rate, mono=True).samples[0])
        if isinstance(value, Image.Image) and pipeline.quirks.takes_alpha:
            return value.info.get(WITH_ALPHA) or value.convert("RGBA")
        return read_frames(value) if isinstance(value, VideoFile) else value

    result = {name: opened(value) for name, value in arguments.items()}
    videos = {name: value for name, value in arguments.items() if isinstance(value, VideoFile)}
    result |= {
        f"{name}_fps": x.fps
        for name, x in videos.items()
        if f"{name}_fps" in pipeline.defaults.keys() - arguments.keys()
    }
    for name in ("mask", "mask_video") if pipeline.quirks.video_mask else ("mask_video",):
        if isinstance(result.get(name), Image.Image):  # one mask for every frame
            result[name] = [result[name]] * max((video.length for video in videos.values()), default=1)
    if pipeline.quirks.reference_classes and "references" in result:
        module = importlib.import_module(pipeline.quirks.reference_classes)
        result["references"] = [_reference(module, value, read_frames) for value in result["references"]]
    return result


def _reference(module: Any, value: Any, read_frames: ReadFrames) -> Any:
    """Wrap an input in the module's class for its kind, such as `MiniMaxH3VideoReference`."""
    if not isinstance(value, VideoFile | SoundFile | Image.Image):
        return value  # the caller has built it
    fields: dict[str, Any] = {"image": value} if isinstance(value, Image.Image) else {}
    if isinstance(value, VideoFile):
        fields |= {"frames": read_frames(value), "fps": value.fps}
    if not isinstance(value, Image.Image) and (sound := value.sound()) is not None:
        fields |= {"audio": torch.from_numpy(sound.samples), "sample_rate": sound.rate}
    kind = "Image" if "image" in fields else "Video" if "frames" in fields else "Audio"
    return next(cls for name, cls in vars(module).items() if name.endswith(f"{kind}Reference"))(**fields)
