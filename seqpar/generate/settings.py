"""The settings that decide a result. Its record holds them, so that `--config` can make it again."""

import importlib.metadata
import json
import posixpath
import urllib.parse
from pathlib import Path
from typing import Any

from ..families import registry
from ..families.base import CheckedRequest, LoadConfig
from ..options.declarations import INPUT_OPTIONS, LoadOptions, Request
from ..schedulers import error_meter
from ..weights import fingerprints
from ..weights.files import WeightFiles
from ..weights.loras.lists import Lora, LoraLists
from . import inputs
from .job import Job
from .saving import disk
from .saving.records import Origin

VERSION = 1
_OF_THE_REQUEST = {name for name, option in Request.options().items() if option.stored}
_OF_THE_MODEL = {name for name, option in LoadOptions.options().items() if option.stored}
_OF_DECODING = ("fps", "output_format", "crf", "vae_precision")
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


def origin(config: LoadConfig, job: Job) -> Origin:
    return Origin(_describe(config, job), job.key, job.drawn_seed, job.shot_list, job.is_resuming)


def _describe(config: LoadConfig, job: Job) -> dict[str, Any]:
    """`settings` are options with their values, and `files` names what must be given with them, by option."""
    options, checkpoint = config.options, config.checkpoint
    files = dict(job.input_names)
    if not registry.is_built_in(options.model_path):
        files["model_path"] = [checkpoint.source.hub_id or f"a folder that holds a {checkpoint.pipeline_name}"]
    files |= {each.source.option: [_weights_name(each)] for each in checkpoint.single_files.values()}
    added = job.loras or config.loras.added
    for option, loras in {"base_lora_path": config.loras.base, "lora_path": added}.items():
        files |= {option + suffix: [_weights_name(x.files) for x in each] for suffix, each in _by_suffix(loras).items()}
    arguments = {name: x for name, x in sorted_arguments(job).items() if not inputs.is_file_argument(name, x)}
    settings = of_job(config, job, added, arguments)
    if "from_latents" in files:  # the prompt, the seed and the rest were decided when the latents were made
        earlier = job.inherited or {"settings": {}, "files": files}
        kept = {name: x for name, x in earlier["settings"].items() if name not in _OF_DECODING}
        settings = kept | {name: x for name, x in settings.items() if name in _OF_DECODING}
        files = earlier["files"]
    return {"version": VERSION, "seqpar": _seqpar_version(), "settings": settings, "files": files}


def sorted_arguments(job: CheckedRequest) -> dict[str, Any]:
    """The pipeline's arguments by name, since the order that they were given in means nothing."""
    return dict(sorted((job.request.pipeline_args or {}).items()))


def of_job(config: LoadConfig, job: CheckedRequest, loras: LoraLists, arguments: dict[str, Any]) -> dict[str, Any]:
    given = {name: x for name, x in job.request.given().items() if name in _OF_THE_REQUEST and name != "preset"}
    given.pop("pipeline_args", None)
    settings = Request().updated(given).given()  # a default of 16 is then stored as a flag's 16.0 would be
    if plain := {name: value for name, value in arguments.items() if _is_json(value)}:
        settings["pipeline_args"] = plain
    scales = {f"lora_scale{suffix}": [x.scale for x in each] for suffix, each in _by_suffix(loras).items()}
    return settings | _lossy_options(config) | scales


def _lossy_options(config: LoadConfig) -> dict[str, Any]:
    options = {name: x for name, x in config.options.given().items() if name in (*_OF_THE_MODEL, "lora_merge_mode")}
    return options | ({"attention_backend": config.backend} if config.backend in error_meter.BACKENDS else {})


def _by_suffix(loras: LoraLists) -> dict[str, tuple[Lora, ...]]:
    """The lists by the suffix of their options, without one that is empty or that repeats the first."""
    first = next(iter(loras.values()))
    second = loras.get("transformer_2", ())
    return {suffix: each for suffix, each in {"": first, "_2": () if second == first else second}.items() if each}


def model_key(config: LoadConfig, model: fingerprints.Fingerprints, own_loras: LoraLists | None) -> str:
    """`model` is the checkpoint's fingerprints. `--fast` counts as itself, since its choices depend on the cards."""
    lossy = _lossy_options(config) | dict.fromkeys(config.left_to_fast, "fast")
    loras = config.loras.in_effect(own_loras)
    applied = {name: [(fingerprints.of_weights(x.files), x.scale) for x in each] for name, each in loras.items()}
    return fingerprints.digest((sorted(model.items()), sorted(lossy.items()), sorted(applied.items())))


def fingerprints_of(config: LoadConfig) -> dict[str, str]:
    """All that another machine must have in common with this one, under names that suit a message."""
    parts = {name: fingerprint for (_, name), fingerprint in fingerprints.of_model(config.checkpoint).items()}
    return parts | {
        "the LoRAs or the lossy options": model_key(config, {}, None),
        "seqpar's version": _seqpar_version(),
    }


def job_key(checked: CheckedRequest, model_key: str, seed: object) -> str:
    """All that must be the same for an earlier result to stand for a job. `seed` stands for the request's own."""
    request = checked.request
    given = {name: x for name, x in request.given().items() if name in _OF_THE_REQUEST}
    numbers = Request().updated({name: x for name, x in given.items() if name not in ("preset", "pipeline_args")})
    name = request.output_file_name and Path(request.output_file_name).name
    output = name, request.save_latents, request.save_settings
    settings = sorted((numbers.given() | {"seed": seed}).items())
    return fingerprints.digest((model_key, settings, input_digests(checked), output))


def input_digests(checked: CheckedRequest) -> list[Any]:
    """The pipeline's arguments, the input files and any latents, with a digest in place of each file's contents."""
    request = checked.request
    latents = request.from_latents and disk.digest_of(Path(request.from_latents))
    files = (getattr(request, name) for name in INPUT_OPTIONS)
    return list(inputs.with_digests([list(sorted_arguments(checked).items()), *files, latents]))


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
