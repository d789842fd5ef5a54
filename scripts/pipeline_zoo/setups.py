"""What a set-up is, and how the pipelines of one family share a builder."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import diffusers

from .media import mask, picture

PROMPT = "a red circle moving up"

# These are the arguments that many calls share.
SHORT = {"max_sequence_length": 16}
UNBINNED = {"use_resolution_binning": False}
EDIT = {"image": picture(32, 32)}
REDRAW = EDIT | {"strength": 0.8}
INPAINT = REDRAW | {"mask_image": mask(32, 32)}
CONTROL = {"control_image": picture(32, 32, seed=1)}

Parts = dict[str, Any]
Builder = Callable[[str], Parts]


@dataclass(frozen=True)
class Setup:
    """`build` makes a tiny pipeline, and `call` holds the keyword arguments of a quick stock call to it."""

    build: Callable[[], Any]
    call: dict[str, Any]


def assemble(name: str, builder: Builder) -> Any:
    """Build a pipeline from those of its family's components that it takes. Any that it lacks is None."""
    cls, parts = getattr(diffusers, name), builder(name)
    if issubclass(cls, diffusers.ModularPipeline):
        pipe = cls()
        pipe.update_components(**{key: part for key, part in parts.items() if key in pipe.pretrained_component_names})
        return pipe
    taken = inspect.signature(cls).parameters
    return cls(**{key: parts.get(key) for key, slot in taken.items() if key in parts or slot.default is slot.empty})


def family(builder: Builder, shared: dict[str, Any], **members: dict[str, Any]) -> dict[str, Setup]:
    """Return a set-up for each member. Its call adds to the shared one, and None removes an argument."""
    usual = {"prompt": PROMPT, "height": 32, "width": 32, "num_inference_steps": 2} | shared
    return {
        name: Setup(partial(assemble, name, builder), {key: x for key, x in (usual | own).items() if x is not None})
        for name, own in members.items()
    }
