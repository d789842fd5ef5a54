"""Work out which LoRAs `--lora-path` and its fellow options give each denoiser."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from ...options.declarations import LoraOptions
from ...options.spelling import OptionError, spell
from ..checkpoint import Checkpoint
from ..files import WeightFiles

T = TypeVar("T")


class Lora(NamedTuple):
    files: WeightFiles
    scale: float
    version: str  # of the files, so that a LoRA which has been saved again under its old name counts as another
    repeats: WeightFiles | None = None  # the base LoRA that has the same contents, if there is one

    @staticmethod
    def locate(option: str, path: str, name: str | None = None, scale: float = 1.0) -> "Lora":
        files = WeightFiles.locate(option, path, name)
        return Lora(files, scale, files.version())


LoraLists = Mapping[str, tuple[Lora, ...]]
"""The LoRAs of each denoiser, by its component's name."""


def locate(options: LoraOptions, checkpoint: Checkpoint) -> LoraLists:
    """Options that end in `_2` are for the second expert."""
    given = [name for name, value in options.given_lora_options().items() if value]
    for name in given:
        checkpoint.require_second_expert_for(name)
        if not (options.lora_path or options.lora_path_2):
            raise OptionError(name, f"needs {spell('lora_path')}")
    # If only the second expert has a list, the scales and the file names are for that list.
    first = _loras("", options.lora_path, options.lora_weight_name, options.lora_scale)
    second = first
    if any(name.endswith("_2") for name in given):
        one_for_all = options.lora_scale if len(options.lora_scale or ()) == 1 else None
        inherits = not (options.lora_path and options.lora_path_2)
        names = options.lora_weight_name_2 or (options.lora_weight_name if inherits else None)
        scales = options.lora_scale_2 or (options.lora_scale if inherits else one_for_all)
        second = _loras("_2", options.lora_path_2 or options.lora_path, names, scales)
    return {name: second if name == "transformer_2" else first for name in checkpoint.denoisers}


def files_of(*lists: LoraLists) -> list[WeightFiles]:
    """Each file of these lists, once."""
    return list(dict.fromkeys(lora.files for loras in lists for each in loras.values() for lora in each))


def fetch(files: WeightFiles) -> None:
    """Download a LoRA and read all of it. One whose training diverged would spoil every result."""
    files.fetch()
    for key, tensor in files.map_tensors().items():
        if tensor.is_floating_point() and not tensor.float().isfinite().all():
            raise files.error(f"{key} holds NaN or infinity")


def _loras(
    suffix: str, paths: Sequence[str] | None, names: Sequence[str] | None, scales: Sequence[float] | None
) -> tuple[Lora, ...]:
    if not paths:
        return ()
    # One path may come with several names, which pick several files of one repository.
    each_path = [*paths] * max(1, len(names or ())) if len(paths) == 1 else paths

    def one_for_each_path(values: Sequence[T], option: str) -> Sequence[T]:
        if len(values) not in (1, len(each_path)):
            raise OptionError(
                option + suffix,
                f"is given {len(values)} times and {spell('lora_path' + suffix)} {len(each_path)}; give one for all, "
                f"or one for each (the second expert's are {spell(option + '_2')})",
            )
        return [*values] * (len(each_path) // len(values))

    each_name = one_for_each_path(names or [None], "lora_weight_name")
    each_scale = one_for_each_path(scales or [1.0], "lora_scale")
    return tuple(Lora.locate(f"lora_path{suffix}", *each) for each in zip(each_path, each_name, each_scale))
