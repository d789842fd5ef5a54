"""The video's size and length: what was asked for, or a refusal. Nothing is rounded behind the user's back."""

import math

from seqpar_kernels.errors import UsageError

PRESETS = {"480p": (480, 832), "720p": (720, 1280)}
MAX_SIDE = 4096
MAX_VIDEO_PIXELS = 2**30  # over all frames: 720p for 1,165 frames


def video_size(
    height: int | None, width: int | None, preset: tuple[int, int], image: tuple[int, int] | None, multiple: int
) -> tuple[int, int]:
    """(height, width). What is not given follows from the preset's area, and any image's aspect ratio."""
    for flag, side in (("--height", height), ("--width", width)):
        if side is not None and (side % multiple or not 0 < side <= MAX_SIDE):
            raise UsageError(f"{flag} must be a multiple of {multiple} for this model, up to {MAX_SIDE}; got {side}")

    def fit(side: float) -> int:
        return max(multiple, min(round(side), MAX_SIDE) // multiple * multiple)

    base = fit(preset[0]), fit(preset[1])
    if image is None:
        return height or base[0], width or base[1]
    aspect = image[0] / image[1]
    if height or width:
        return height or fit((width or 0) * aspect), width or fit((height or 0) / aspect)
    return fit(math.sqrt(base[0] * base[1] * aspect)), fit(math.sqrt(base[0] * base[1] / aspect))


def token_grid(frames: int, height: int, width: int, frames_a_token: int, pixels_a_token: int) -> tuple[int, int, int]:
    if frames < 1 or (frames - 1) % frames_a_token:
        below = max(0, (frames - 1) // frames_a_token) * frames_a_token + 1
        raise UsageError(
            f"--num-frames must be 1 more than a multiple of {frames_a_token}, "
            f"such as {below} or {below + frames_a_token}; got {frames}"
        )
    if frames * height * width > MAX_VIDEO_PIXELS:
        raise UsageError(f"--num-frames {frames} at {width}x{height} is over the limit of {MAX_VIDEO_PIXELS:,} pixels")
    return (frames - 1) // frames_a_token + 1, height // pixels_a_token, width // pixels_a_token
