"""Turn a client's fields into jobs for the model, within the server's limits and what its operator allows."""

import contextlib
import dataclasses
import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seqpar_kernels.errors import UsageError

from ..generate import inputs
from ..generate.job import Job
from ..generate.resolver import new_seed
from ..generate.workers.spawned import SpawnedWorkers
from ..options.sizes import SizeNotMade
from .errors import ApiError, invalid
from .fields import EDIT_UPLOADS, REQUEST_OPTIONS, VIDEO_UPLOADS, spelling
from .limits import Limits


@dataclass(frozen=True)
class Allowed:
    """What the operator lets clients choose."""

    loras: dict[str, tuple[str, ...]]  # by name: a path, and perhaps another for the second expert
    pipeline_args: tuple[str, ...]

    @staticmethod
    def from_flags(named_loras: Sequence[str], pipeline_args: Sequence[str]) -> "Allowed":
        loras: dict[str, tuple[str, ...]] = {}
        for given in named_loras:
            name, _, paths = given.partition("=")
            if not (name and all(paths.split(",")) and paths.count(",") < 2) or name in loras:
                raise UsageError(
                    f"--named-lora must be NAME=PATH or NAME=PATH,PATH_2, with each name once; got {given!r}"
                )
            loras[name] = tuple(paths.split(","))
        return Allowed(loras, tuple(pipeline_args))


class RequestParser:
    """`fields` have been checked by `BodyReader`, and `target` is the file that the result is to be saved as."""

    def __init__(self, workers: SpawnedWorkers, limits: Limits, allowed: Allowed) -> None:
        self._workers = workers
        self._limits = limits
        self.allowed = allowed
        self._decoding = threading.Lock()  # one request's uploads are decoded at a time, which bounds their memory
        for name in allowed.pipeline_args:
            if inputs.kind_of_argument(name) and not isinstance(
                workers.checker.model.argument_defaults.get(name), int | float
            ):
                raise UsageError(
                    f"--allow-pipeline-arg {name} would let clients name a path; they can upload files instead"
                )
        for name in allowed.loras:
            with dataclasses.replace(
                spelling({}), names=dict.fromkeys(spelling({}).names, f"--named-lora {name}")
            ).active():
                workers.check_loras(self._lora_options([{"name": name}]))

    def with_defaults(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """The fields with a seed, and with the server's defaults, so that they mean the same after a restart."""
        defaults = {name: x for name, x in self._workers.defaults.given().items() if name in REQUEST_OPTIONS}
        overridden = {"size": ("width", "height") * (fields.get("size") != "auto"), "seconds": ("num_frames",)}
        for name in (name for field in overridden.keys() & fields.keys() for name in overridden[field]):
            defaults.pop(name, None)
        return {"seed": new_seed()} | defaults | dict(fields)

    def video(self, fields: Mapping[str, Any], target: Path) -> Job:
        checker = self._workers.checker.model
        if not checker.makes_video:
            raise ApiError(400, "bad_request", "this model makes images; use /v1/images/generations")
        if "seconds" in fields and not 0 < fields["seconds"] <= 3600:
            raise invalid("seconds", "must be over 0, and at most 3600")
        if "seconds" not in fields or "num_frames" in fields:
            return self._job(fields, VIDEO_UPLOADS, target)
        fps = fields.get("fps") or checker.fps
        step = checker.frames_per_token
        try:
            return self._job(
                {"num_frames": round(fields["seconds"] * fps / step) * step + 1, **fields}, VIDEO_UPLOADS, target
            )
        except SizeNotMade as error:
            return self._job({"num_frames": error.shape[0], **fields}, VIDEO_UPLOADS, target)

    def image(self, fields: Mapping[str, Any], target: Path) -> Job:
        """A video model makes an image as a video of one frame."""
        still = {"num_frames": 1} if self._workers.checker.model.makes_video else {}
        return self._job({**fields, **still}, EDIT_UPLOADS, target)

    def _job(self, fields: Mapping[str, Any], upload_fields: dict[str, str], target: Path) -> Job:
        if "prompt" not in fields and "prompt" in self._workers.checker.model.options:
            raise ApiError(400, "missing_required_parameter", "prompt is required", "prompt")
        self._check_pipeline_args(fields.get("pipeline_args", {}))
        values = {name: fields[name] for name in (*REQUEST_OPTIONS, "pipeline_args") if name in fields} | _size(fields)
        values |= self._lora_options(fields["loras"]) if "loras" in fields else {}
        values |= {"output_path": target.parent, "output_file_name": target.name}
        uploads = {name: fields[field] for name, field in upload_fields.items() if field in fields}
        uploads = {name: x if name in ("image_path", "video_path") else x[0] for name, x in uploads.items()}
        # The limits are applied first to what is given, since a large request takes long even to check.
        self._check_limits(
            *(max(1, values.get(x, 1)) for x in ("height", "width", "num_frames", "num_inference_steps"))
        )
        with self._decoding if uploads else contextlib.nullcontext(), spelling(upload_fields).active():
            (job,) = self._workers.resolve(values, **uploads)
        self._check_limits(*job.size)
        # A client could not fetch anything from the folders that a result falls back to.
        return dataclasses.replace(job, output=dataclasses.replace(job.output, fallback_folders=()))

    def _check_pipeline_args(self, arguments: Mapping[str, Any]) -> None:
        for name, value in arguments.items():
            if name not in self.allowed.pipeline_args:
                allowed = ", ".join(self.allowed.pipeline_args) or "none"
                raise invalid("pipeline_args", f"may not set {name!r:.80}; this server allows {allowed}")
            if inputs.is_file_argument(name, value):
                raise invalid("pipeline_args", f"may set {name!r} only to true, false or a number")

    def _check_limits(self, height: int, width: int, frames: int, steps: int) -> None:
        limits = self._limits
        if height * width * frames > limits.max_pixels:
            usual_frames = min(frames, self._workers.jobs[0].size.frames)
            param = "size" if height * width * usual_frames > limits.max_pixels else "num_frames"
            message = f"width x height x frames is over the limit of {limits.max_pixels:,} pixels"
            raise ApiError(400, "limit_exceeded", message, param)
        if steps > limits.max_steps:
            message = f"num_inference_steps is over the limit of {limits.max_steps}"
            raise ApiError(400, "limit_exceeded", message, "num_inference_steps")

    def _lora_options(self, entries: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        named = self.allowed.loras
        names = [entry["name"] for entry in entries]
        if len(set(names)) < len(names) or not named.keys() >= set(names):
            raise invalid("loras", f"must name each LoRA once; this server has {', '.join(named) or 'none'}")
        paths = [named[name] for name in names]
        scales = [entry.get("scale", 1.0) for entry in entries]
        options = {"lora_path": [each[0] for each in paths], "lora_scale": scales}
        has_pairs = any(len(each) == 2 for each in paths)
        return options | ({"lora_path_2": [each[-1] for each in paths], "lora_scale_2": scales} if has_pairs else {})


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
