"""How Wan's makers run their three main Wan2.2 models. The values are those of Wan-Video/Wan2.2, `wan/configs/`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# `sample_neg_prompt` in `wan/configs/shared_config.py`.
NEGATIVE_PROMPT = "，".join(  # noqa: RUF001 (the Chinese comma)
    (
        *("色调艳丽", "过曝", "静态", "细节模糊不清", "字幕", "风格", "作品", "画作", "画面", "静止", "整体发灰"),
        *("最差质量", "低质量", "JPEG压缩残留", "丑陋的", "残缺的", "多余的手指", "画得不好的手部", "画得不好的脸部"),
        *("畸形的", "毁容的", "形态畸形的肢体", "手指融合", "静止不动的画面", "杂乱的背景", "三条腿", "背景人很多"),
        "倒着走",
    )
)
PUBLISHED_SHIFT = 3.0  # what diffusers' conversion script writes, whatever the model


@dataclass(frozen=True)
class Recipe:
    """The sampling settings for a model. The fields' defaults are those of diffusers' pipelines."""

    name: str | None = None
    steps: int = 50
    shift: float | None = None
    guidance: float = 5.0
    guidance_2: float | None = None  # the low-noise expert's
    negative_prompt: str = ""
    fps: int = 16
    frames: int = 81

    def shift_for(self, scheduler: Mapping[str, Any]) -> float | None:
        """The shift to set in this scheduler's config, or None if the user has changed the published config."""
        unipc = scheduler.get("_class_name") == "UniPCMultistepScheduler"
        return self.shift if unipc and scheduler.get("flow_shift") == PUBLISHED_SHIFT else None


# By (experts, boundary_ratio, expand_timesteps, the transformer's in_channels).
_OFFICIAL = {
    (2, 0.875, False, 16): Recipe("T2V-A14B", 40, 12.0, 4.0, 3.0, NEGATIVE_PROMPT),
    (2, 0.9, False, 36): Recipe("I2V-A14B", 40, 5.0, 3.5, 3.5, NEGATIVE_PROMPT),
    (1, None, True, 48): Recipe("TI2V-5B", 50, 5.0, 5.0, None, NEGATIVE_PROMPT, fps=24, frames=121),
}
RECIPES = {recipe.name: recipe for recipe in _OFFICIAL.values()}


def recipe_for(index: Mapping[str, Any], transformer: Mapping[str, Any]) -> Recipe:
    """Recognise an official model by its pipeline's config and its transformer's. Any other gets the defaults."""
    per_token_timesteps = bool(index.get("expand_timesteps"))
    key = count_experts(index), index.get("boundary_ratio"), per_token_timesteps, transformer.get("in_channels", 16)
    return _OFFICIAL.get(key, Recipe())


def count_experts(index: Mapping[str, Any]) -> int:
    return sum(bool((index.get(name) or [None])[0]) for name in ("transformer", "transformer_2"))
