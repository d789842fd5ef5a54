"""The quantised formats that files have: GGUF's blocks, and ComfyUI's fp8, int8, mxfp8 and nvfp4."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqpar_kernels.fused import block_scaled, linear
from seqpar_kernels.optional import require

from ... import diffusers_private
from .int8 import Int8Linear
from .packed import Packing, Parts, take_rows

_CHUNK_VALUES = 2**24  # a GGUF weight is expanded in pieces of this size, which bounds its float32 temporaries
_TEMPORARY_BYTES = 13  # for each value of such a piece


class GgufBlocks(Packing):
    """One of GGUF's types, such as Q4_K. Each block of bytes holds a few values with their scales."""

    def __init__(self, name: str, block_values: int, block_bytes: int) -> None:
        self.name = name
        self._sizes = block_values, block_bytes
        self._expand_blocks: Any = None

    def load(self) -> bool:
        """Find the function that expands this type, and return whether there is one. It imports diffusers."""
        self._expand_blocks = diffusers_private.gguf_dequantizer(self.name)
        return self._expand_blocks is not None

    def expand(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        block_values, block_bytes = self._sizes
        blocks = parts["qweight"].view(-1, block_bytes)
        values = blocks.new_empty(len(blocks), block_values, dtype=dtype)
        step = _CHUNK_VALUES // block_values
        for start in range(0, len(blocks), step):
            values[start : start + step] = self._expand_blocks(
                blocks[start : start + step], *self._sizes, torch.float32
            )
        return values

    def expansion_bytes(self, values: int) -> int:
        return 2 * values + _TEMPORARY_BYTES * min(values, _CHUNK_VALUES)


class ScaledFp8(Packing):
    """fp8 codes, with a float32 `scale` for each row."""

    name = "fp8"
    stays_packed = False

    def expand(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        return (parts["qweight"].float().flatten(1) * parts["scale"]).to(dtype)


@dataclass
class ScaledInt8(Packing):
    """int8 codes, with a float32 `scale` for each row. Before the rounding, each `group` columns were turned."""

    group: int = 1
    allows_matmul: bool = True
    name = "int8"
    code_dtype = torch.int8
    matmul_error = Int8Linear.matmul_error

    def __post_init__(self) -> None:
        self.matmul_arch = 75 if self.allows_matmul else None

    def expand(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        return linear.hadamard_turn(parts["qweight"].float().flatten(1).mul_(parts["scale"]), self.group).to(dtype)

    def matmul(self, x: Tensor, parts: Parts, bias: Tensor | None, gelu: bool) -> Tensor:
        return linear.int8_linear(x, parts["qweight"], parts["scale"], bias, gelu, self.group)

    def pack(self, weight: Tensor) -> Parts:
        turned = linear.hadamard_turn(weight.float(), self.group)
        scale = turned.abs().amax(1, keepdim=True) / 127
        return {"qweight": (turned / scale).round().to(torch.int8), "scale": scale}


@dataclass
class _BlockScaled(Packing):
    """Each `side_multiple` values of a row share a scale. `block_scales` has those as bytes, in cuBLAS's order."""

    allows_matmul: bool = True
    code_dtype = linear.FP8

    def __post_init__(self) -> None:
        self.matmul_arch = 100 if self.allows_matmul else None

    def select_rows(self, parts: Parts, rows: Sequence[range]) -> Parts:
        tiling = require("comfy_kitchen").float_utils
        by_row = tiling.from_blocked(parts["block_scales"], *parts["block_scales"].shape)
        block_scales = tiling.to_blocked(take_rows(by_row, rows), flatten=False)
        return {**parts, "qweight": take_rows(parts["qweight"], rows), "block_scales": block_scales}


class Mxfp8(_BlockScaled):
    name = "mxfp8"
    side_multiple = 32
    matmul_error = 0.04

    def expand(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        scales = parts["block_scales"].view(torch.float8_e8m0fnu)
        with torch.cuda.device_of(scales):  # a power of two times a code is exact in bfloat16 too
            return require("comfy_kitchen").dequantize_mxfp8(parts["qweight"], scales, dtype)

    def matmul(self, x: Tensor, parts: Parts, bias: Tensor | None, gelu: bool) -> Tensor:
        x = F.gelu(x, approximate="tanh") if gelu else x
        return block_scaled.mxfp8_linear(x, parts["qweight"], parts["block_scales"], bias)

    def pack(self, weight: Tensor) -> Parts:
        codes, scales = require("comfy_kitchen").quantize_mxfp8(weight)
        return {"qweight": codes, "block_scales": scales.view(torch.uint8)}


class Nvfp4(_BlockScaled):
    """Two codes in a byte, and one more `scale` for the whole weight.

    It may have an `input_scale` to round inputs with, and a `pre_quant_scale` that multiplies each input's columns.
    """

    name = "nvfp4"
    side_multiple = 16
    matmul_error = 0.14

    def expand(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        scales = parts["block_scales"].view(linear.FP8)
        with torch.cuda.device_of(scales):
            values = require("comfy_kitchen").dequantize_nvfp4(parts["qweight"], parts["scale"], scales, torch.float32)
        return (values.mul_(parts["pre_quant_scale"]) if "pre_quant_scale" in parts else values).to(dtype)

    def matmul(self, x: Tensor, parts: Parts, bias: Tensor | None, gelu: bool) -> Tensor:
        x = F.gelu(x, approximate="tanh") if gelu else x
        x = x * parts["pre_quant_scale"].to(x.dtype) if "pre_quant_scale" in parts else x
        weight = parts["qweight"], parts["block_scales"], parts["scale"]
        return block_scaled.nvfp4_linear(x, *weight, parts.get("input_scale"), bias)

    def pack(self, weight: Tensor) -> Parts:
        scale = weight.abs().amax().float() / block_scaled.NVFP4_MAX
        codes, block_scales = require("comfy_kitchen").quantize_nvfp4(weight, scale)
        return {"qweight": codes, "block_scales": block_scales.view(torch.uint8), "scale": scale}
