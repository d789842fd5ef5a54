"""Match the keys of a weights file to a model's parameters, whichever tool wrote the file."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

# What trainers and front ends put before a parameter's name.
_PREFIX = re.compile(
    r"^((base_model|model|diffusion_model|transformer|pipe|dit|module|_orig_mod)\.|lora_(unet|transformer)_+)*"
)


def without_prefix(key: str) -> str:
    return _PREFIX.sub("", key)


@dataclass(frozen=True)
class KeyNaming:
    """What a family of models says about the keys in its files."""

    original_name: Callable[[str], str]  # from a parameter's name in diffusers to its name in the makers' own code
    is_optional: Callable[[str], bool]  # whether a LoRA's key is skipped if this model lacks its layer
    optional_layers: str  # describes those layers, for the log


class ParameterIndex:
    """Finds a parameter by diffusers' name or the original one, with any known prefix, and with dots or underscores."""

    def __init__(self, parameters: Iterable[str], naming: KeyNaming) -> None:
        aliases = ((alias, name) for name in parameters for alias in (name, naming.original_name(name)))
        self._names = {alias.replace(".", "_"): name for alias, name in aliases}

    def find(self, key: str) -> str | None:
        """diffusers' name of the parameter that a file means by `key`."""
        return self._names.get(without_prefix(key).replace(".", "_"))
