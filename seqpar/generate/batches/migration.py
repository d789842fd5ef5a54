"""Give a record to each result of a batch that an earlier release has made, from that batch's resume file.

That file is JSON Lines of version 1. Each line has a request's `key` and some of its `seed`, its result's `digest` and
`is_done`, and a later line's fields replace an earlier one's. The file is only read.
"""

import contextlib
import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

import av

from ...families.base import LoadConfig
from ...media import encoding
from .. import inputs, settings
from ..job import Job
from ..saving import disk
from ..saving.outputs import cache_folder
from ..saving.records import Origin, Record
from .takes import Takes


def migrate(config: LoadConfig, jobs: list[Job], root: Path, takes: dict[Path, Takes]) -> dict[int, int]:
    """Add the records to `takes` and to the disk. Returns the seeds that were drawn, by the index of their job."""
    entries = _read(root)
    digests = {entry.get("digest") for entry in entries.values()} - {None}
    own_entries = [_entry_of(config, job, entries) for job in jobs]
    # The keys hold the folder's path and the weights' times. If none is found, those may be all that has changed.
    has_moved = not any(own_entries)
    suffixes = {job.output.suffix for job in jobs} | ({".mkv", ".png"} if entries else set())  # see `Output._suited_to`
    unrecorded = {
        path: folder.digest_of(path)
        for folder in takes.values()
        for path in folder.files
        if path.suffix in suffixes and folder.record_of(path) is None
    }
    stored = {path: _stored_in(path) for path in unrecorded}
    unrecorded = {path: digest for path, digest in unrecorded.items() if stored[path] or digest in digests}
    seeds = {}
    for index, (job, entry) in enumerate(zip(jobs, own_entries)):
        origin = settings.origin(config, job)
        if entry is not None and job.drawn_seed is not None and isinstance(entry.get("seed"), int):
            seeds[index] = entry["seed"] - job.seed_offset
        for path, digest in unrecorded.items():
            if path.parent != job.output.folder or not job.output.may_be_named(path.name):
                continue
            if digest == (entry or {}).get("digest") or (has_moved and _has_settings_of(stored[path], origin)):
                seed = stored[path].get("settings", {}).get("seed", (entry or {}).get("seed", job.request.seed))
                described = origin.stored | {"settings": origin.stored["settings"] | {"seed": seed}}
                drawn_seed = None if job.drawn_seed is None else seed - job.seed_offset
                _add(takes, job, path, dataclasses.replace(origin, stored=described, drawn_seed=drawn_seed))
                del unrecorded[path]
                break
    for job in jobs:  # what is left under a line's own name is that line's take from before it was edited
        if job.output.overwrites and stored.get(job.output.target) and unrecorded.get(job.output.target) in digests:
            _add(takes, job, job.output.target, Origin(stored[job.output.target], "", shot_list=job.shot_list))
    return seeds


def _add(takes: dict[Path, Takes], job: Job, path: Path, origin: Origin) -> None:
    folder = takes[job.output.folder]
    record = Record(path.name, disk.size_of(path), folder.digest_of(path), origin)
    folder.add(record)
    output = dataclasses.replace(job.output, token=record.digest[:16])  # the job's own token is for its next take
    record.write(output.record_path)


def _read(root: Path) -> dict[str, dict[str, Any]]:
    """The fields of each request, by its key. A run with no `--resume` kept its file in the cache."""
    in_the_cache = cache_folder() / "batches" / f"{hashlib.sha256(bytes(root)).hexdigest()[:16]}.jsonl"
    paths = [path for path in (in_the_cache, root / ".seqpar-resume.jsonl") if path.is_file()]
    entries: dict[str, dict[str, Any]] = {}
    for line in (line for path in paths for line in path.read_bytes().splitlines()):
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):  # it was cut short
            if (fields := json.loads(line)).pop("version") == 1:
                entries.setdefault(fields.pop("key"), {}).update(fields)
    return entries


def _entry_of(config: LoadConfig, job: Job, entries: dict[str, dict[str, Any]]) -> dict[str, Any] | None:
    return next((entries[key] for key in _keys(config, job) if key in entries), None) if entries else None


def _keys(config: LoadConfig, job: Job) -> list[str]:
    """The keys that the job had, with `save_settings` at either value, since its default has changed."""
    checkpoint = config.checkpoint
    loras = config.loras.in_effect(job.loras)
    weights = [checkpoint.weights(name) for name in checkpoint.components if checkpoint.has_weights(name)]
    plain = {name: x for name, x in settings.sorted_arguments(job).items() if inputs.kind_of_argument(name) is None}
    identity = {
        "settings": settings.of_job(config, job, loras, plain) | ({} if job.drawn_seed is None else {"seed": None}),
        "inputs": settings.input_digests(job),
        "weights": [(str(each), each.version()) for each in weights],
        "loras": [(name, [(str(x.files), x.version) for x in each]) for name, each in loras.items()],
    }
    output = [job.output.target.name, str(job.output.folder), job.request.save_latents]
    texts = (repr(identity | {"output": [*output, saves_settings]}) for saves_settings in (True, False))
    return [hashlib.sha256(text.encode()).hexdigest()[:32] for text in texts]


def _stored_in(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, av.FFmpegError):
        return dict(json.loads(encoding.read_text(path) or "{}"))
    return {}


def _has_settings_of(stored: dict[str, Any], origin: Origin) -> bool:
    """Whether the settings inside a result, and the names of its files, are those of the request."""
    ignored = {} if origin.drawn_seed is None else {"seed": None}
    wanted = json.loads(json.dumps(origin.stored))
    has_same_settings = stored.get("settings", {}) | ignored == wanted["settings"] | ignored
    return has_same_settings and stored.get("files") == wanted["files"]
