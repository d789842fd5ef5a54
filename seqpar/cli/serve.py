"""Keep a model loaded, and serve it to OpenAI's client over HTTP."""

import argparse
import dataclasses
import os

from seqpar_kernels.errors import UsageError

from ..generate import require_extra
from ..serve.limits import Limits
from . import model_flags, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("server", "The sampling flags below set the defaults of each request.")
    group.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    group.add_argument("--port", type=int, default=30000, help="default: 30000; 0 takes a free one")
    group.add_argument("--api-key", help="what every route but /health asks for (default: $SEQPAR_API_KEY)")
    options.add_switch(group, "--allow-unauthenticated", "serve other machines with no key")
    group.add_argument("--served-model-name", help="default: --model-path")
    group.add_argument("--output-path", default="outputs", help="the folder that keeps the jobs (default: outputs)")
    group = parser.add_argument_group("limits")
    for limit in dataclasses.fields(Limits):
        text = f"{limit.metadata['help']} (default: {limit.default})"
        group.add_argument(f"--{limit.name.replace('_', '-')}", type=options.positive, default=limit.default, help=text)
    model_flags.add_sampling(parser)
    model_flags.add_setup(parser)


def main(flags: argparse.Namespace) -> None:
    require_extra("serve")
    from ..serve import server
    from ..serve.access import Access

    key = os.environ.get("SEQPAR_API_KEY") if flags.api_key is None else flags.api_key
    if key is not None and not (key := key.strip()):  # most likely an unset variable, where a key was meant
        raise UsageError("--api-key (or SEQPAR_API_KEY) is empty; give a key, or leave it out")
    limits = Limits(**{limit.name: getattr(flags, limit.name) for limit in dataclasses.fields(Limits)})
    access = Access(key, flags.allow_unauthenticated)
    server.serve(*model_flags.read(flags), (flags.host, flags.port), flags.served_model_name, access, limits)
