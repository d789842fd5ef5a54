"""fp8 quantisation of a block's linear layers, through torchao."""

import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FP8_CHUNK_TOKENS = 8192  # how many tokens an uncompiled layer quantises at a time
_MIN_AMAX = 1e-12  # a floor on each row's largest value; without it, a row of zeros would get a scale of 0


def has_fp8_matmul(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


class Fp8Linear(nn.Module):
    """Weights and inputs take a scale for each row, so a token's result does not depend on its shard.

    The parameters are plain tensors, because torchao's tensor subclass cannot be sharded or streamed.
    """

    def __init__(self, layer: nn.Linear, quantise_inputs: bool) -> None:
        from torchao.quantization import Float8Tensor

        super().__init__()
        # Dynamo would break its graph inside torchao. As a decorator, this would import Dynamo with seqpar.
        torch.compiler.allow_in_graph(_linear)
        weight = Float8Tensor.from_hp(layer.weight.detach(), **_rowwise_options())
        self.qweight, self.scale = (nn.Parameter(x, requires_grad=False) for x in (weight.qdata, weight.scale))
        self.bias, self.quantise_inputs, self._dtype = layer.bias, quantise_inputs, layer.weight.dtype

    @property
    def weight(self) -> Any:
        """Some models read a layer's weight to learn its dtype. Any other use of this one raises an error."""
        return types.SimpleNamespace(dtype=self._dtype, device=self.qweight.device)

    def forward(self, x: Tensor) -> Tensor:
        """Uncompiled, torchao quantises its input through three float32 copies, so it gets the tokens in chunks."""
        in_chunks = self.quantise_inputs and x.ndim > 1 and not torch.compiler.is_compiling()
        chunks = x.split(FP8_CHUNK_TOKENS, -2) if in_chunks else [x]
        results = [_linear(chunk, self.qweight, self.scale, self.bias, self.quantise_inputs) for chunk in chunks]
        return results[0] if len(results) == 1 else torch.cat(results, -2)


def _rowwise_options() -> dict[str, Any]:
    from torchao.quantization import PerRow

    return {"float8_dtype": torch.float8_e4m3fn, "granularity": PerRow(), "hp_value_lb": _MIN_AMAX}


def _linear(x: Tensor, qweight: Tensor, scale: Tensor, bias: Tensor | None, quantise_inputs: bool) -> Tensor:
    from torchao.float8.inference import Float8MMConfig
    from torchao.quantization import Float8Tensor
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    inputs = QuantizeTensorToFloat8Kwargs(**_rowwise_options()) if quantise_inputs else None
    weight = Float8Tensor(qweight, scale, [1, x.shape[-1]], Float8MMConfig(use_fast_accum=True), inputs, dtype=x.dtype)
    return F.linear(x, weight, bias)


def eligible_layers(block: nn.Module) -> dict[str, nn.Linear]:
    """The linear layers whose sizes an fp8 matmul accepts."""
    linear = {name: x for name, x in block.named_modules() if type(x) is nn.Linear}
    return {name: x for name, x in linear.items() if not (x.in_features % 16 or x.out_features % 16)}


def quantise(block: nn.Module, quantise_inputs: bool = True) -> None:
    """On a device with no fp8 matmul, leave `quantise_inputs` off: each weight is then dequantised when it is used."""
    for name, layer in eligible_layers(block).items():
        block.set_submodule(name, Fp8Linear(layer, quantise_inputs))
