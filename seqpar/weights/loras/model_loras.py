"""The LoRAs of a loaded model: its base LoRAs, which are part of it, and those that are added to them."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass

from ...options.declarations import LoadOptions, LoraOptions
from ...options.spelling import OptionError, spell
from ..checkpoint import Checkpoint
from ..files import WeightFiles
from ..quantization import by_name
from ..quantization.reading import cost_of
from . import lists
from .lists import Lora, LoraLists

BASE_OPTIONS = ("base_lora_path", "base_lora_path_2")


def merges_base(options: LoadOptions, is_rounded: bool) -> bool:
    """Merging costs no accuracy where seqpar rounds the sum once, from float32, as it quantises the weights.

    `is_rounded` says that the weights come quantised from their file, and will run quantised too. They then lie on a
    grid already, so rounding them again would undo a small change.
    """
    is_free = by_name(options.quantization) is not None and options.lora_merge_mode == "auto"
    return (is_free or options.lora_merge_mode == "merge") and not is_rounded


def _is_rounded(options: LoadOptions, files: WeightFiles) -> bool:
    return files.is_quantized() and (by_name(options.quantization) is not None or cost_of(files) is not None)


@dataclass(frozen=True)
class ModelLoras:
    """`own`, in each method, is a request's LoRAs, which take the place of `added`. With None it has none."""

    base: LoraLists  # each at strength 1
    added: LoraLists
    merged_base: frozenset[str] = frozenset()  # the denoisers whose weights hold their base LoRAs
    merged_added: frozenset[str] = frozenset()

    @staticmethod
    def locate(options: LoadOptions, checkpoint: Checkpoint) -> "ModelLoras":
        base = _locate_base(options, checkpoint)
        added = _mark_repeats(lists.locate(options, checkpoint), base, for_both_experts=not options.lora_path_2)
        if options.lora_merge_mode == "merge" and not lists.files_of(base, added):
            raise OptionError("lora_merge_mode", f"needs {spell('lora_path')}")
        return ModelLoras(base, added).for_options(options, checkpoint)

    def for_options(self, options: LoadOptions, checkpoint: Checkpoint) -> "ModelLoras":
        """The same LoRAs, merged as these options say."""
        with_loras = [name for name in self.base if self.base[name] or self.added[name]]
        merged_base = [
            name for name in with_loras if merges_base(options, _is_rounded(options, checkpoint.weights(name)))
        ]
        merged_added = (name for name in merged_base if self.added[name] and options.lora_merge_mode == "merge")
        return ModelLoras(self.base, self.added, frozenset(merged_base), frozenset(merged_added))

    def of_request(self, request: LoraOptions, loaded: LoadOptions, checkpoint: Checkpoint) -> LoraLists | None:
        """A request's own LoRAs, or None if it has none. Strengths that come with no path are for the added LoRAs."""
        if not (given := request.given_lora_options()):
            return None
        if self.merged_added:
            reason = f"since {spell('lora_merge_mode', 'merge')} has rounded the loaded LoRAs into the weights"
            raise OptionError(next(iter(given)), f"cannot be set by a request, {reason}")
        names_its_files = request.lora_path is not None or request.lora_path_2 is not None
        inherited = {} if names_its_files else loaded.given_lora_options()
        if "lora_scale" in given:  # it then applies to both experts, as it would on the command line
            inherited.pop("lora_scale_2", None)
        options = dataclasses.replace(LoraOptions(**inherited), **given)
        own = _mark_repeats(lists.locate(options, checkpoint), self.base, for_both_experts=not options.lora_path_2)
        if names_its_files or any(len(scales or ()) > 1 for scales in (request.lora_scale, request.lora_scale_2)):
            return own
        # One strength for all is meant for the added LoRAs, and not for a base LoRA that was named among them.
        return {
            name: tuple(new if new.repeats is None else old for new, old in zip(own[name], loras))
            for name, loras in self.added.items()
        }

    def merged(self) -> LoraLists:
        """What is added to the weights as they are loaded."""
        return {
            name: _combine(
                base if name in self.merged_base else (), self.added[name] if name in self.merged_added else ()
            )
            for name, base in self.base.items()
        }

    def unmerged(self, own: LoraLists | None = None) -> LoraLists:
        """What runs beside the weights."""
        added = own or self.added
        return {
            name: _combine(() if name in self.merged_base else base, () if name in self.merged_added else added[name])
            for name, base in self.base.items()
        }

    def in_effect(self, own: LoraLists | None = None) -> LoraLists:
        """Each LoRA once, at its whole strength, however it is applied."""
        return {name: _combine(base, (own or self.added)[name]) for name, base in self.base.items()}

    def without(self, denoisers: Collection[str]) -> "ModelLoras":
        base = {name: loras for name, loras in self.base.items() if name not in denoisers}
        return dataclasses.replace(self, base=base, added={name: self.added[name] for name in base})


def _locate_base(options: LoadOptions, checkpoint: Checkpoint) -> LoraLists:
    if options.base_lora_path_2:
        checkpoint.require_second_expert_for("base_lora_path_2")
    first, second = (tuple(Lora.locate(name, path) for path in getattr(options, name) or ()) for name in BASE_OPTIONS)
    return {name: second if second and name == "transformer_2" else first for name in checkpoint.denoisers}


def _mark_repeats(added: LoraLists, base: LoraLists, for_both_experts: bool) -> LoraLists:
    """Note each added LoRA that is one of its denoiser's base LoRAs.

    If one list was given for both experts, one expert's base LoRA in it is not added to the other expert.
    """

    def among(lora: Lora, others: tuple[Lora, ...]) -> Lora | None:
        return next((other for other in others if lora.files.has_same_contents(other.files)), None)

    marked = {}
    for name, own_base in base.items():
        kept = []
        for lora in added[name]:
            if (same := among(lora, own_base)) is not None:
                kept.append(lora._replace(repeats=same.files))
            elif not (for_both_experts and any(among(lora, others) for others in base.values())):
                kept.append(lora)
        marked[name] = tuple(kept)
    return marked


def _combine(base: tuple[Lora, ...], added: tuple[Lora, ...]) -> tuple[Lora, ...]:
    """Join the lists. A base LoRA that is named again counts once, at the strength that it was given then.

    If it is not in `base`, it is in the weights at strength 1, and only the difference is left to apply.
    """
    strengths = {lora.repeats: lora.scale for lora in added if lora.repeats is not None}
    loras = [lora._replace(scale=strengths.pop(lora.files, lora.scale)) for lora in base]
    for lora in added:
        if lora.repeats is None:
            loras.append(lora)
        elif (strength := strengths.pop(lora.repeats, 1)) != 1:
            loras.append(lora._replace(scale=strength - 1))
    return tuple(loras)
