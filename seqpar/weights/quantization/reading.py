"""Gather each quantised weight of a file with its scales. Its format shows in the header, so meta tensors will do."""

import collections
import functools
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...extras import require_extra
from ..files import WeightFiles
from ..formats import gguf_header
from ..naming import without_prefix
from .packed import PackedCost, PackedWeight, Packing
from .packings import GgufBlocks, Mxfp8, Nvfp4, ScaledFp8, ScaledInt8

# What ComfyUI keeps beside a layer's weight, with the older names that two of them have.
_COMPANIONS = ("weight_scale", "weight_scale_2", "input_scale", "pre_quant_scale", "comfy_quant")
_OLDER_NAMES = {"scale_weight": "weight_scale", "scale_input": "input_scale"}
_FORMAT_NAMES = {"int8": "int8_tensorwise"}  # ComfyUI's, where they are not ours
_IN_A_BLOCK = re.compile(r"(blocks?|layers|blk|refiner)\.\d+\.")


class Contents(NamedTuple):
    """A file's tensors by their keys. Scales and the markers of formats are among neither."""

    plain: dict[str, Tensor]
    packed: dict[str, PackedWeight]


def split(
    files: WeightFiles, tensors: Mapping[str, Tensor], is_parameter: Callable[[str], object] = lambda _: False
) -> Contents:
    """`is_parameter` tells the keys that belong to the model itself, though they may look like a scale's."""
    header = files.header()
    plain = {key: x for key, x in sorted(tensors.items()) if without_prefix(key) != "scaled_fp8"}
    companions = _companions(files, plain, is_parameter)
    has_scales = len(plain) < len(tensors) or any("weight_scale" in each for each in companions.values())
    stated = _stated_formats(files, header.metadata)
    packed = {}
    for key, tensor in plain.items():
        if (sizes := gguf_header.block_sizes(header.tensors[key].dtype)) is not None:
            packing = _gguf_blocks(header.tensors[key].dtype, *sizes)
            packed[key] = PackedWeight(packing, header.tensors[key].shape, {"qweight": tensor})
        elif "weight_scale" in companions[key]:
            layer = _Layer(files, tensors, key, companions[key])
            packed[key] = layer.read(stated.get(without_prefix(key).removesuffix(".weight"), {}))
        elif has_scales and key.endswith(".weight") and tensor.ndim == 2 and _is_fp8(tensor):
            raise files.error(f"{key} is in fp8, but lacks its scale")
    # A companion that no format has taken stays among the plain tensors, where it will be refused by name. An input's
    # scale says only how to round that input, so it cancels where that is not done.
    used = {key for each in companions.values() for role, key in each.items() if role in ("input_scale", "comfy_quant")}
    for key, weight in packed.items():
        roles = _COMPANIONS if isinstance(weight.packing, Nvfp4) else ("weight_scale",)
        used |= {key, *(companions[key].get(role, key) for role in roles)}
    return Contents({key: x for key, x in plain.items() if key not in used}, packed)


def check_readable(files: WeightFiles, packed: Mapping[str, PackedWeight]) -> None:
    """Refuse the weights that cannot be expanded here. This must come before any is."""
    for key, weight in packed.items():
        if isinstance(weight.packing, GgufBlocks) and not weight.packing.load():
            raise files.error(f"{key} is in {weight.packing.name}, which is not read; take a file such as Q4_K_M")
        if isinstance(weight.packing, Mxfp8 | Nvfp4):
            require_extra("int8")


def cost_of(files: WeightFiles) -> PackedCost | None:
    """The size of the matrices in the file's blocks, from its header, or None if none of them stays packed."""
    if not files.is_quantized():
        return None
    plain, packed = split(files, files.meta_tensors())
    in_blocks = {key: x for key, x in packed.items() if _IN_A_BLOCK.search(key)}
    kept = [x for x in in_blocks.values() if x.packing.stays_packed]
    if not kept:
        return None
    shapes = [x.shape for x in in_blocks.values()]
    shapes += [tuple(x.shape) for key, x in plain.items() if x.ndim == 2 and _IN_A_BLOCK.search(key)]
    values = sum(map(math.prod, shapes))
    in_16_bits = values - sum(math.prod(x.shape) for x in kept)
    commonest, _ = collections.Counter(x.packing.name for x in kept).most_common(1)[0]
    packing = next(x.packing for x in kept if x.packing.name == commonest)
    return PackedCost(packing, (sum(x.nbytes for x in kept) + 2 * in_16_bits) / values)


def cost_of_largest(files: Iterable[WeightFiles], may_use_matmul: bool) -> PackedCost | None:
    """For denoisers that take turns in the same room. One whose file is not packed counts in 16 bits."""
    costs = [cost_of(each) for each in files]
    if (cost := next(filter(None, costs), None)) is None:
        return None
    return PackedCost(cost.packing, max(2 if x is None else x.bytes_per_value for x in costs), may_use_matmul)


_gguf_blocks = functools.cache(GgufBlocks)


def _is_fp8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize == 1


