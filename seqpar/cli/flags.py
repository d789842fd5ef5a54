"""Make command-line flags from declared options, and read their values back."""

import argparse
import contextlib
import dataclasses
import json
from collections.abc import Iterable
from typing import Any, TypeVar

from ..options.declarations import GROUPS, LoraOptions, Request
from ..options.option import Option
from ..options.option_set import OptionSet
from ..options.sizes import PRESETS
from ..options.spelling import flag

S = TypeVar("S", bound=OptionSet)


def add_groups(parser: argparse.ArgumentParser, options: Iterable[Option]) -> dict[str, Any]:
    """Add a flag for each option, under its group's heading. Returns argparse's groups by heading."""
    groups = {heading: parser.add_argument_group(heading, description) for heading, description in GROUPS.items()}
    for option in options:
        add(groups[option.group], option)
    return groups


def add(group: Any, option: Option) -> None:
    name = flag(option.name)
    details = {"help": option.help, "metavar": option.metavar}
    if option.name == "preset":  # each choice is a flag of its own
        for preset, (height, width) in PRESETS.items():
            text = f"{width}x{height}, or that area at the image's aspect ratio"
            group.add_argument(f"--{preset}", dest="preset", action="store_const", const=preset, help=text)
    elif option.is_mapping:
        group.add_argument(name, dest=option.name, action=_AddEntry, **details)
    elif option.kind is bool:
        add_switch(group, name, option.help, option.default)
    else:
        details |= {"action": "append"} if option.repeatable else {"default": option.default}
        kind = option.kind if option.kind in (int, float) else str
        group.add_argument(name, type=kind, choices=option.choices or None, **details)


class _AddEntry(argparse.Action):
    """Collects NAME=VALUE in a dict. A value is JSON, or else text."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, entry: Any, option_string: Any = None) -> None:
        name, equals, value = entry.partition("=")
        if not (name and equals):
            raise argparse.ArgumentError(self, f"must be NAME=VALUE, got {entry!r}")
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
        setattr(namespace, self.dest, (getattr(namespace, self.dest) or {}) | {name: value})


def read(arguments: argparse.Namespace, option_set: type[S]) -> S:
    """The values of the set's flags, checked. An option with no flag on this command keeps its default."""
    return option_set().updated({name: getattr(arguments, name, None) for name in option_set.options()})


def read_request(arguments: argparse.Namespace) -> Request:
    """The LoRA flags are left out, because they say what the model is loaded with."""
    return dataclasses.replace(read(arguments, Request), **vars(LoraOptions()))


def add_switch(group: Any, name: str, help: str, default: bool | None = False) -> None:
    """As in SGLang, a switch may be followed by true or false."""
    group.add_argument(name, type=_boolean, nargs="?", const=True, default=default, metavar="BOOL", help=help)


def add_json(group: Any) -> None:
    group.add_argument("--json", action="store_true", help="print one JSON object in place of the table")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"must be true or false, got {text!r}")
    return text.lower() in ("true", "1")
