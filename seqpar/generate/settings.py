"""The settings that decide a result. They are stored inside it, so that `--config` can make it again."""

import importlib.metadata
import json
import posixpath
import urllib.parse
from pathlib import Path
from typing import Any

from ..families import registry
from ..families.base import LoadConfig
from ..options.declarations import INPUT_OPTIONS, LoadOptions, Request
from ..schedulers import error_meter
from ..weights.files import WeightFiles
from ..weights.loras.lists import Lora, LoraLists
from . import inputs
from .job import Job
from .saving.resume import digest_of

VERSION = 1
_OF_THE_REQUEST = {name for name, option in Request.options().items() if option.stored}
_OF_THE_MODEL = {name for name, option in LoadOptions.options().items() if option.stored}
STORED_OPTIONS = (
    _OF_THE_REQUEST | _OF_THE_MODEL | {"lora_scale", "lora_scale_2", "lora_merge_mode", "attention_backend"}
)
"""The only options that a result's stored settings may set. None of them takes a path or a URL."""


def file_names(request: Request) -> dict[str, list[str]]:
    """The names of a request's input files, before they are read, by option or by `pipeline_args.NAME`."""
    given = {name: getattr(request, name) for name in (*INPUT_OPTIONS, "from_latents")}
    for name, value in (request.pipeline_args or {}).items():
        if inputs.is_file_argument(name, value):
            given[f"pipeline_args.{name}"] = value
    lists = {name: x if type(x) in (list, tuple) else [x] for name, x in given.items() if x}
    return {name: list(map(_file_name, sources)) for name, sources in lists.items()}


def describe(config: LoadConfig, job: Job) -> dict[str, Any]:
    """`settings` are options with their values, and `files` names what must be given with them, by option."""
    options, checkpoint = config.options, config.checkpoint
    files = dict(job.input_names)
    if not registry.is_built_in(options.model_path):
        files["model_path"] = [checkpoint.source.hub_id or f"a folder that holds a {checkpoint.pipeline_name}"]
    files |= {each.source.option: [_weights_name(each)] for each in checkpoint.single_files.values()}
    added = job.loras or config.loras.added
    for option, loras in {"base_lora_path": config.loras.base, "lora_path": added}.items():
        files |= {option + suffix: [_weights_name(x.files) for x in each] for suffix, each in _by_suffix(loras).items()}
    arguments = {name: x for name, x in _arguments(job).items() if not inputs.is_file_argument(name, x)}
    settings = _settings(config, job, added, arguments)
    return {"version": VERSION, "seqpar": _seqpar_version(), "settings": settings, "files": files}


def _arguments(job: Job) -> dict[str, Any]:
    """The pipeline's arguments by name, since the order that they were given in means nothing."""
    return dict(sorted((job.request.pipeline_args or {}).items()))


def _settings(config: LoadConfig, job: Job, loras: LoraLists, arguments: dict[str, Any]) -> dict[str, Any]:
    given = {name: x for name, x in job.request.given().items() if name in _OF_THE_REQUEST and name != "preset"}
    given.pop("pipeline_args", None)
    settings = Request().updated(given).given()  # a default of 16 is then stored as a flag's 16.0 would be
    if plain := {name: value for name, value in arguments.items() if _is_json(value)}:
        settings["pipeline_args"] = plain
    for name, value in config.options.given().items():
        if name in _OF_THE_MODEL or name == "lora_merge_mode":
            settings[name] = value
    if config.backend in error_meter.BACKENDS:
        settings["attention_backend"] = config.backend
    return settings | {f"lora_scale{suffix}": [x.scale for x in each] for suffix, each in _by_suffix(loras).items()}


def _by_suffix(loras: LoraLists) -> dict[str, tuple[Lora, ...]]:
    """The lists by the suffix of their options, without one that is empty or that repeats the first."""
    first = next(iter(loras.values()))
    second = loras.get("transformer_2", ())
    return {suffix: each for suffix, each in {"": first, "_2": () if second == first else second}.items() if each}


def as_text(config: LoadConfig, job: Job) -> str | None:
    return json.dumps(describe(config, job)) if job.request.save_settings else None


def identity(config: LoadConfig, job: Job) -> dict[str, Any]:
    """All that must be the same for an earlier result to stand for this job: also its name, and its files' contents."""
    request, checkpoint = job.request, config.checkpoint
    loras = config.loras.in_effect(job.loras)
    weights = [checkpoint.weights(name) for name in checkpoint.components if checkpoint.has_weights(name)]
    arguments = _arguments(job)
    latents = request.from_latents and digest_of(Path(request.from_latents))
    # The keys in resume files depend on this split, which goes by name. "inputs" holds every argument in any case.
    plain = {name: value for name, value in arguments.items() if inputs.kind_of_argument(name) is None}
    return {
        "settings": _settings(config, job, loras, plain) | ({"seed": None} if job.has_drawn_seed else {}),
        "inputs": inputs.with_digests(
            [list(arguments.items()), *(getattr(request, x) for x in INPUT_OPTIONS), latents]
        ),
        "weights": [(str(each), each.version()) for each in weights],
        "loras": [(name, [(str(x.files), x.version) for x in each]) for name, each in loras.items()],
        "output": [job.output.target.name, str(job.output.folder), request.save_latents, request.save_settings],
    }


def _is_json(value: Any) -> bool:
    """Whether an argument can be stored. From Python it may be any object."""
    try:
        return bool(json.dumps(value))
    except TypeError:
        return False


def _file_name(source: Any) -> str:
    if isinstance(source, inputs.Upload):
        return source.name
    if not isinstance(source, str):
        return "an input that was given from Python"
    is_url = source.lower().startswith(("http://", "https://"))
    return posixpath.basename(urllib.parse.urlsplit(source).path) if is_url else Path(source).name


def _weights_name(files: WeightFiles) -> str:
    return str(files) if files.source.hub_id else posixpath.basename(files.names[0])


def _seqpar_version() -> str:
    try:
        return importlib.metadata.version("seqpar")
    except importlib.metadata.PackageNotFoundError:  # it is run from a checkout
        return "unknown"
