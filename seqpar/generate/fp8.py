"""`--quantization fp8`: a block's linear layers through torchao."""

import torch
from torch import nn

_LEAST = 1e-12  # under a row's largest value, or a row of zeros would have a scale of 0


def layers(block: nn.Module) -> list[nn.Linear]:
    """Those that fp8 matrix products can serve."""
    return [x for x in block.modules() if isinstance(x, nn.Linear) and not (x.in_features % 16 or x.out_features % 16)]


def quantise(block: nn.Module) -> None:
    """Weights and activations take a scale for each row, so a token's result does not depend on its shard."""
    from torchao.float8.inference import Float8MMConfig
    from torchao.quantization import Float8Tensor, PerRow
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    # `quantize_` would refuse the float32 of CPU ranks, and change the compiler's settings for the whole process.
    by_row = {"float8_dtype": torch.float8_e4m3fn, "granularity": PerRow(), "hp_value_lb": _LEAST}
    activations, product = QuantizeTensorToFloat8Kwargs(**by_row), Float8MMConfig(use_fast_accum=True)
    for layer in layers(block):
        weight = Float8Tensor.from_hp(layer.weight.detach(), mm_config=product, act_quant_kwargs=activations, **by_row)
        layer.weight = nn.Parameter(weight, requires_grad=False)
