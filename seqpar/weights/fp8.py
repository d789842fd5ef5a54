"""`--quantization fp8`: a block's linear layers through torchao."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..planning.denoiser_memory import FP8_CHUNK_TOKENS

_LEAST = 1e-12  # under a row's largest value, or a row of zeros would have a scale of 0


def has_products(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


class Fp8Linear(nn.Module):
    """Weights and inputs take a scale for each row, so a token's result does not depend on its shard.

    The parameters are plain tensors, which can be sharded and streamed as torchao's own cannot.
    """

    def __init__(self, layer: nn.Linear, inputs_too: bool) -> None:
        from torchao.quantization import Float8Tensor

        super().__init__()
        weight = Float8Tensor.from_hp(layer.weight.detach(), **_by_row())
        self.rounded, self.scale = (nn.Parameter(x, requires_grad=False) for x in (weight.qdata, weight.scale))
        self.bias, self.inputs_too = layer.bias, inputs_too

    def forward(self, x: Tensor) -> Tensor:
        """Uncompiled, torchao quantises its input through three float32 copies, so it gets the tokens in chunks."""
        in_chunks = self.inputs_too and x.ndim > 1 and not torch.compiler.is_compiling()
        chunks = x.split(FP8_CHUNK_TOKENS, -2) if in_chunks else [x]
        results = [_linear(chunk, self.rounded, self.scale, self.bias, self.inputs_too) for chunk in chunks]
        return results[0] if len(results) == 1 else torch.cat(results, -2)


def _by_row() -> dict[str, Any]:
    from torchao.quantization import PerRow

    return {"float8_dtype": torch.float8_e4m3fn, "granularity": PerRow(), "hp_value_lb": _LEAST}


@torch.compiler.allow_in_graph  # dynamo would break its graph at the constructor; the later stages trace through it
def _linear(x: Tensor, rounded: Tensor, scale: Tensor, bias: Tensor | None, inputs_too: bool) -> Tensor:
    from torchao.float8.inference import Float8MMConfig
    from torchao.quantization import Float8Tensor
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    inputs = QuantizeTensorToFloat8Kwargs(**_by_row()) if inputs_too else None
    weight = Float8Tensor(rounded, scale, [1, x.shape[-1]], Float8MMConfig(use_fast_accum=True), inputs, dtype=x.dtype)
    return F.linear(x, weight, bias)


def layers(block: nn.Module) -> dict[str, nn.Linear]:
    """Those of a size that fp8 products take."""
    linear = {name: x for name, x in block.named_modules() if isinstance(x, nn.Linear)}
    return {name: x for name, x in linear.items() if not (x.in_features % 16 or x.out_features % 16)}


def quantise(block: nn.Module, inputs_too: bool = True) -> None:
    """Rounding the inputs gains nothing on a device with no fp8 products. There each weight is expanded when used."""
    for name, layer in layers(block).items():
        block.set_submodule(name, Fp8Linear(layer, inputs_too))
