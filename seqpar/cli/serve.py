"""Keep a model loaded, and serve it over HTTP with OpenAI's API."""

import argparse
import os

from seqpar_kernels.errors import UsageError

from ..extras import refuse_windows, require_extra
from ..options.declarations import LoadOptions, Request
from ..serve.limits import Limits
from . import config, flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    config.add_flag(parser)
    group = parser.add_argument_group("server", "The sampling flags below set the defaults of each request.")
    group.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    group.add_argument("--port", type=int, default=30000, help="default: 30000; 0 takes any free port")
    group.add_argument("--api-key", help="the key that every route but /health asks for (default: $SEQPAR_API_KEY)")
    flags.add_switch(group, "--allow-unauthenticated", "serve other machines although there is no key")
    group.add_argument(
        "--served-model-name", help="the name that clients see (default: the hub id, or the folder's name)"
    )
    group.add_argument("--output-path", default="outputs", help="the folder that keeps the jobs (default: outputs)")
    group.add_argument(
        "--root-path", default="", help="the prefix under which a proxy shows the server, such as /video"
    )
    text = "a LoRA that clients may choose; a second path is for the low-noise expert. Repeat it to offer several"
    group.add_argument("--named-lora", action="append", default=[], metavar="NAME=PATH[,PATH_2]", help=text)
    text = "an argument of the pipeline's call that clients may set. Repeat it to allow several"
    group.add_argument("--allow-pipeline-arg", action="append", default=[], metavar="NAME", help=text)
    group = parser.add_argument_group("limits")
    for limit in Limits.options().values():
        flags.add(group, limit)
    defaults = [option for option in Request.options().values() if option.server_default]
    flags.add_groups(parser, [*defaults, *LoadOptions.options().values()])


def main(arguments: argparse.Namespace) -> None:
    refuse_windows("seqpar serve")
    require_extra("serve")
    from ..serve import server
    from ..serve.access import Access
    from ..serve.request_parser import Allowed

    key = os.environ.get("SEQPAR_API_KEY") if arguments.api_key is None else arguments.api_key
    if key is not None and not (key := key.strip()):  # most likely an unset variable, where a key was meant
        raise UsageError("--api-key (or SEQPAR_API_KEY) is empty; give a key, or leave it out")
    options = flags.read(arguments, LoadOptions)
    defaults = flags.read_request(arguments)
    if arguments.root_path and not arguments.root_path.startswith("/"):
        raise UsageError(f"--root-path must start with /, got {arguments.root_path!r}")
    address = server.Address(arguments.host, arguments.port, arguments.root_path)
    access = Access(key, arguments.allow_unauthenticated)
    allowed = Allowed.from_flags(arguments.named_lora, arguments.allow_pipeline_arg)
    server.serve(
        options, defaults, address, arguments.served_model_name, access, allowed, flags.read(arguments, Limits)
    )
