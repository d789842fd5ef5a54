"""Check every weights file from its header, before anything large is downloaded or loaded."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..weights import components, denoisers
from ..weights.checkpoint import Checkpoint
from ..weights.denoiser_files import Expert
from ..weights.files import Files


class WeightBytes(NamedTuple):
    """In 16 bits."""

    components: dict[str, int]  # by name, without Wan's experts
    loras: int  # the low-rank matrices of the expert that has the most


def inspect(checkpoint: Checkpoint, experts: Mapping[str, Expert], names: Sequence[str]) -> WeightBytes:
    """`names` are the components that will be loaded."""
    sizes, loras = {}, 0
    for name in names:
        if name in experts:
            edits = denoisers.open_expert(checkpoint, name, experts[name], Files.outlines).edits.values()
            loras = max(loras, sum(2 * (x.down.numel() + x.up.numel()) for edit in edits for x in edit.products))
        elif checkpoint.has_weights(name):
            sizes[name] = 2 * components.check(checkpoint, name)
        else:
            components.load(checkpoint, name)  # a tokenizer or a scheduler, which is small
    return WeightBytes(sizes, loras)
