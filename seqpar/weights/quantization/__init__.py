"""Linear layers in 8 bits. The rest of seqpar knows them only through `QuantizedLinear`, and by no format's name."""

from .base import Quantization, QuantizedLinear, eligible_layers
from .fp8 import Fp8Linear
from .int8 import Int8Linear

QUANTIZATIONS: dict[str, Quantization] = {layer.name: layer for layer in (Fp8Linear, Int8Linear)}


def by_name(name: str | None) -> Quantization | None:
    return None if name is None else QUANTIZATIONS[name]


__all__ = ["QUANTIZATIONS", "Quantization", "QuantizedLinear", "by_name", "eligible_layers"]
