"""A pipeline in diffusers' folder format: where its parts are, and what its configs say. No weights are read here."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..options.declarations import LoadOptions
from ..options.spelling import OptionError, spell
from .files import INDEX, SUFFIXES, WeightFiles
from .naming import DIFFUSERS_NAMES, ENCODER_NAMES, KeyNaming
from .quantization.packed import PackedCost
from .quantization.reading import cost_of_largest
from .sources import Source

INDEX_FILES = ("model_index.json", "modular_model_index.json")
_CONFIGS = [*INDEX_FILES, "config.json", "*/config.json", "*/scheduler_config.json", f"*/*{INDEX}"]
_WITHOUT_WEIGHTS = ("tokenizer", "scheduler", "processor", "feature_extractor", "guider")


class Location(NamedTuple):
    """The folder of one component."""

    source: Source
    subfolder: str

    @property
    def folder(self) -> Path:
        return self.source.folder / self.subfolder

    def path(self, name: str) -> str:
        """The path within the source of a file in this folder."""
        return f"{self.subfolder}/{name}" if self.subfolder else name


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    index: dict[str, Any]  # model_index.json, in which a component is [library, class], or [null, null] if absent
    locations: dict[str, Location]  # of each component that is present
    is_modular: bool
    single_files: dict[str, WeightFiles] = field(default_factory=dict)  # the user's, in place of a component's weights
    namings: dict[str, KeyNaming] = field(default_factory=dict)  # for the components whose files may use other names

    @staticmethod
    def read(source: Source) -> "Checkpoint":
        file_name = _index_file(source)
        index, locations = source.read_json(file_name), dict[str, Location]()
        for name, entry in index.items():
            if name.startswith("_") or not isinstance(entry, list):
                continue
            if len(entry) == 3 and isinstance(entry[2], dict):
                index[name], location = _modular_entry(source, name, entry)
                locations |= {} if location is None else {name: location}
            elif len(entry) == 2 and isinstance(entry[0], str):
                locations[name] = Location(source, name)
        checkpoint = Checkpoint(source, index, locations, is_modular=file_name != INDEX_FILES[0])
        if not checkpoint.denoisers:
            raise source.error(f"{source.folder / file_name} names no transformer")
        if any(checkpoint.config(name).get("quantization_config") for name in checkpoint.denoisers):
            advice = "load them with diffusers and use seqpar.parallelize"
            raise OptionError("model_path", f"holds quantised weights; {advice}")
        return checkpoint

    @property
    def folder(self) -> Path:
        return self.source.folder

    @property
    def pipeline_name(self) -> Any:
        return self.index.get("_class_name")

    @property
    def components(self) -> list[str]:
        return list(self.locations)

    @property
    def denoisers(self) -> tuple[str, ...]:
        """The components that are transformers or UNets, with the main one first."""
        names = (name for name in self.locations if "transformer" in name or name == "unet")
        return tuple(sorted(names))

    @property
    def denoiser_config(self) -> dict[str, Any]:
        return self.config(self.denoisers[0])

    def has_weights(self, component: str) -> bool:
        is_audio_codec = "tokenizer" in component and self.index[component][0] == "diffusers"
        return is_audio_codec or not any(word in component for word in _WITHOUT_WEIGHTS)

    def config(self, component: str) -> dict[str, Any]:
        location = self.locations.get(component, Location(self.source, component))
        name = "scheduler_config.json" if "scheduler" in component else "config.json"
        return location.source.read_json(location.path(name))

    def naming(self, component: str) -> KeyNaming:
        is_encoder = self.index[component][0] == "transformers"
        return self.namings.get(component, ENCODER_NAMES if is_encoder else DIFFUSERS_NAMES)

    def weights(self, component: str) -> WeightFiles:
        """The component's files. Pickled weights are never used."""
        if component in self.single_files:
            return self.single_files[component]
        location = self.locations[component]
        stem = location.path("model" if self.index[component][0] == "transformers" else "diffusion_pytorch_model")
        if (location.source.folder / f"{stem}{INDEX}").exists():
            return WeightFiles.from_index(location.source, f"{stem}{INDEX}")
        return WeightFiles(location.source, (f"{stem}.safetensors",))

    def fetch_small_files(self, components: list[str]) -> None:
        """Download those of these components that have no weights, such as tokenizers."""
        small = [self.locations[name] for name in components if not self.has_weights(name)]
        for source in dict.fromkeys(location.source for location in small):
            kinds = ("json", "txt", "model", "jinja")
            source.fetch([], [x.path(f"*.{kind}") for x in small if x.source == source for kind in kinds])

    @property
    def head_dim(self) -> int:
        """The size of the denoiser's attention heads, or the commonest size if its config has no one number for it."""
        size = self.denoiser_config.get("attention_head_dim")
        return size if isinstance(size, int) and size else 128

    def require_second_expert_for(self, option: str) -> None:
        if option.endswith("_2") and "transformer_2" not in self.denoisers:
            raise OptionError(option, "is for a second expert, and this model has only one")

    def with_single_files(self, options: LoadOptions) -> "Checkpoint":
        """A copy that takes the weights of some components from the files that the options name."""
        first = "transformer" if "transformer_2" in self.denoisers else self.denoisers[0]
        components = {"transformer_weights_path": first, "transformer_weights_path_2": "transformer_2"}
        components |= {"vae_path": "vae", "text_encoder_path": "text_encoder"}
        files = {}
        for option, given in options.given().items():
            if option in components:
                self.require_second_expert_for(option)
                if components[option] not in self.locations:
                    raise OptionError(option, f"replaces the {components[option]}, and this model has none")
                files[components[option]] = WeightFiles.locate(option, given)
        return dataclasses.replace(self, single_files=files)

    def packed_cost(self, components: Sequence[str], may_use_matmul: bool = False) -> PackedCost | None:
        """The size of these components' blocks, if the user has given a file for one whose weights stay quantised."""
        if not self.single_files.keys() & components:
            return None
        return cost_of_largest(map(self.weights, components), may_use_matmul)

    def without(self, components: tuple[str, ...]) -> "Checkpoint":
        locations = {name: location for name, location in self.locations.items() if name not in components}
        return dataclasses.replace(self, locations=locations)


