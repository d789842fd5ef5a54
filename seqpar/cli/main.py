"""Exact sequence-parallel attention for diffusion transformers."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from seqpar_kernels.errors import UsageError

from .. import launch, logs, supervisor
from . import bench, config, doctor, generate, plan, serve, suggestions

_EPILOG = "If a flag is given twice, the last value is used. The exceptions are the flags that say to repeat them."


class _Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, and suggests a flag in place of an unknown one."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        flags, unknown = super().parse_known_args(args, namespace)
        if unknown:
            known = re.findall(r"--[\w-]+", self.format_usage())
            words = [word for word in unknown if word.startswith("--")] or unknown
            self.error("; ".join(suggestions.advice(word, known) for word in words))
        return flags, unknown

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"seqpar: error: {message} (see `{self.prog} --help`)\n")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    logs.show_on_console(is_the_command_line=True)
    parser = _Parser(prog="seqpar", description=__doc__)
    parser.add_argument("--version", action="version", version=f"seqpar {doctor.version_of('seqpar')}")
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, command in {"generate": generate, "serve": serve, "plan": plan, "bench": bench, "doctor": doctor}.items():
        subparser = commands.add_parser(
            name, help=command.__doc__, description=command.__doc__, epilog=_EPILOG, allow_abbrev=False
        )
        command.add_arguments(subparser)
        subparser.set_defaults(command=command.main)
    words = list(sys.argv[1:] if argv is None else argv)
    if (source := getattr(arguments := parser.parse_args(words), "config", None)) is None:
        return arguments
    return parser.parse_args([words[0], *config.as_flags(source, words[1:], arguments), *words[1:]])


def main(argv: Sequence[str] | None = None) -> int:
    try:
        flags = parse(argv)
        with supervisor.exit_on_sigterm():
            flags.command(flags)
    except KeyboardInterrupt:
        print("seqpar: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        rank = f"rank {os.environ['RANK']}: " if launch.under_torchrun() and not isinstance(error, UsageError) else ""
        print(f"seqpar: error: {rank}{launch.describe_error(error)}", file=sys.stderr, flush=True)
        if rank:
            os._exit(1)  # an orderly exit could wait for the other ranks for ever
        return 2 if isinstance(error, UsageError) else 1
    return 0
