"""The sizes of any pipeline's weights, for the planner, from its configs and its files' headers."""

from typing import Any

import torch
from torch import nn

from ...planning.deployment import VaeCost
from ...planning.traced_model import BlockSize, TracedModel
from ...weights import components, placement, quantization
from ...weights.checkpoint import Checkpoint
from ...weights.streaming import ALIGNMENT


def traced_model(checkpoint: Checkpoint, vae_dtype: torch.dtype, banded_vae: VaeCost | None) -> TracedModel:
    fixed = vae = encoder_scratch = 0
    blocks = []
    block_counts = [1]
    encoder_blocks = [0]
    linears = [(0, 0)]
    is_mapped = True
    for name in filter(checkpoint.has_weights, checkpoint.components):
        model = components.empty_model(checkpoint, name)
        is_encoder = components.is_from_transformers(checkpoint, name)
        sizes = _parameter_bytes(model, vae_dtype if name == "vae" else torch.bfloat16, is_encoder)
        movable = list(placement.repeated_blocks(model).values()) if is_encoder or name in checkpoint.denoisers else []
        each = [sum(sizes[parameter] for parameter in block.parameters()) for block in movable]
        rest = sum(sizes.values()) - sum(each) + sum(buffer.nbytes for buffer in model.buffers())
        vae, fixed = (vae + rest, fixed) if name == "vae" else (vae, fixed + rest)
        if is_encoder and (packed := checkpoint.packed_cost([name])) is not None:
            encoder = [BlockSize(size, _quantizable_shapes(block)) for size, block in zip(each, movable)]
            encoder_blocks += [block.quantized_bytes(packed) for block in encoder]
            largest = max((outputs * inputs for block in encoder for outputs, inputs in block.linears), default=0)
            encoder_scratch = packed.packing.expansion_bytes(largest)
        elif is_encoder:
            encoder_blocks += each
            is_mapped &= all(
                x.dtype == "BF16" for x in checkpoint.weights(name).header().tensors.values() if len(x.shape) > 1
            )
        elif name in checkpoint.denoisers:
            blocks += [BlockSize(size, _quantizable_shapes(block)) for size, block in zip(each, movable)]
            block_counts.append(len(movable))
            linears += [
                (x.in_features, x.weight.numel())
                for block in movable
                for x in block.modules()
                if isinstance(x, nn.Linear)
            ]
    widest = max(inputs for inputs, _ in linears), max(weight for _, weight in linears)
    return TracedModel(
        *(len(checkpoint.denoisers), max(block_counts), tuple(blocks), widest, fixed),
        *(sum(encoder_blocks), max(encoder_blocks), is_mapped, vae, banded_vae),
        text_encoder_scratch_bytes=encoder_scratch,
    )


def _parameter_bytes(model: Any, dtype: torch.dtype, is_encoder: bool) -> dict[nn.Parameter, int]:
    sizes = {}
    for name, parameter in model.named_parameters():
        size = parameter.numel() * (dtype if is_encoder else placement.parameter_dtype(model, name, dtype)).itemsize
        sizes[parameter] = size + -size % ALIGNMENT
    return sizes


def _quantizable_shapes(block: nn.Module) -> tuple[tuple[int, int], ...]:
    return tuple((layer.out_features, layer.in_features) for layer in quantization.eligible_layers(block).values())
