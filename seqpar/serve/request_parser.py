"""Turn a client's fields into a job for the model, within the server's limits."""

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
from ..generate.workers.spawned import SpawnedWorkers
from .errors import ApiError, invalid
from .fields import HTTP_SPELLING, REQUEST_OPTIONS
from .limits import Limits

_UPLOAD_FORMATS = ("PNG", "JPEG", "WEBP")  # Pillow hands some of its other formats to outside programs


@dataclass(frozen=True)
class JobDraft:
    """A job in the queue. Its first frame is kept as it was uploaded, which is far smaller than its pixels."""

    job_awaiting_image: Job
    upload: bytes | None

    def job(self) -> Job:
        return _with_image(self.job_awaiting_image, _decode(self.upload))


class RequestParser:
    """`fields` have been checked by `bodies.read`, and `target` is the file that the result is to be saved as."""

    def __init__(self, workers: SpawnedWorkers, limits: Limits) -> None:
        self._workers, self._limits = workers, limits
        self._decoding = threading.Lock()  # one upload is decoded at a time, which bounds their memory

    def video(self, fields: Mapping[str, Any], target: Path) -> JobDraft:
        checker, overrides = self._workers.checker, {}
        if not checker.makes_video:
            raise ApiError(400, "bad_request", "this model makes images; use /v1/images/generations")
        if "seconds" in fields and not 0 < fields["seconds"] <= 3600:
            raise invalid("seconds", "must be over 0, and at most 3600")
        if "seconds" in fields and "num_frames" not in fields:
            fps, step = fields.get("fps") or self._workers.defaults.fps or checker.fps, checker.frames_per_token
            overrides["num_frames"] = round(fields["seconds"] * fps / step) * step + 1
        return self._draft(fields, overrides, target)

    def images(self, fields: Mapping[str, Any], targets: list[Path]) -> list[JobDraft]:
        """One job for each target, with consecutive seeds. A video model makes an image as a video of one frame."""
        seed = next(x for x in (fields.get("seed"), self._workers.defaults.seed, new_seed()) if x is not None)
        still = {"num_frames": 1} if self._workers.checker.makes_video else {}
        return [self._draft(fields, still | {"seed": seed + index}, target) for index, target in enumerate(targets)]

    def _draft(self, fields: Mapping[str, Any], overrides: Mapping[str, Any], target: Path) -> JobDraft:
        if "prompt" not in fields:
            raise ApiError(400, "missing_required_parameter", "prompt is required", "prompt")
        values = {name: fields[name] for name in REQUEST_OPTIONS if name in fields} | _size(fields) | dict(overrides)
        values |= {"output_path": target.parent, "output_file_name": target.name}
        upload, limits = fields.get("input_reference"), self._limits
        with self._decoding, HTTP_SPELLING.active():
            job = _with_image(self._workers.resolve(values | {"image_path": _decode(upload)}), None)
        height, width, frames, steps = job.size
        if height * width * frames > limits.max_pixels:
            message = f"{frames} frames of {width}x{height} are over the limit of {limits.max_pixels:,} pixels"
            raise ApiError(400, "limit_exceeded", message, "size")
        if steps > limits.max_steps:
            message = f"num_inference_steps is over the limit of {limits.max_steps}"
            raise ApiError(400, "limit_exceeded", message, "num_inference_steps")
        return JobDraft(job, upload)


def _size(fields: Mapping[str, Any]) -> dict[str, int]:
    """The width and the height that the `size` field gives."""
    if fields.get("size", "auto") == "auto":
        return {}
    if (match := re.fullmatch(r"([0-9]{1,6})x([0-9]{1,6})", fields["size"])) is None:
        raise invalid("size", "must be WIDTHxHEIGHT, such as 1280x720")
    size = {"width": int(match[1]), "height": int(match[2])}
    for name, side in size.items():
        if fields.get(name, side) != side:
            raise invalid(name, f"is {fields[name]}, but size says {side}")
    return size


def _decode(upload: bytes | None) -> Any:
    return None if upload is None else inputs.decode_image(upload, "image_path", _UPLOAD_FORMATS)


def _with_image(job: Job, image: Any) -> Job:
    return dataclasses.replace(job, request=dataclasses.replace(job.request, image_path=image))
