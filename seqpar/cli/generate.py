"""Generate Wan2.2 video, or any diffusers pipeline's images or video, on one or more ranks."""

import argparse

from seqpar_kernels.errors import UsageError

from ..generate import require_extra
from . import model_flags, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what to generate")
    group.add_argument("--prompt")
    group.add_argument("--prompt-path", help="a file with a prompt on each line, or JSON Lines with a request on each")
    group.add_argument("--image-path", help="the first frame: a file or an http(s) URL")
    group.add_argument("--last-image-path", help="the last frame, likewise")
    group.add_argument("--seed", type=int, help="default: a random one, which is printed")
    group.add_argument("--from-latents", help="skip to decoding, from latents that an earlier run kept")
    model_flags.add_sampling(parser)
    model_flags.add_setup(parser)

    group = parser.add_argument_group("output")
    group.add_argument("--output-path", default="outputs", help="a folder (default: outputs)")
    group.add_argument("--output-file-name", help="default: from the prompt, and never over an existing file")
    group.add_argument("--save-output", action="store_true", help="accepted; the video is always saved")
    options.add_switch(group, "--save-latents", "keep the final latents beside the video")
    group.add_argument("--perf-dump-path", help="a file to write the timings to, as JSON")


def main(flags: argparse.Namespace) -> None:
    require_extra("video")
    from ..generate import batch

    setup, request = model_flags.read(flags)
    if flags.prompt_path is not None and (flags.prompt is not None or flags.from_latents):
        raise UsageError("--prompt-path cannot be combined with --prompt or --from-latents")
    batch.generate(setup, request, flags.prompt_path, flags.perf_dump_path)
