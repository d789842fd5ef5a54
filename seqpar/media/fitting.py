"""Fit a picture to a result's size without stretching it."""

from PIL import Image, ImageOps

from .values import WITH_ALPHA


def cover(picture: Image.Image, height: int, width: int) -> Image.Image:
    """Scale it to cover that size, and crop it at the centre. The filter is the one that diffusers resizes with."""
    if picture.size == (width, height):
        return picture
    fitted = ImageOps.fit(picture, (width, height), Image.Resampling.LANCZOS)
    fitted.info = {WITH_ALPHA: cover(picture.info[WITH_ALPHA], height, width)} if WITH_ALPHA in picture.info else {}
    return fitted
