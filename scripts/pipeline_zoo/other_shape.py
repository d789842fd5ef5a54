"""A set-up's inputs in another shape and at another rate than its result, and what stock diffusers should get then."""

import re
from collections.abc import Callable
from typing import Any

from PIL import Image, ImageOps

from .media import picture

# These lists are written apart from seqpar's own, from the pipelines' code.
_IMAGE_IS_A_REFERENCE = re.compile(
    r"(FluxKontext|Flux2KleinKV|BriaFiboEdit|LongCatImageEdit|QwenImageEdit(Plus)?|QwenImageLayered|JoyImageEdit(Plus)?"
    r"|WanAnimate)Pipeline"
)
_SCALES_ITS_OWN_INPUT = ("Kandinsky6SRPipeline",)
_LISTS_OF_PICTURES = ("image", "images", "reference_images")


def is_video(name: str, value: Any) -> bool:
    return isinstance(value, list) and name not in _LISTS_OF_PICTURES and _has_pictures(value)


def widened(call: dict[str, Any]) -> dict[str, Any]:
    """The call's pictures and videos, each in the middle of noise that makes it twice as wide."""

    def widen(image: Image.Image) -> Image.Image:
        wide = picture(2 * image.width, image.height, seed=99).convert(image.mode)
        wide.paste(image, (image.width // 2, 0))
        return wide

    return {name: _each_picture(widen, value) for name, value in call.items() if _has_pictures(value)}


def at_twice_the_rate(inputs: dict[str, Any]) -> dict[str, Any]:
    """Each frame of a video is followed by one of noise, which must be dropped again."""
    videos = {name: frames for name, frames in inputs.items() if is_video(name, frames)}
    return inputs | {
        name: [each for frame in frames for each in (frame, picture(*frame.size, seed=98))]
        for name, frames in videos.items()
    }


def for_stock(pipeline: str, inputs: dict[str, Any], height: int, width: int) -> dict[str, Any]:
    """The inputs that line up with a result of this size are scaled and cropped to it. References stay as they are."""

    def lines_up(name: str) -> bool:
        is_reference = name in ("images", "face_video") or (name == "image" and _IMAGE_IS_A_REFERENCE.match(pipeline))
        return not is_reference and pipeline not in _SCALES_ITS_OWN_INPUT

    def crop(image: Image.Image) -> Image.Image:
        return ImageOps.fit(image, (width, height), Image.Resampling.LANCZOS)

    return {name: _each_picture(crop, value) if lines_up(name) else value for name, value in inputs.items()}


def _has_pictures(value: Any) -> bool:
    return isinstance(value[0] if isinstance(value, list) and value else value, Image.Image)


def _each_picture(change: Callable[[Image.Image], Image.Image], value: Any) -> Any:
    return list(map(change, value)) if isinstance(value, list) else change(value)
