"""The command line, in this process or in each of a pool's ranks, on CPU."""

from unittest import mock

import torch
from safetensors.torch import load_file

from seqpar.cli.main import parse
from tests.support import wan


def output(folder):
    return ["--device=cpu", f"--output-path={folder}", "--output-file-name=out.mp4", "--save-latents"]


def command(saved, variant, folder, call=None):
    """The words that ask for `call`, by default `wan.arguments(variant)`."""
    call = call or wan.arguments(variant)
    image = [f"--image-path={saved / 'first frame.png'}"] if "image" in call else []
    return ["generate", f"--model-path={saved / variant}", *wan.flags(call), *image, *output(folder)]


def generate(words):
    """With errors raised, not printed."""
    flags = parse(words)
    flags.command(flags)


def compiling(words):
    """How many modules were compiled. They are traced in full, but no kernel is built."""
    torch._dynamo.reset()
    compile_ = torch.compile
    with mock.patch("torch.compile", side_effect=lambda f, **given: compile_(f, backend="aot_eager", **given)) as spy:
        generate(words)
    return spy.call_count


def latents(folder, name="out"):
    return load_file(folder / f"{name}.latents.safetensors")["latents"]