def find_source(model_path: str, revision: str | None) -> Source:
    """The folder or the hub repository that `model_path` names. A repository's configs are downloaded."""
    folder = Path(model_path).expanduser()
    if model_path and folder.is_dir():
        if revision is not None:
            raise OptionError("revision", f"is for a hub id, and the model is the folder {folder}")
        return Source("model_path", folder.resolve())
    if folder.exists() or model_path.endswith(SUFFIXES):
        raise OptionError(
            "model_path",
            f"{model_path!r} must be a folder in diffusers' format, or a hub id; "
            f"to use a transformer from a single file, give it as {spell('transformer_weights_path')} as well",
        )
    return Source.on_hub("model_path", model_path, revision, _CONFIGS)


def _index_file(source: Source) -> str:
    """If a folder has both kinds of index, the ordinary pipeline is used, provided that diffusers has it."""
    found = [name for name in INDEX_FILES if (source.folder / name).exists()]
    if len(found) == 2:
        import diffusers

        name = str(source.read_json(found[0]).get("_class_name"))
        return found[0] if name in dir(diffusers) and "Modular" not in name else found[1]
    if found:
        return found[0]
    raise OptionError(
        "model_path",
        f"must be in diffusers' format, but there is no {source.folder / INDEX_FILES[0]}; "
        f"a transformer in one safetensors or GGUF file goes in {spell('transformer_weights_path')}",
    )


def _modular_entry(source: Source, name: str, entry: list[Any]) -> tuple[list[Any], Location | None]:
    """A modular index also says where each component is. As in diffusers, a copy in the model's own folder wins."""
    spec = entry[2]
    kind, subfolder = spec.get("type_hint") or entry[:2], str(spec.get("subfolder") or "")
    origin = spec.get("pretrained_model_name_or_path") or spec.get("repo")
    if not (isinstance(kind, list) and len(kind) == 2 and isinstance(kind[0], str) and isinstance(origin, str)):
        return [None, None], None
    if spec.get("variant"):
        raise source.error(f"its {name} is the variant {spec['variant']!r}, and only plain weights are loaded")
    is_here = origin == source.hub_id or (subfolder and (source.folder / subfolder).is_dir())
    return kind, Location(source if is_here else find_source(origin, spec.get("revision")), subfolder)
