"""Import diffusers and transformers without their chatter. What they say later, about weights, is still shown."""

import contextlib
import logging
from collections.abc import Iterator

import diffusers
import transformers


@contextlib.contextmanager
def muted() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def hide_progress_bars() -> None:
    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()


with muted():  # these import torchao wherever it is installed, and it reports each kernel library that it cannot load
    _ = transformers.PreTrainedModel, diffusers.WanPipeline
