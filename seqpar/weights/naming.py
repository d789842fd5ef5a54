"""Match the keys of a weights file to a model's parameters, whichever tool wrote the file."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

# What trainers and front ends put before a parameter's name.
_PREFIX = re.compile(
    r"(base_model|model|diffusion_model|transformer|unet|pipe|dit|module|_orig_mod)\."
    r"|(text_model|language_model)[._]|lora_(unet|transformer)_+|lycoris_"
)


def without_prefix(key: str) -> str:
    return _suffixes(key)[-1]


def _suffixes(key: str) -> list[str]:
    """The key, and what is left as each of its prefixes is removed in turn."""
    return [key, *(_suffixes(key[prefix.end() :]) if (prefix := _PREFIX.match(key)) else ())]


@dataclass(frozen=True)
class KeyNaming:
    """What a family of models says about the keys in one component's files."""

    # From a parameter's name in diffusers to its name in the makers' own code.
    original_name: Callable[[str], str] | None = None
    is_optional: Callable[[str], bool] | None = None  # whether a LoRA's key is skipped if this model lacks its layer
    optional_layers: str = ""  # describes those layers, for the log


def _published_encoder_name(name: str) -> str:
    """transformers 5 nests the parts of a model more deeply than the files that were published before it."""
    return re.sub(r"^vision_tower\.(vision_model\.)?", "vision_model.", without_prefix(name))


DIFFUSERS_NAMES = KeyNaming()
ENCODER_NAMES = KeyNaming(_published_encoder_name)


class ParameterIndex:
    """Finds a parameter by diffusers' name or the original one, with any known prefix, and with dots or underscores."""

    def __init__(self, parameters: Iterable[str], naming: KeyNaming) -> None:
        names, original = list(parameters), naming.original_name or str
        aliases = {original(name): name for name in names} | {name: name for name in names}
        self._names = {alias.replace(".", "_"): name for alias, name in aliases.items()} | aliases

    def find(self, key: str) -> str | None:
        """diffusers' name of the parameter that a file means by `key`."""
        spellings = (spelling for rest in _suffixes(key) for spelling in (rest, rest.replace(".", "_")))
        return next(filter(None, map(self._names.get, spellings)), None)
