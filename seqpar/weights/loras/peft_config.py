"""The settings of PEFT that decide a LoRA's strength, for a file that has no alphas among its tensors."""

import json
import math
import posixpath
import re
from collections.abc import Mapping
from typing import Annotated, Any

import pydantic

from ..files import WeightFiles
from ..naming import without_prefix

_Number = Annotated[float, pydantic.Field(allow_inf_nan=False)]


class PeftConfig(pydantic.BaseModel):
    """A number or a boolean may have been saved as text. The configs of LoKr and LoHa say `alpha` for `lora_alpha`."""

    lora_alpha: _Number = pydantic.Field(math.nan, validation_alias=pydantic.AliasChoices("lora_alpha", "alpha"))
    alpha_pattern: dict[re.Pattern[str], _Number] | None = None
    r: pydantic.PositiveInt | None = None
    rank_pattern: dict[re.Pattern[str], pydantic.PositiveInt] | None = None
    use_rslora: bool | None = False
    init_lora_weights: Any = None

    def alpha_of(self, layer: str) -> float | None:
        return None if math.isnan(self.lora_alpha) else _of_layer(layer, self.alpha_pattern, self.lora_alpha)

    def rank_of(self, layer: str) -> int | None:
        return _of_layer(layer, self.rank_pattern, self.r)


def _of_layer(layer: str, patterns: Mapping[re.Pattern[str], Any] | None, default: Any) -> Any:
    name = without_prefix(layer)
    return next((x for key, x in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key.pattern})", name)), default)


def read(files: WeightFiles, part: str | None = None) -> PeftConfig:
    """diffusers keeps this config in the header, for the denoiser or another `part`. PEFT has a file beside it."""
    values: dict[str, Any] = {}
    beside = posixpath.join(posixpath.dirname(files.names[0]), "adapter_config.json")
    if (text := files.header().metadata.get("lora_adapter_metadata")) is not None:
        try:
            stored = json.loads(text).items()
            of_part = {key.partition(".")[2]: value for key, value in stored if key.startswith(f"{part}.")}
            values = of_part if part is not None else {without_prefix(key): value for key, value in stored}
        except (ValueError, AttributeError):
            raise files.error("the lora_adapter_metadata in its header is damaged") from None
    elif _may_be_from_peft(files):
        files.source.fetch([beside])
        values = files.source.read_json(beside) if (files.source.folder / beside).exists() else {}
    try:
        config = PeftConfig.model_validate(values)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise files.error(f"its PEFT config has {fault['input']!r} in {fault['loc'][0]}: {fault['msg']}") from None
    if str(start := config.init_lora_weights).startswith(("pissa", "olora", "corda", "loftq")):
        raise files.error(f"it was trained with init_lora_weights={start}, on changed weights; have PEFT convert it")
    return config


def _may_be_from_peft(files: WeightFiles) -> bool:
    """Whether a config beside this file is its own. A folder of many LoRAs may hold the config of another."""
    path = files.source.folder / files.names[0]
    has_pefts_keys = all(re.search(r"lora_(A|B|magnitude)", key) for key in files.header().tensors)
    is_renamed = has_pefts_keys and not path.with_name("adapter_model.safetensors").exists()
    return path.name == "adapter_model.safetensors" or is_renamed
