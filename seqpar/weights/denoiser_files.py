"""Which files make each expert: its weights, and its list of LoRAs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from seqpar_kernels.errors import UsageError

from ..options.declarations import Setup, flag
from .checkpoint import Checkpoint
from .files import Files

T = TypeVar("T")


class Lora(NamedTuple):
    files: Files
    scale: float


@dataclass(frozen=True)
class Expert:
    weights: Files
    loras: tuple[Lora, ...] = ()

    @property
    def files(self) -> list[Files]:
        return [self.weights, *(lora.files for lora in self.loras)]


def locate(setup: Setup, checkpoint: Checkpoint) -> dict[str, Expert]:
    given = setup.given()
    for name in given:
        if name.endswith("_2") and "transformer_2" not in checkpoint.experts:
            raise UsageError(f"{flag(name)} is for a second expert, and this model has one")
        if name.startswith("lora") and not (setup.lora_path or setup.lora_path_2):
            raise UsageError(f"{flag(name)} needs --lora-path")
    # With only a list for the second expert, the scales and names are for that.
    first = _loras("", setup.lora_path, setup.lora_weight_name, setup.lora_scale) if setup.lora_path else ()
    second = first
    if any(name.startswith("lora") and name.endswith("_2") for name in given):
        one_for_all = setup.lora_scale if len(setup.lora_scale) == 1 else ()
        inherits = not (setup.lora_path and setup.lora_path_2)
        names = setup.lora_weight_name_2 or (setup.lora_weight_name if inherits else ())
        scales = setup.lora_scale_2 or (setup.lora_scale if inherits else one_for_all)
        second = _loras("-2", setup.lora_path_2 or setup.lora_path, names, scales)

    def expert(name: str) -> Expert:
        own, loras = (
            ("transformer_weights_path", first) if name == "transformer" else ("transformer_weights_path_2", second)
        )
        return Expert(Files.locate(flag(own), given[own]) if own in given else checkpoint.weights(name), loras)

    return {name: expert(name) for name in checkpoint.experts}


def _loras(suffix: str, paths: Sequence[str], names: Sequence[str], scales: Sequence[float]) -> tuple[Lora, ...]:
    def each(values: Sequence[T], what: str) -> Sequence[T]:
        if len(values) not in (1, len(paths)):
            raise UsageError(
                f"--lora-{what}{suffix} is given {len(values)} times and --lora-path{suffix} {len(paths)}; "
                f"give one for all, or one for each (the second expert's are --lora-{what}-2)"
            )
        return [*values] * (len(paths) // len(values))

    if len(paths) == 1:  # several files of one repository
        paths = [*paths] * max(1, len(names))
    rows = zip(paths, each(names or [None], "weight-name"), each(scales or [1.0], "scale"))
    return tuple(Lora(Files.locate(f"--lora-path{suffix}", path, name), scale) for path, name, scale in rows)
