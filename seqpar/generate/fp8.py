"""`--quantization fp8`: a block's linear layers through torchao."""

import torch
from torch import nn

_LEAST = 1e-12  # under a row's largest value, or a row of zeros would have a scale of 0


def layers(block: nn.Module) -> list[nn.Linear]:
    """Those of a size that fp8 matrix products take."""
    return [x for x in block.modules() if isinstance(x, nn.Linear) and not (x.in_features % 16 or x.out_features % 16)]


def has_products(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def quantise(block: nn.Module, inputs_too: bool = True) -> None:
    """Weights and inputs take a scale for each row, so a token's result does not depend on its shard.

    Rounding the inputs gains nothing on a device with no fp8 products. There each weight is expanded as it is used.
    """
    from torchao.float8.inference import Float8MMConfig
    from torchao.quantization import Float8Tensor, PerRow
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    # `quantize_` would refuse the float32 of CPU ranks, and change the compiler's settings for the whole process.
    by_row = {"float8_dtype": torch.float8_e4m3fn, "granularity": PerRow(), "hp_value_lb": _LEAST}
    inputs = QuantizeTensorToFloat8Kwargs(**by_row) if inputs_too else None
    product = Float8MMConfig(use_fast_accum=True)
    for layer in layers(block):
        weight = Float8Tensor.from_hp(layer.weight.detach(), mm_config=product, act_quant_kwargs=inputs, **by_row)
        layer.weight = nn.Parameter(weight, requires_grad=False)
