"""Turn a client's fields into jobs for the model, within the server's limits and what its operator allows."""

import contextlib
import dataclasses
import functools
import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from seqpar_kernels.errors import UsageError

from ..generate import inputs
from ..generate.job import Job
from ..generate.resolver import new_seed
from ..generate.workers.replicas import Replicas
from ..options.declarations import LoraOptions, Request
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


class Accepted(NamedTuple):
    job: Job
    options: dict[str, Any]  # from which `accepted_video` makes the same job again, on any server


class RequestParser:
    """`fields` have been checked by `BodyReader`, and `target` is the file that the result is to be saved as."""

    def __init__(self, replicas: Replicas, limits: Limits, allowed: Allowed) -> None:
        self._replicas = replicas
        self._limits = limits
        self.allowed = allowed
        self._decoding = threading.Lock()  # one request's uploads are decoded at a time, which bounds their memory
        for name in allowed.pipeline_args:
            if inputs.kind_of_argument(name) and not isinstance(
                replicas.checker.model.argument_defaults.get(name), int | float
            ):
                raise UsageError(
                    f"--allow-pipeline-arg {name} would let clients name a path; they can upload files instead"
                )
        for name in allowed.loras:
            with dataclasses.replace(
                spelling({}), names=dict.fromkeys(spelling({}).names, f"--named-lora {name}")
            ).active():
                replicas.resolver.default_job(replicas.defaults.updated(self._lora_options([{"name": name}])), seed=0)

    def with_defaults(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """The fields with a seed, and with the server's defaults, so that they mean the same after a restart."""
        defaults = {name: x for name, x in self._replicas.defaults.given().items() if name in REQUEST_OPTIONS}
        overridden = {"size": ("width", "height") * (fields.get("size") != "auto"), "seconds": ("num_frames",)}
        for name in (name for field in overridden.keys() & fields.keys() for name in overridden[field]):
            defaults.pop(name, None)
        return {"seed": new_seed()} | defaults | dict(fields)

    def video(self, fields: Mapping[str, Any], target: Path, is_limited: bool = True) -> Accepted:
        checker = self._replicas.checker.model
        if not checker.makes_video:
            raise ApiError(400, "bad_request", "this model makes images; use /v1/images/generations")
        if "seconds" in fields and not 0 < fields["seconds"] <= 3600:
            raise invalid("seconds", "must be over 0, and at most 3600")
        accept = functools.partial(self._accept, upload_fields=VIDEO_UPLOADS, target=target, is_limited=is_limited)
        if "seconds" not in fields or "num_frames" in fields:
            return accept(fields)
        fps = fields.get("fps") or checker.fps
        step = checker.frames_per_token
        fields = {**fields, "fps": fps} if "video" in fields else fields  # or it would take that video's rate
        try:
            return accept({"num_frames": round(fields["seconds"] * fps / step) * step + 1, **fields})
        except SizeNotMade as error:
            return accept({"num_frames": error.shape[0], **fields})

    def image(self, fields: Mapping[str, Any], target: Path) -> Job:
        """A video model makes an image as a video of one frame."""
        still = {"num_frames": 1} if self._replicas.checker.model.makes_video else {}
        holes = (
            {"mask": [dataclasses.replace(x, marks_by_hole=True) for x in fields["mask"]]} if "mask" in fields else {}
        )
        return self._accept({**fields, **still, **holes}, EDIT_UPLOADS, target, is_limited=True).job

    def accepted_video(
        self, options: Mapping[str, Any], model_key: str, fields: Mapping[str, Any], target: Path
    ) -> Job:
        """A job as it was accepted, whatever this server's defaults and limits are. `fields` bring its uploads."""
        without_loras = {name: x for name, x in options.items() if name not in LoraOptions.options()}
        for values in (without_loras, options):  # a request may not name LoRAs that are merged into the weights
            job = self._job(Request().updated(values), fields, VIDEO_UPLOADS, target)
            if job.model_key == model_key:
                return job
        raise UsageError("it was accepted for another model, or with other LoRAs or lossy options")

    def _accept(
        self, fields: Mapping[str, Any], upload_fields: dict[str, str], target: Path, is_limited: bool
    ) -> Accepted:
        if "prompt" not in fields and "prompt" in self._replicas.checker.model.options:
            raise ApiError(400, "missing_required_parameter", "prompt is required", "prompt")
        values = {name: fields[name] for name in (*REQUEST_OPTIONS, "pipeline_args") if name in fields} | _size(fields)
        values |= self._lora_options(fields["loras"]) if "loras" in fields else {}
        if is_limited:
            self._check_pipeline_args(fields.get("pipeline_args", {}))
            # The limits are applied first to what is given, since a large request takes long even to check.
            given = (max(1, values.get(x, 1)) for x in ("height", "width", "num_frames", "num_inference_steps"))
            self._check_limits(*given)
        with spelling(upload_fields).active():
            request = self._replicas.defaults.updated(values)
        job = self._job(request, fields, upload_fields, target)
        if is_limited:
            self._check_limits(*job.size)
        loras = request.given_lora_options() or self._replicas.config.options.given_lora_options() or {"lora_path": ()}
        options = {name: x for name, x in request.given().items() if name != "output_path"}
        return Accepted(job, options | loras)

    def _job(self, request: Request, fields: Mapping[str, Any], upload_fields: dict[str, str], target: Path) -> Job:
        uploads = {name: fields[field] for name, field in upload_fields.items() if field in fields}
        uploads = {name: x if name in ("image_path", "video_path") else x[0] for name, x in uploads.items()}
        request = dataclasses.replace(request, output_path=str(target.parent), output_file_name=target.name, **uploads)
        with self._decoding if uploads else contextlib.nullcontext(), spelling(upload_fields).active():
            (job,) = self._replicas.resolve(lambda: request)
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
            usual_frames = min(frames, self._replicas.jobs[0].size.frames)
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
