"""Keep a model loaded, and serve it over HTTP with OpenAI's API."""

import argparse
import os

from seqpar_kernels.errors import UsageError

from ..extras import require_extra
from ..options.declarations import LoadOptions, Request
from ..serve.limits import Limits
from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("server", "The sampling flags below set the defaults of each request.")
    group.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    group.add_argument("--port", type=int, default=30000, help="default: 30000; 0 takes any free port")
    group.add_argument("--api-key", help="the key that every route but /health asks for (default: $SEQPAR_API_KEY)")
    flags.add_switch(group, "--allow-unauthenticated", "serve other machines although there is no key")
    group.add_argument("--served-model-name", help="the name that clients see (default: --model-path)")
    group.add_argument("--output-path", default="outputs", help="the folder that keeps the jobs (default: outputs)")
    group = parser.add_argument_group("limits")
    for limit in Limits.options().values():
        flags.add(group, limit)
    sampling = [option for option in Request.options().values() if option.group == "sampling"]
    flags.add_groups(parser, [*sampling, *LoadOptions.options().values()])


def main(arguments: argparse.Namespace) -> None:
    require_extra("serve")
    from ..serve import server
    from ..serve.access import Access

    key = os.environ.get("SEQPAR_API_KEY") if arguments.api_key is None else arguments.api_key
    if key is not None and not (key := key.strip()):  # most likely an unset variable, where a key was meant
        raise UsageError("--api-key (or SEQPAR_API_KEY) is empty; give a key, or leave it out")
    options, defaults = flags.read(arguments, LoadOptions), flags.read(arguments, Request)
    address, access = (arguments.host, arguments.port), Access(key, arguments.allow_unauthenticated)
    server.serve(options, defaults, address, arguments.served_model_name, access, flags.read(arguments, Limits))
