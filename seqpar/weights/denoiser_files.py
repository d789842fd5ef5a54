"""Work out which files make each denoiser: its weights, and its list of LoRAs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from ..options.declarations import LoadOptions
from ..options.spelling import OptionError, spell
from .checkpoint import Checkpoint
from .files import WeightFiles

T = TypeVar("T")


class Lora(NamedTuple):
    files: WeightFiles
    scale: float


@dataclass(frozen=True)
class DenoiserFiles:
    weights: WeightFiles
    loras: tuple[Lora, ...] = ()

    @property
    def all_files(self) -> list[WeightFiles]:
        return [self.weights, *(lora.files for lora in self.loras)]


def locate(options: LoadOptions, checkpoint: Checkpoint) -> dict[str, DenoiserFiles]:
    """The files of each denoiser, by its component's name. Options that end in `_2` are for the second denoiser."""
    given = options.given()
    for name in given:
        if name.endswith("_2") and "transformer_2" not in checkpoint.denoisers:
            raise OptionError(name, "is for a second expert, and this model has only one")
        if name.startswith("lora") and not (options.lora_path or options.lora_path_2):
            raise OptionError(name, f"needs {spell('lora_path')}")
    # If only the second denoiser has a list, the scales and the file names are for that list.
    first = _loras("", options.lora_path, options.lora_weight_name, options.lora_scale) if options.lora_path else ()
    second = first
    if any(name.startswith("lora") and name.endswith("_2") for name in given):
        one_for_all = options.lora_scale if len(options.lora_scale) == 1 else ()
        inherits = not (options.lora_path and options.lora_path_2)
        names = options.lora_weight_name_2 or (options.lora_weight_name if inherits else ())
        scales = options.lora_scale_2 or (options.lora_scale if inherits else one_for_all)
        second = _loras("_2", options.lora_path_2 or options.lora_path, names, scales)

    def files_of(name: str) -> DenoiserFiles:
        suffix, loras = ("", first) if name == "transformer" else ("_2", second)
        option = f"transformer_weights_path{suffix}"
        weights = WeightFiles.locate(option, given[option]) if option in given else checkpoint.weights(name)
        return DenoiserFiles(weights, loras)

    return {name: files_of(name) for name in checkpoint.denoisers}


def _loras(suffix: str, paths: Sequence[str], names: Sequence[str], scales: Sequence[float]) -> tuple[Lora, ...]:
    def one_for_each_path(values: Sequence[T], option: str) -> Sequence[T]:
        if len(values) not in (1, len(paths)):
            raise OptionError(
                option + suffix,
                f"is given {len(values)} times and {spell('lora_path' + suffix)} {len(paths)}; give one for all, "
                f"or one for each (the second expert's are {spell(option + '_2')})",
            )
        return [*values] * (len(paths) // len(values))

    if len(paths) == 1:  # the names may pick several files of one repository
        paths = [*paths] * max(1, len(names))
    each_name = one_for_each_path(names or [None], "lora_weight_name")
    rows = zip(paths, each_name, one_for_each_path(scales or [1.0], "lora_scale"))
    return tuple(Lora(WeightFiles.locate(f"lora_path{suffix}", path, name), scale) for path, name, scale in rows)
