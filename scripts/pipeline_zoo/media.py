"""The pictures, masks and clips that the calls pass in."""

import numpy as np
from PIL import Image, ImageDraw


def picture(width: int, height: int, seed: int = 0) -> Image.Image:
    """Return a random RGB picture, which is the same on every call."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def transparent_picture(width: int, height: int) -> Image.Image:
    return Image.merge("RGBA", (*picture(width, height).split(), picture(width, height, seed=1).getchannel("R")))


def mask(width: int, height: int) -> Image.Image:
    """Return a black RGB picture with a white rectangle in its middle."""
    image = Image.new("RGB", (width, height))
    ImageDraw.Draw(image).rectangle((width // 4, height // 4, 3 * width // 4 - 1, 3 * height // 4 - 1), fill="white")
    return image


def clip(frames: int, width: int, height: int) -> list[Image.Image]:
    """Return random frames that all differ."""
    return [picture(width, height, seed=1 + index) for index in range(frames)]
