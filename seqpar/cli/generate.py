"""Generate Wan video, or any diffusers pipeline's images or video, on one or more ranks."""

import argparse

from seqpar_kernels.errors import UsageError

from ..extras import refuse_windows, require_extra
from ..options.declarations import LoadOptions, Request
from . import config, flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    config.add_flag(parser)
    groups = flags.add_groups(parser, (Request.options() | LoadOptions.options()).values())
    text = "a file with a prompt on each line, or with a request on each: JSON Lines, or CSV or TSV with a header"
    groups["what to generate"].add_argument("--prompt-path", help=text)
    text = "skip the requests whose results are there with the same settings, and reuse the seeds that were drawn"
    flags.add_switch(groups["output"], "--resume", text)
    groups["output"].add_argument("--save-output", action="store_true", help="has no effect: the video is always saved")
    groups["output"].add_argument("--perf-dump-path", help="a file to write the timings to, as JSON")


def main(arguments: argparse.Namespace) -> None:
    refuse_windows("seqpar generate")
    require_extra("video")
    from ..generate.batches import run

    options = flags.read(arguments, LoadOptions)
    request = flags.read_request(arguments)
    if arguments.prompt_path is not None and (request.prompt is not None or request.from_latents):
        raise UsageError("--prompt-path cannot be combined with --prompt or --from-latents")
    run.generate(options, request, arguments.prompt_path, arguments.perf_dump_path, arguments.resume)
