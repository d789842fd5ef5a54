"""From a client's fields to a job for the model, within the server's limits."""

import dataclasses
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..generate import inputs
from ..generate.job import Job
from ..generate.resolver import new_seed
from ..generate.workers.spawned import OnOwnRanks
from .errors import ApiError, invalid
from .limits import MAX_IMAGES_A_REQUEST, Limits

# Only these reach a `Request` as they come, so a client can name no path.
_SAMPLING: dict[str, type] = {
    **dict.fromkeys(("prompt", "negative_prompt"), str),
    **dict.fromkeys(("width", "height", "seed", "num_inference_steps"), int),
    **dict.fromkeys(("guidance_scale", "guidance_scale_2", "true_cfg_scale", "flow_shift"), float),
}
_MOTION: dict[str, type] = {"num_frames": int, "fps": float}
# What OpenAI's client may say of an image, with the values that describe what is made here anyway.
_AS_MADE = {
    "output_format": ("png",),
    "quality": ("auto", "standard"),
    "background": ("auto", "opaque"),
    "stream": (False,),
}
_COMMON: dict[str, type] = {"model": str, "size": str, "user": str} | _SAMPLING

VIDEO_FIELDS = _COMMON | _MOTION | {"seconds": float, "input_reference": bytes}
IMAGE_FIELDS = _COMMON | {"n": int, "response_format": str} | {name: type(x[0]) for name, x in _AS_MADE.items()}
_UPLOAD_FORMATS = ("PNG", "JPEG", "WEBP")  # Pillow hands some of its others to outside programs


@dataclass(frozen=True)
class Order:
    """A job as it waits: its first frame is still the upload, which is far smaller than its pixels."""

    waiting: Job
    upload: bytes | None

    def job(self) -> Job:
        return _with_image(self.waiting, _decoded(self.upload))


class Orders:
    def __init__(self, model: OnOwnRanks, limits: Limits) -> None:
        self._model, self._limits = model, limits
        self._one_at_a_time = threading.Lock()  # which bounds the memory of decoded uploads

    def video(self, fields: Mapping[str, Any], target: Path) -> Order:
        rules = self._model.rules
        if not rules.makes_video:
            raise ApiError(400, "bad_request", "this model makes images; use /v1/images/generations")
        values = {name: fields[name] for name in _MOTION if name in fields}
        if "seconds" in fields and not 0 < fields["seconds"] <= 3600:
            raise invalid("seconds", "must be over 0, and at most 3600")
        if "seconds" in fields and "num_frames" not in fields:
            fps = self._model.defaults.updated(values).fps or rules.fps
            values["num_frames"] = round(fields["seconds"] * fps / rules.frames_a_token) * rules.frames_a_token + 1
        return self._order(fields, values, target)

    def images(self, fields: Mapping[str, Any], targets: list[Path]) -> list[Order]:
        """Their seeds follow one another. A video model's image is a video of one frame."""
        for name, allowed in (_AS_MADE | {"response_format": ("url", "b64_json")}).items():
            if name in fields and fields[name] not in allowed:
                raise invalid(name, f"must be {' or '.join(map(str, allowed)).lower()}")
        seed = next(x for x in (fields.get("seed"), self._model.defaults.seed, new_seed()) if x is not None)
        still = {"num_frames": 1} if self._model.rules.makes_video else {}
        return [self._order(fields, still | {"seed": seed + index}, target) for index, target in enumerate(targets)]

    def _order(self, fields: Mapping[str, Any], values: Mapping[str, Any], target: Path) -> Order:
        if "prompt" not in fields:
            raise ApiError(400, "missing_required_parameter", "prompt is required", "prompt")
        values = {name: fields[name] for name in _SAMPLING if name in fields} | _size(fields) | dict(values)
        upload, limits = fields.get("input_reference"), self._limits
        with self._one_at_a_time:
            ours = {"image_path": _decoded(upload), "output_path": target.parent, "output_file_name": target.name}
            job = _with_image(self._model.resolve(values | ours), None)
        height, width, frames, steps = job.extent
        if height * width * frames > limits.max_pixels:
            message = f"{frames} frames of {width}x{height} are over the limit of {limits.max_pixels:,} pixels"
            raise ApiError(400, "limit_exceeded", message, "size")
        if steps > limits.max_steps:
            message = f"num_inference_steps is over the limit of {limits.max_steps}"
            raise ApiError(400, "limit_exceeded", message, "num_inference_steps")
        return Order(job, upload)


def count(fields: Mapping[str, Any]) -> int:
    if not 1 <= (n := fields.get("n", 1)) <= MAX_IMAGES_A_REQUEST:
        raise invalid("n", f"must be from 1 to {MAX_IMAGES_A_REQUEST}")
    return int(n)


def _size(fields: Mapping[str, Any]) -> dict[str, int]:
    if fields.get("size", "auto") == "auto":
        return {}
    if (match := re.fullmatch(r"([0-9]{1,6})x([0-9]{1,6})", fields["size"])) is None:
        raise invalid("size", "must be WIDTHxHEIGHT, such as 1280x720")
    size = {"width": int(match[1]), "height": int(match[2])}
    for name, side in size.items():
        if fields.get(name, side) != side:
            raise invalid(name, f"is {fields[name]}, but size says {side}")
    return size


def _decoded(upload: bytes | None) -> Any:
    return None if upload is None else inputs.decode_image(upload, "--input-reference", _UPLOAD_FORMATS)


def _with_image(job: Job, image: Any) -> Job:
    return dataclasses.replace(job, request=dataclasses.replace(job.request, image_path=image))
