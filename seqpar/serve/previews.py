"""Pictures of a video, in the formats that OpenAI's API gives them."""

import io
import itertools
from pathlib import Path

import av
from PIL import Image

FORMATS = {"thumbnail": "webp", "spritesheet": "jpeg"}
_SPRITES, _SPRITE_SIDE = 8, 256


def preview(video: Path, variant: str) -> bytes:
    """The first frame, or a row of small frames from start to end."""
    with av.open(str(video)) as container:
        frames, stride = container.decode(video=0), -(-container.streams.video[0].frames // _SPRITES)
        chosen = itertools.islice(frames, 1) if variant == "thumbnail" else itertools.islice(frames, 0, None, stride)
        pictures = [frame.to_image() for frame in chosen]
    for picture in pictures if variant == "spritesheet" else ():
        picture.thumbnail((_SPRITE_SIDE, _SPRITE_SIDE))
    width, height = pictures[0].size
    sheet, data = Image.new("RGB", (width * len(pictures), height)), io.BytesIO()
    for index, picture in enumerate(pictures):
        sheet.paste(picture, (index * width, 0))
    sheet.save(data, FORMATS[variant])
    return data.getvalue()