def _companions(
    files: WeightFiles, tensors: Mapping[str, Tensor], is_parameter: Callable[[str], object]
) -> dict[str, dict[str, str]]:
    """For each weight's key, the keys of its companions by their roles."""
    found: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for key in tensors:
        layer, _, ending = key.rpartition(".")
        role = _OLDER_NAMES.get(ending, ending)
        is_companion = role in _COMPANIONS and f"{layer}.weight" in tensors and not is_parameter(key)
        if is_companion and (other := found[f"{layer}.weight"].setdefault(role, key)) != key:
            raise files.error(f"{other} and {key} are for the same place")
    return found


def _stated_formats(files: WeightFiles, metadata: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """Some files describe their layers in the header, in place of a `comfy_quant` tensor beside each."""
    try:
        layers = json.loads(metadata.get("_quantization_metadata", "{}")).get("layers", {})
        return {without_prefix(layer): dict(settings) for layer, settings in layers.items()}
    except (ValueError, AttributeError, TypeError):
        raise files.error("the _quantization_metadata in its header is damaged") from None


class _Layer(NamedTuple):
    """A weight that has scales, in one of ComfyUI's formats."""

    files: WeightFiles
    tensors: Mapping[str, Tensor]
    key: str
    companions: Mapping[str, str]

    def read(self, stated: Mapping[str, Any]) -> PackedWeight:
        codes, scale = self.tensors[self.key], self._companion("weight_scale")
        is_mxfp8 = codes.itemsize == 1 and scale.dtype in (torch.uint8, torch.float8_e8m0fnu)
        if codes.is_floating_point() and not is_mxfp8:
            return PackedWeight(ScaledFp8(), tuple(codes.shape), {"qweight": codes, "scale": self._row_scales()})
        settings = self._settings(stated)
        allows_matmul = not settings.get("full_precision_matrix_mult")
        if codes.dtype == torch.int8:
            packing = ScaledInt8(self._turned_columns(settings), allows_matmul)
            weight = PackedWeight(packing, tuple(codes.shape), {"qweight": codes, "scale": self._row_scales()})
        elif codes.dtype == torch.uint8 and codes.ndim == 2 and "weight_scale_2" in self.companions:
            weight = self._nvfp4(Nvfp4(allows_matmul))
        elif is_mxfp8 and codes.dtype == torch.float8_e4m3fn and codes.ndim == 2:
            weight = self._block_scaled(Mxfp8(allows_matmul), tuple(codes.shape), {})
        else:
            raise self.files.error(f"{self.key} is quantised in a way that is not read")
        expected = _FORMAT_NAMES.get(weight.packing.name, weight.packing.name)
        if settings.get("format", expected) != expected:
            raise self.files.error(f"{self.key} is in {settings['format']}, which is not read")
        return weight

    def _companion(self, role: str) -> Tensor:
        return self.tensors[self.companions[role]]

    def _settings(self, stated: Mapping[str, Any]) -> dict[str, Any]:
        settings = dict(stated)
        try:
            if "comfy_quant" in self.companions and not self._companion("comfy_quant").is_meta:
                settings |= json.loads(self._companion("comfy_quant").numpy().tobytes())
            return {**settings.get("params", {}), **settings}
        except (ValueError, TypeError):
            raise self.files.error(f"the settings of {self.key} are damaged") from None

    def _turned_columns(self, settings: Mapping[str, Any]) -> int:
        group = settings.get("convrot_groupsize", 256) if settings.get("convrot") else 1
        if group not in (1, 4, 16, 64, 256, 1024) or self.tensors[self.key].shape[-1] % group:
            raise self.files.error(f"{self.key} has a convrot_groupsize of {group!r}, which is not read")
        return int(group)

    def _row_scales(self) -> Tensor:
        scale, rows = self._companion("weight_scale"), len(self.tensors[self.key])
        if scale.shape not in ((), (1,), (1, 1), (rows,), (rows, 1)):
            key = self.companions["weight_scale"]
            raise self.files.error(f"{key} is {tuple(scale.shape)}; only one scale, or one for each row, is read")
        return scale.float().reshape(-1, 1).expand(rows, 1).contiguous()

    def _nvfp4(self, packing: Packing) -> PackedWeight:
        rows, pairs = self.tensors[self.key].shape
        parts = {"scale": self._floats("weight_scale_2", ())}
        for role, shape in {"input_scale": (), "pre_quant_scale": (2 * pairs,)}.items():
            parts |= {role: self._floats(role, shape)} if role in self.companions else {}
        return self._block_scaled(packing, (rows, 2 * pairs), parts)

    def _block_scaled(self, packing: Packing, shape: tuple[int, ...], parts: dict[str, Tensor]) -> PackedWeight:
        scales = self._companion("weight_scale")
        rows, blocks = shape[0], shape[1] // packing.side_multiple
        tiles = rows + -rows % 128, blocks + -blocks % 4
        if scales.itemsize != 1 or scales.numel() != math.prod(tiles):
            key = self.companions["weight_scale"]
            raise self.files.error(f"{key} is {tuple(scales.shape)}, but {packing.name} needs {tiles} bytes there")
        block_scales = scales.view(torch.uint8).view(tiles)
        return PackedWeight(packing, shape, {"qweight": self.tensors[self.key], "block_scales": block_scales} | parts)

    def _floats(self, role: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._companion(role)
        if tensor.numel() != math.prod(shape):
            raise self.files.error(f"{self.companions[role]} is {tuple(tensor.shape)}, and must be {shape}")
        return tensor.float().reshape(shape)
