"""`--config`: turn a JSON or YAML file, or the settings of one of our results, into flags."""

import argparse
import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from seqpar_kernels.errors import UsageError

from ..extras import require_extra
from ..logs import log
from ..options.declarations import LoadOptions, Request
from ..options.sizes import PRESETS
from ..options.spelling import KEYWORDS, OptionError, flag

RECIPES = Path(__file__).with_name("recipes")
_RESULTS = (".mp4", ".mov", ".mkv", ".png")
# A flag that is given also takes the place of these options of the file, which would otherwise override it.
_REPLACES = {"--prompt-path": ("prompt",), **{f"--{name}": ("height", "width", "preset") for name in PRESETS}}


def add_flag(parser: argparse.ArgumentParser) -> None:
    names = ", ".join(path.stem for path in sorted(RECIPES.glob("*.yaml")))
    text = (
        f"take flags from JSON or YAML, from a result of seqpar, or from a recipe ({names}); flags that are given win"
    )
    parser.add_argument("--config", metavar="FILE", help=text)


def as_flags(source: str, given: Sequence[str], arguments: argparse.Namespace) -> list[str]:
    """The words to put before those that were `given`. `arguments` is what those alone were parsed into."""
    require_extra("video")
    path = Path(source).expanduser()
    path = recipe if not path.exists() and (recipe := RECIPES / f"{path.name}.yaml").exists() else path
    flags = {word.partition("=")[0] for word in given if word.startswith("--")}
    try:
        is_result = path.is_dir() or path.suffix.lower() in _RESULTS
        values = _of_result(path, flags, arguments) if is_result else _of_text(path, arguments)
        replaced = {name for each in flags for name in _REPLACES.get(each, ())}
        with KEYWORDS.active():
            words = {name: _words(name, value, vars(arguments)) for name, value in values.items() if value is not None}
    except OSError as error:
        raise OptionError("config", f"{source!r} cannot be read: {error.strerror or error}") from None
    except (ValueError, RecursionError) as error:
        raise OptionError("config", f"{source!r}: {error}") from None
    kept = (name for name in words if name == "pipeline_args" or not (flag(name) in flags or name in replaced))
    return [word for name in kept for word in words[name]]


def _of_text(path: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    from . import config_text

    def takes_text(name: str) -> bool:
        if (option := (Request.options() | LoadOptions.options()).get(name)) is not None:
            return option.kind not in (bool, int, float)
        return not isinstance(getattr(arguments, name, None), int | float)

    return config_text.read(path, takes_text)


def _of_result(path: Path, flags: Collection[str], arguments: argparse.Namespace) -> dict[str, Any]:
    """A result may come from anyone, so it can name no path and no URL. The files that it needs must be given."""
    import pydantic

    from ..generate import inputs, settings
    from ..generate.saving import records
    from ..media import encoding

    record = records.find(path)
    text = encoding.read_text(path) if record is None else json.dumps(record.origin.stored)
    if text is None or not text.startswith("{"):
        raise UsageError(
            "its folder has no record of it, and it holds no settings of seqpar; they stay in the folder that a result "
            "was saved in, unless it is made with --save-settings true"
        )
    fields: Any = {"version": (int, ...), "settings": (dict[str, Any], ...), "files": (dict[str, list[str]], ...)}
    try:
        stored: Any = pydantic.create_model("Stored", **fields).model_validate(json.loads(text))
    except ValueError:
        raise UsageError("the settings in it are damaged, or are another program's") from None
    if stored.version != settings.VERSION:
        raise UsageError(f"its settings are of version {stored.version}, which needs a later release of seqpar")
    pipeline_args = stored.settings.get("pipeline_args")
    forbidden = sorted(stored.settings.keys() - settings.STORED_OPTIONS)
    if isinstance(pipeline_args, dict):
        forbidden += [name for name, value in pipeline_args.items() if inputs.is_file_argument(name, value)]
    if forbidden:
        raise UsageError(f"it sets {forbidden[0]!r}, which a result's settings may not")
    missing = []
    for name, names in stored.files.items():
        option, _, argument = name.partition(".")
        if not (argument in (getattr(arguments, option, None) or ()) if argument else flag(option) in flags):
            words = f"{flag(option)} {argument}=" if argument else flag(option)
            missing.append(f"{words} ({', '.join(map(ascii, names))})")
    if missing:
        raise UsageError(f"it was made with files that you must give too: {', '.join(missing)}")
    if stored.settings.get("wire") == "fp8":
        log.warning("seqpar: %s was made with the fp8 wire, so the more accurate int8 takes its place", path)
        stored.settings["wire"] = "int8"
    return dict(stored.settings)


def _words(name: str, value: Any, known: Collection[str]) -> list[str]:
    if name not in known or name in ("config", "command"):
        raise UsageError(f"{name!r} is not a flag of this command")
    if (option := (Request.options() | LoadOptions.options()).get(name)) is not None:
        value = option.parse(value)
    if name == "preset":
        return [f"--{value}"]
    if isinstance(value, dict):
        as_text = json.dumps if name == "pipeline_args" else str
        return [f"{flag(name)}={key}={as_text(each)}" for key, each in value.items()]
    return [f"{flag(name)}={each}" for each in (value if isinstance(value, list | tuple) else [value])]
