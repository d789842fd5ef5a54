"""A Wan model in diffusers' folder format: where it is, and what its configs say. Reads no weights."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seqpar_kernels.errors import UsageError

from .sources import Source

BUILT_IN = Path(__file__).with_name("tiny_wan")
_PIPELINES = ("WanPipeline", "WanImageToVideoPipeline")
_CONFIGS = ["model_index.json", "*/config.json", "*/scheduler_config.json", "*/*.safetensors.index.json"]


def is_built_in(model_path: str | Path | None) -> bool:
    return model_path is None or Path(model_path).expanduser().resolve() == BUILT_IN.resolve()


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    index: dict[str, Any]
    experts: tuple[str, ...]
    transformer: dict[str, Any]
    vae: dict[str, Any]

    @staticmethod
    def locate(model_path: str | None, revision: str | None = None) -> "Checkpoint":
        source = _source(model_path, revision)
        folder = source.folder
        index = _read(folder / "model_index.json")
        if index.get("_class_name") not in _PIPELINES:
            raise UsageError(
                f"--model-path holds a {index.get('_class_name')}; generate runs {' and '.join(_PIPELINES)}"
            )
        experts = tuple(name for name in ("transformer", "transformer_2") if (index.get(name) or [None])[0])
        if not experts:
            raise UsageError(f"--model-path: {folder / 'model_index.json'} names no transformer")
        configs = [_read(folder / name / "config.json") for name in (*experts, "vae")]
        if configs[0].get("quantization_config"):
            raise UsageError(
                "--model-path holds quantised weights; load them with diffusers and use seqpar.parallelize"
            )
        return Checkpoint(source, index, experts, configs[0], configs[-1])

    @property
    def folder(self) -> Path:
        return self.source.folder

    @property
    def components(self) -> list[str]:
        return [name for name, entry in self.index.items() if isinstance(entry, list) and entry and entry[0]]

    def has_weights(self, component: str) -> bool:
        return not any(word in component for word in ("tokenizer", "scheduler", "processor", "feature_extractor"))

    def config(self, component: str) -> dict[str, Any]:
        return _read(self.folder / component / ("scheduler_config.json" if component == "scheduler" else "config.json"))

    def weight_files(self, component: str) -> list[str]:
        """Relative to the folder. Safetensors only: we unpickle nothing."""
        stem = "model" if self.index[component][0] == "transformers" else "diffusion_pytorch_model"
        names = [f"{stem}.safetensors"]
        if (index := self.folder / component / f"{stem}.safetensors.index.json").exists():
            names = sorted(set(_read(index).get("weight_map", {}).values()))
        return [f"{component}/{name}" for name in names]

    def fetch(self, components: Iterable[str]) -> None:
        weighty = [name for name in components if self.has_weights(name)]
        small = [f"{name}/*" for name in components if name not in weighty]
        self.source.fetch([file for name in weighty for file in self.weight_files(name)], small)

    @property
    def built_in(self) -> bool:
        return is_built_in(self.folder)

    @property
    def needs_image(self) -> bool:
        return bool(self.transformer.get("in_channels", 16) != self.vae.get("z_dim", 16))

    @property
    def takes_image(self) -> bool:
        return self.needs_image or bool(self.index.get("expand_timesteps"))

    @property
    def pixels_a_token(self) -> int:
        """Along one side. The height and the width must be multiples of it."""
        return int((self.vae.get("scale_factor_spatial") or 8) * self.transformer.get("patch_size", (1, 2, 2))[1])

    @property
    def frames_a_token(self) -> int:
        return int(self.vae.get("scale_factor_temporal") or 4)


def _source(model_path: str | None, revision: str | None) -> Source:
    folder = BUILT_IN if model_path is None else Path(model_path).expanduser()
    if model_path is not None and not (model_path and folder.is_dir()):
        if folder.exists():
            raise UsageError(f"--model-path {model_path!r} must be a folder in diffusers' format, or a hub id")
        return Source.on_hub("--model-path", model_path, revision, _CONFIGS)
    if revision is not None:
        raise UsageError(f"--revision is for a hub id, and the model is the folder {folder}")
    return Source("--model-path", folder.resolve())


def _read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"--model-path must be in diffusers' format, but {path} cannot be read: {reason}") from None
    if not isinstance(content, dict):
        raise UsageError(f"--model-path must be in diffusers' format, but {path} holds no JSON object")
    return content
