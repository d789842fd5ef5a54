"""Check every weights file from its header, and that the weights fit, before anything large is downloaded or loaded."""

import dataclasses

from .. import launch
from . import components, fit
from .files import Files
from .model import Model
from .settings import flag
from .wan import fp8, weights


def inspect(model: Model, names: list[str], stays: bool) -> Model:
    """`names` are the components that will be loaded. A model that `stays` comes back with the offloads it needs."""
    checkpoint, sizes = model.checkpoint, {}
    for name in names:
        if name in model.experts:
            sizes[name] = _bytes(model, weights.open_expert(checkpoint, name, model.experts[name], Files.outlines))
        elif checkpoint.has_weights(name):
            sizes[name] = 2 * components.check(checkpoint, name)
        else:
            components.load(checkpoint, name)  # a tokenizer or a scheduler, which is small
    experts = [sizes[name] for name in checkpoint.experts if name in sizes]
    if model.device != "cuda" or not experts:
        return model
    encoders = sum(size for name, size in sizes.items() if "text_encoder" in name)
    needed = fit.offloads(experts, encoders, model.placement, model.ranks, checkpoint.is_wan) if stays else []
    if added := [name for name in needed if not getattr(model.setup, name)]:
        note = f"to stay loaded with room to work, the model takes {' and '.join(map(flag, added))}"
        model = dataclasses.replace(model, setup=model.setup.updated(dict.fromkeys(added, True)), note=note)
    fit.check(experts, model.placement, model.ranks, launch.ranks_here(model.ranks), checkpoint.is_wan)
    return model


def _bytes(model: Model, opened: weights.Opened) -> int:
    """On a GPU."""
    apart = [x for edit in opened.edits.values() for x in edit.products if model.setup.lora_merge_mode != "merge"]
    halved = sum(x.weight.numel() for x in fp8.layers(opened.model.blocks).values()) if model.setup.quantization else 0
    return 2 * (opened.model.num_parameters() + sum(x.down.numel() + x.up.numel() for x in apart)) - halved
