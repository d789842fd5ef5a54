"""Check every weights file from its header, and that the weights fit, before anything large is downloaded or loaded."""

from .. import launch
from . import components, fit, libraries
from .files import Files
from .model import Model
from .wan import fp8, weights


def inspect(model: Model, names: list[str]) -> None:
    """`names` are the components that will be loaded."""
    libraries.hide_progress_bars()
    checkpoint, sizes = model.checkpoint, []
    for name in names:
        if name in model.experts:
            opened = weights.open_expert(checkpoint, name, model.experts[name], Files.outlines)
            sizes.append(_bytes(model, opened))
        elif checkpoint.has_weights(name):
            count = components.check(checkpoint, name)
            sizes += [2 * count] * (name in checkpoint.experts)
        else:
            components.class_of(checkpoint, name)
    if model.device == "cuda" and sizes:
        fit.check(sizes, model.placement, model.ranks, launch.ranks_here(model.ranks), checkpoint.is_wan)


def _bytes(model: Model, opened: weights.Opened) -> int:
    """On a GPU."""
    apart = [x for edit in opened.edits.values() for x in edit.products if model.setup.lora_merge_mode != "merge"]
    halved = sum(x.weight.numel() for x in fp8.layers(opened.model.blocks).values()) if model.setup.quantization else 0
    return 2 * (opened.model.num_parameters() + sum(x.down.numel() + x.up.numel() for x in apart)) - halved
