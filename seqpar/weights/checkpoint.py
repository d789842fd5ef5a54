"""A pipeline in diffusers' folder format: where it is, and what its configs say. No weights are read here."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..options.spelling import OptionError, spell
from .files import INDEX, WeightFiles, refuse_gguf
from .sources import Source

_CONFIGS = ["model_index.json", "config.json", "*/config.json", "*/scheduler_config.json", f"*/*{INDEX}"]
_WITHOUT_WEIGHTS = ("tokenizer", "scheduler", "processor", "feature_extractor", "guider")


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    index: dict[str, Any]  # model_index.json
    denoisers: tuple[str, ...]  # the components that are transformers or UNets
    denoiser_config: dict[str, Any]  # of the first of them

    @staticmethod
    def read(source: Source) -> "Checkpoint":
        index = _read_index(source)
        denoisers = tuple(name for name in ("transformer", "transformer_2", "unet") if name in _components(index))
        if not denoisers:
            raise source.error(f"{source.folder / 'model_index.json'} names no transformer")
        configs = [source.read_json(f"{name}/config.json") for name in denoisers]
        if any(config.get("quantization_config") for config in configs):
            advice = "load them with diffusers and use seqpar.parallelize"
            raise OptionError("model_path", f"holds quantised weights; {advice}")
        return Checkpoint(source, index, denoisers, configs[0])

    @property
    def folder(self) -> Path:
        return self.source.folder

    @property
    def pipeline_name(self) -> Any:
        return self.index.get("_class_name")

    @property
    def components(self) -> list[str]:
        return _components(self.index)

    def has_weights(self, component: str) -> bool:
        return not any(word in component for word in _WITHOUT_WEIGHTS)

    def config(self, component: str) -> dict[str, Any]:
        name = "scheduler_config.json" if component == "scheduler" else "config.json"
        return self.source.read_json(f"{component}/{name}")

    def weights(self, component: str) -> WeightFiles:
        """The component's safetensors files. Pickled weights are never used."""
        stem = f"{component}/{'model' if self.index[component][0] == 'transformers' else 'diffusion_pytorch_model'}"
        if (self.folder / f"{stem}{INDEX}").exists():
            return WeightFiles.from_index(self.source, f"{stem}{INDEX}")
        return WeightFiles(self.source, (f"{stem}.safetensors",))


def find_source(model_path: str, revision: str | None) -> Source:
    """The folder or the hub repository that `model_path` names. A repository's configs are downloaded."""
    folder = Path(model_path).expanduser()
    if model_path and folder.is_dir():
        if revision is not None:
            raise OptionError("revision", f"is for a hub id, and the model is the folder {folder}")
        return Source("model_path", folder.resolve())
    refuse_gguf("model_path", model_path)
    if folder.exists() or model_path.endswith(".safetensors"):
        raise OptionError(
            "model_path",
            f"{model_path!r} must be a folder in diffusers' format, or a hub id; "
            f"to use a transformer from a single file, give it as {spell('transformer_weights_path')} as well",
        )
    return Source.on_hub("model_path", model_path, revision, _CONFIGS)


def _components(index: dict[str, Any]) -> list[str]:
    """The index gives each component as [library, class], and one that is absent as [null, null]."""
    pairs = {name: entry for name, entry in index.items() if isinstance(entry, list) and len(entry) == 2}
    return [name for name, (library, _) in pairs.items() if isinstance(library, str) and not name.startswith("_")]


def _read_index(source: Source) -> dict[str, Any]:
    if (path := source.folder / "model_index.json").exists():
        return source.read_json(path.name)
    for name in source.names() if source.hub_id else (file.name for file in source.folder.glob("*.gguf")):
        refuse_gguf("model_path", name)
    raise OptionError("model_path", f"must be in diffusers' format, but there is no {path}")
