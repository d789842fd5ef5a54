"""A model in diffusers' folder format: where it is, and what its configs say. Reads no weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seqpar_kernels.errors import UsageError

from ..families.wan.recipes import RECIPES
from .files import INDEX, Files, refuse_gguf
from .sources import Source

BUILT_IN = Path(__file__).parents[1] / "generate" / "tiny_wan"
_WAN_PIPELINES = ("WanPipeline", "WanImageToVideoPipeline")
_CONFIGS = ["model_index.json", "config.json", "*/config.json", "*/scheduler_config.json", f"*/*{INDEX}"]
_SHORT_NAMES = {str(name).lower(): f"Wan-AI/Wan2.2-{name}-Diffusers" for name in RECIPES}
_WEIGHTLESS = ("tokenizer", "scheduler", "processor", "feature_extractor", "guider")
_MAKERS_FILES = ("high_noise_model", "low_noise_model", "models_t5_umt5-xxl-enc-bf16.pth", "Wan2.2_VAE.pth")


def is_built_in(model_path: str | Path | None) -> bool:
    return model_path is None or Path(model_path).expanduser().resolve() == BUILT_IN.resolve()


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    index: dict[str, Any]
    experts: tuple[str, ...]
    transformer: dict[str, Any]
    vae: dict[str, Any]  # Wan's only, as is all that is worked out from it

    @staticmethod
    def locate(model_path: str | None, revision: str | None = None) -> "Checkpoint":
        source = _source(model_path, revision)
        folder = source.folder
        index = _index(source)
        experts = tuple(name for name in ("transformer", "transformer_2", "unet") if name in _components(index))
        if not experts:
            raise UsageError(f"--model-path: {folder / 'model_index.json'} names no transformer")
        configs = [source.read_json(f"{name}/config.json") for name in experts]
        if any(config.get("quantization_config") for config in configs):
            raise UsageError(
                "--model-path holds quantised weights; load them with diffusers and use seqpar.parallelize"
            )
        vae = source.read_json("vae/config.json") if index.get("_class_name") in _WAN_PIPELINES else {}
        return Checkpoint(source, index, experts, configs[0], vae)

    @property
    def is_wan(self) -> bool:
        return self.index.get("_class_name") in _WAN_PIPELINES

    @property
    def folder(self) -> Path:
        return self.source.folder

    @property
    def components(self) -> list[str]:
        return _components(self.index)

    def has_weights(self, component: str) -> bool:
        return not any(word in component for word in _WEIGHTLESS)

    def config(self, component: str) -> dict[str, Any]:
        return self.source.read_json(f"{component}/{'scheduler_' * (component == 'scheduler')}config.json")

    def weights(self, component: str) -> Files:
        """Safetensors only: we unpickle nothing."""
        stem = f"{component}/{'model' if self.index[component][0] == 'transformers' else 'diffusion_pytorch_model'}"
        if (self.folder / f"{stem}{INDEX}").exists():
            return Files.indexed(self.source, f"{stem}{INDEX}")
        return Files(self.source, (f"{stem}.safetensors",))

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


def _components(index: dict[str, Any]) -> list[str]:
    """An index gives each as [library, class]."""
    pairs = {name: entry for name, entry in index.items() if isinstance(entry, list) and len(entry) == 2}
    return [name for name, (library, _) in pairs.items() if isinstance(library, str) and not name.startswith("_")]


def _source(model_path: str | None, revision: str | None) -> Source:
    folder = BUILT_IN if model_path is None else Path(model_path).expanduser()
    if model_path is not None and not (model_path and folder.is_dir()):
        refuse_gguf("--model-path", model_path)
        if folder.exists() or model_path.endswith(".safetensors"):
            raise UsageError(
                f"--model-path {model_path!r} must be a folder in diffusers' format, or a hub id; "
                "an expert in one file goes beside that, as --transformer-weights-path"
            )
        return Source.on_hub("--model-path", _SHORT_NAMES.get(model_path.lower(), model_path), revision, _CONFIGS)
    if revision is not None:
        raise UsageError(f"--revision is for a hub id, and the model is the folder {folder}")
    return Source("--model-path", folder.resolve())


def _index(source: Source) -> dict[str, Any]:
    folder = source.folder
    if (folder / "model_index.json").exists():
        return source.read_json("model_index.json")
    one_expert = (folder / "config.json").exists() and source.read_json("config.json").get("_class_name") == "WanModel"
    if one_expert or any((folder / name).exists() for name in _MAKERS_FILES):
        raise UsageError(
            "--model-path is in Wan-AI's own layout; pass its conversion to diffusers' format, "
            "such as Wan-AI/Wan2.2-T2V-A14B-Diffusers, and any experts of your own as --transformer-weights-path"
        )
    for name in source.names() if source.hub_id else (path.name for path in folder.glob("*.gguf")):
        refuse_gguf("--model-path", name)
    raise UsageError(f"--model-path must be in diffusers' format, but there is no {folder / 'model_index.json'}")
