"""A Wan model in diffusers' folder format: where it is, and what its configs say. Reads no weights."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seqpar_kernels.errors import UsageError

BUILT_IN = Path(__file__).with_name("tiny_wan")
_PIPELINES = ("WanPipeline", "WanImageToVideoPipeline")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    hub_id: str | None
    index: dict[str, Any]
    experts: tuple[str, ...]
    transformer: dict[str, Any]
    vae: dict[str, Any]

    @staticmethod
    def locate(model_path: str | None) -> "Checkpoint":
        folder, hub_id = BUILT_IN if model_path is None else Path(model_path).expanduser(), None
        if model_path is not None and not (model_path and folder.is_dir()):
            if folder.exists():
                raise UsageError(f"--model-path {model_path!r} must be a folder in diffusers' format, or a hub id")
            folder, hub_id = download("--model-path", model_path, ["model_index.json", "*/config.json"]), model_path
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
        return Checkpoint(folder.resolve(), hub_id, index, experts, configs[0], configs[-1])

    def fetch_weights(self) -> None:
        """Download what is missing, and check that all of it is there as safetensors: we unpickle nothing."""
        if self.hub_id is not None:
            download("--model-path", self.hub_id, ["*.json", "*/*.safetensors", "tokenizer/*"])
        for name in (*self.experts, "vae", "text_encoder"):
            self.weight_files(name)

    def weight_files(self, component: str) -> list[Path]:
        stem = "model" if component == "text_encoder" else "diffusion_pytorch_model"
        folder, names = self.folder / component, [f"{stem}.safetensors"]
        if (index := folder / f"{stem}.safetensors.index.json").exists():
            names = sorted(set(_read(index).get("weight_map", {}).values()))
        for name in names:
            if not (folder / name).is_file():
                raise UsageError(f"--model-path has no {folder / name}; only safetensors weights are loaded")
        return [folder / name for name in names]

    @property
    def built_in(self) -> bool:
        return self.folder == BUILT_IN.resolve()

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


def _read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"--model-path must be in diffusers' format, but {path} cannot be read: {reason}") from None
    if not isinstance(content, dict):
        raise UsageError(f"--model-path must be in diffusers' format, but {path} holds no JSON object")
    return content


def download(flag: str, hub_id: str, patterns: list[str]) -> Path:
    if not _HUB_ID.fullmatch(hub_id):
        raise UsageError(f"{flag} {hub_id!r} is neither on this machine nor a hub id")
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(hub_id, allow_patterns=patterns))
    except Exception as error:  # the hub client raises many kinds
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise UsageError(f"{flag} {hub_id!r} is not on this machine, and the hub did not give it ({reason})") from None
