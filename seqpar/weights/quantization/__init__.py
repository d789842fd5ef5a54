"""Quantised linear layers. The rest of seqpar knows them only through `QuantizedLinear`, and by no format's name."""

from .base import Quantization, QuantizedLinear, RoundedLinear, eligible_layers
from .fp8 import Fp8Linear
from .int8 import Int8Linear

QUANTIZATIONS: dict[str, type[RoundedLinear]] = {layer.name: layer for layer in (Fp8Linear, Int8Linear)}


def by_name(name: str | None) -> type[RoundedLinear] | None:
    return None if name in (None, "none") else QUANTIZATIONS[str(name)]


__all__ = ["QUANTIZATIONS", "Quantization", "QuantizedLinear", "RoundedLinear", "by_name", "eligible_layers"]
