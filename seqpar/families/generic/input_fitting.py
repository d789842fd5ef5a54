"""The one place where a call's pictures, videos and masks are fitted to its result, before a pipeline sees them.

An input that lines up with the result is scaled to cover it and cropped at the centre. A reference keeps its shape.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from PIL import Image

from ...media import fitting
from ...media.decoding import VideoFile
from ...options import sizes
from ..base import InputFit
from .quirks import Quirks

_LINE_UP = (
    *("image", "last_image", "control_image", "cond_image"),
    *("video", "control_video", "driving_video", "pose_video", "background_video"),
    *("mask", "mask_image", "control_mask", "mask_video"),
)


def lining_up(quirks: Quirks, call: Mapping[str, Any]) -> dict[str, Any]:
    """The call's inputs that line up with its result, by their arguments."""
    names = (name for name in _LINE_UP if not (name == "image" and quirks.image_is_reference))
    if quirks.enlarges_its_input:
        return {}
    return {name: call[name] for name in names if isinstance(call.get(name), Image.Image | VideoFile)}


def main_video(call: Mapping[str, Any]) -> VideoFile | None:
    """The video whose time the result follows."""
    return next((call[name] for name in _LINE_UP if "mask" not in name and isinstance(call.get(name), VideoFile)), None)


def fitted(quirks: Quirks, call: Mapping[str, Any], fit: InputFit | None) -> dict[str, Any]:
    """A video is only marked here, and is fitted as its frames are decoded."""
    result = dict(call)
    if fit is None:
        return result
    if fit.fps is not None and (main := main_video(call)) is not None:
        picks = main.at_rate(fit.fps).picks
        for name, video in call.items():
            if isinstance(video, VideoFile):
                # One that has as many frames as the main video belongs to it frame by frame, whatever rate it states.
                own = picks if video.length == main.length else video.at_rate(fit.fps).picks
                result[name] = dataclasses.replace(video, fps=fit.fps, picks=own).cut(fit.frames or len(own))
    if fit.size is not None:
        height, width = fit.size
        for name, value in lining_up(quirks, result).items():
            if isinstance(value, VideoFile):
                result[name] = dataclasses.replace(value, height=height, width=width)
            else:
                result[name] = fitting.cover(value, height, width)
    return result


def notes(inputs: Mapping[str, Any], fit: InputFit) -> list[str]:
    """Lines for the log, which say what is cut from each of the inputs that line up."""
    lines = []
    for name, value in inputs.items():
        if fit.size is not None and (crop := sizes.describe_crop((value.height, value.width), fit.size)):
            lines.append(f"the {name.replace('_', ' ')} {crop}")
        if isinstance(value, VideoFile) and fit.fps and fit.frames and value.at_rate(fit.fps).length > fit.frames:
            seconds = fit.frames / fit.fps, value.length / value.fps
            lines.append(f"the {name.replace('_', ' ')} is cut to the first {seconds[0]:.2f} of its {seconds[1]:.2f} s")
    return lines
