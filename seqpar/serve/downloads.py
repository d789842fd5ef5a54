"""Send a result, or a picture of it. The file is opened first, so that deleting it meanwhile does no harm."""

import io
import itertools
from pathlib import Path
from typing import BinaryIO

import av
from fastapi.responses import FileResponse, Response
from PIL import Image
from starlette.types import Message, Receive, Scope, Send

from .errors import ApiError

_PREVIEW_FORMATS = {"thumbnail": "webp", "spritesheet": "jpeg"}
_SPRITES, _SPRITE_SIDE = 8, 256


class Download(FileResponse):
    """Starlette's response serves ranges, but it opens the file late, and refuses a bad range in plain text."""

    def __init__(self, path: Path, media_type: str, as_attachment: bool) -> None:
        self._file = _open(path)
        super().__init__(
            f"/dev/fd/{self._file.fileno()}", media_type=media_type, filename=path.name if as_attachment else None
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_unless_refusal(message: Message) -> None:
            if message.get("status", 200) >= 400:
                raise ApiError(message["status"], "bad_range", "the Range header is malformed, or lies past the end")
            await send(message)

        with self._file:
            await super().__call__(scope, receive, send_unless_refusal)


def preview(video: Path, variant: str) -> Response:
    with _open(video) as file:
        return Response(_picture(file, variant), media_type=f"image/{_PREVIEW_FORMATS[variant]}")


def _open(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except FileNotFoundError:
        raise ApiError(404, "not_found", "that file has been removed from the server") from None


def _picture(video: BinaryIO, variant: str) -> bytes:
    """The first frame, or a row of small frames from start to end, in the formats that OpenAI's API gives them."""
    with av.open(video, "r") as container:
        frames = container.decode(video=0)
        stride = -(-container.streams.video[0].frames // _SPRITES)
        chosen = itertools.islice(frames, 1) if variant == "thumbnail" else itertools.islice(frames, 0, None, stride)
        pictures = [frame.to_image() for frame in chosen]
    for picture in pictures if variant == "spritesheet" else ():
        picture.thumbnail((_SPRITE_SIDE, _SPRITE_SIDE))
    width, height = pictures[0].size
    sheet = Image.new("RGB", (width * len(pictures), height))
    data = io.BytesIO()
    for index, picture in enumerate(pictures):
        sheet.paste(picture, (index * width, 0))
    sheet.save(data, _PREVIEW_FORMATS[variant])
    return data.getvalue()
