"""From a model's path to its checkpoint and its family."""

from ..weights.checkpoint import Checkpoint, find_source
from .base import Family
from .generic.family import GenericFamily
from .wan import checkpoints as wan
from .wan.family import WanFamily, WanVariantFamily

# The first that matches is taken, and the last always does.
_FAMILIES: tuple[Family, ...] = (WanFamily(), WanVariantFamily(), GenericFamily())


def locate(model_path: str | None, revision: str | None = None) -> tuple[Checkpoint, Family]:
    """With no `model_path`, this is the small Wan model that is built in."""
    source = find_source(wan.full_path(model_path), revision)
    wan.refuse_original_layout(source)
    checkpoint = Checkpoint.read(source)
    family = next(family for family in _FAMILIES if family.matches(checkpoint))
    return family.adapt(checkpoint), family


def is_built_in(model_path: str | None) -> bool:
    return wan.is_built_in(model_path)
