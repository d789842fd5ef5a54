"""Work out a video's size and check its frame count. A value that the user gave is refused if wrong, never rounded."""

import math

from .declarations import Request
from .spelling import OptionError

PRESETS = {"480p": (480, 832), "720p": (720, 1280)}
MAX_SIDE = 4096
MAX_VIDEO_PIXELS = 2**30  # over all frames, which allows 1,165 frames at 720p


def video_size(
    height: int | None, width: int | None, preset: tuple[int, int], image_hw: tuple[int, int] | None, multiple: int
) -> tuple[int, int]:
    """The (height, width). A side that is not given is derived, and rounded down to a multiple of `multiple`.

    With no image, it is the preset's. With an image, it gives the image's aspect ratio, and if neither side is given
    the area is the preset's.
    """
    for name, side in (("height", height), ("width", width)):
        if side is not None and (side % multiple or not 0 < side <= MAX_SIDE):
            raise OptionError(name, f"must be a multiple of {multiple} for this model, up to {MAX_SIDE}; got {side}")

    def round_down(side: float) -> int:
        return max(multiple, min(round(side), MAX_SIDE) // multiple * multiple)

    base = round_down(preset[0]), round_down(preset[1])
    if image_hw is None:
        return height or base[0], width or base[1]
    aspect = image_hw[0] / image_hw[1]
    area = base[0] * base[1]
    if height or width:
        return height or round_down((width or 0) * aspect), width or round_down((height or 0) / aspect)
    return round_down(math.sqrt(area * aspect)), round_down(math.sqrt(area / aspect))


def token_grid(
    frames: int, height: int, width: int, frames_per_token: int, pixels_per_token: int
) -> tuple[int, int, int]:
    """The number of tokens along time, height and width. Refuses a frame count that the model cannot make.

    A token covers `frames_per_token` frames, and a square whose side is `pixels_per_token`.
    """
    if frames < 1 or (frames - 1) % frames_per_token:
        below = max(0, (frames - 1) // frames_per_token) * frames_per_token + 1
        rule = f"must be 1 more than a multiple of {frames_per_token}"
        raise OptionError("num_frames", f"{rule}, such as {below} or {below + frames_per_token}; got {frames}")
    if frames * height * width > MAX_VIDEO_PIXELS:
        complaint = f"{frames} at {width}x{height} is over the limit of {MAX_VIDEO_PIXELS:,} pixels"
        raise OptionError("num_frames", complaint)
    return (frames - 1) // frames_per_token + 1, height // pixels_per_token, width // pixels_per_token


class SizeNotMade(OptionError):
    """The model would make a result of `shape`, which is (frames, height, width), in place of what was asked for."""

    def __init__(self, option: str, value: int, model: str, shape: tuple[int, ...]) -> None:
        super().__init__(option, f"{value} would not be made: {model} makes {describe(shape)}")
        self.shape = shape


def unmet(request: Request, shape: tuple[int, ...]) -> tuple[str, int] | None:
    """The first option, with its value, that a result of (frames, height, width) does not honour."""
    asked = {"num_frames": request.num_frames, "height": request.height, "width": request.width}
    return next(((name, x) for (name, x), made in zip(asked.items(), shape) if x is not None and x != made), None)


def describe(shape: tuple[int, ...]) -> str:
    frames, height, width = shape[:3]
    return f"{width}x{height}" + (f", {frames} frames" if frames > 1 else "")


def describe_crop(source: tuple[int, int], result: tuple[int, int]) -> str | None:
    """What a picture loses to cover a result, or None if that is less than a pixel. Both are (height, width)."""
    scale = max(result[0] / source[0], result[1] / source[1])
    rows, columns = (round((side - kept / scale) / 2) for side, kept in zip(source, result))
    if not (rows or columns):
        return None
    cut = f"{rows} pixels from its top and its bottom" if rows else f"{columns} pixels from each side"
    return f"is {source[1]}x{source[0]}, so it loses {cut} to cover {result[1]}x{result[0]}"
