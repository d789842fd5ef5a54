"""A weight in the quantised form that a file stores it in, and the linear layer that keeps it so."""

import abc
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .base import QuantizedLinear, arch_of, matmul_passes_check

Parts = Mapping[str, Tensor]
"""The tensors of one weight: its codes as `qweight`, with a row for each of its rows, and any scales."""


class Packing(abc.ABC):
    """One way to store a weight. Only those that have a matmul need `matmul` and `pack`."""

    name: str
    stays_packed = True  # or else its weights are expanded as they load
    matmul_arch: int | None = None  # the lowest compute capability that has a matmul for it
    matmul_error = 0.0  # the most that rounding a Gaussian input may change the result, in relative terms
    code_dtype = torch.uint8
    side_multiple = 1  # the file pads both sides of a weight to this

    @abc.abstractmethod
    def expand(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        """The values, which are computed in float32 and rounded once."""

    def select_rows(self, parts: Parts, rows: Sequence[range]) -> Parts:
        return {name: take_rows(x, rows) for name, x in parts.items()}

    def expansion_bytes(self, values: int) -> int:
        """The most memory that `expand` takes for so many values, with its result in 16 bits."""
        return 10 * values

    def matmul(self, x: Tensor, parts: Parts, bias: Tensor | None, gelu: bool) -> Tensor:
        raise NotImplementedError

    def pack(self, weight: Tensor) -> Parts:
        """Round a weight, for the check of the matmul."""
        raise NotImplementedError

    def has_matmul(self, arch: int | None) -> bool:
        return self.matmul_arch is not None and arch is not None and arch >= self.matmul_arch

    def matmul_works(self, device: torch.device, dtype: torch.dtype) -> bool:
        def make_layer(weight: Tensor, bias: Tensor) -> PackedLinear:
            return PackedLinear(PackedWeight(self, tuple(weight.shape), self.pack(weight)), bias, dtype, True)

        has_matmul = self.has_matmul(arch_of(device))
        return has_matmul and matmul_passes_check(self.name, make_layer, (1024,), self.matmul_error, device, dtype)


class PackedWeight(NamedTuple):
    """Its parts may still be memory-mapped from their file, or be on the meta device."""

    packing: Packing
    shape: tuple[int, ...]  # of the values that it stores, with any padding
    parts: Parts

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.parts.values())

    @property
    def has_rows(self) -> bool:
        """Whether it is a matrix whose rows can be taken apart without expanding it."""
        return len(self.shape) == 2 and len(self.parts["qweight"]) == self.shape[0]

    def to(self, device: torch.device | str) -> "PackedWeight":
        return self._replace(parts={name: x.to(device) for name, x in self.parts.items()})

    def select_rows(self, rows: Sequence[range]) -> "PackedWeight":
        shape = sum(map(len, rows)), self.shape[1]
        return PackedWeight(self.packing, shape, self.packing.select_rows(self.parts, rows))

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether it can be the weight of this shape, which it may hold with padding."""
        padded = tuple(n + -n % self.packing.side_multiple for n in shape)
        return self.shape == padded

    def expand(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """The weight of this shape, without any padding."""
        if self.parts["qweight"].is_meta:
            return torch.empty(tuple(shape), dtype=dtype, device="meta")
        values = self.packing.expand(self.parts, dtype).view(self.shape)
        return values[tuple(slice(n) for n in shape)].contiguous()

    def stand_in(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A tensor that takes no memory, to hold the parameter's place until the weight is put there."""
        return torch.zeros((), dtype=dtype, device=self.parts["qweight"].device).expand(tuple(shape))


class PackedLinear(QuantizedLinear):
    """A layer that keeps its weight as the file stores it."""

    def __init__(self, weight: PackedWeight, bias: Tensor | None, dtype: torch.dtype, uses_matmul: bool) -> None:
        super().__init__(dict(weight.parts), bias, dtype, uses_matmul)
        self.packing = weight.packing
        self.out_features, self.in_features = weight.shape
        self._part_names = tuple(weight.parts)

    @property
    def _parts(self) -> Parts:
        return {name: getattr(self, name) for name in self._part_names}

    def expanded_weight(self) -> Tensor:
        return self.packing.expand(self._parts, self.dtype).view(self.out_features, self.in_features)

    def matmul(self, x: Tensor, gelu: bool) -> Tensor:
        return self.packing.matmul(x, self._parts, self.bias, gelu)


def can_stay_packed(layer: torch.nn.Module, weight: PackedWeight) -> bool:
    """Any other weight, such as an embedding or one with padding, is expanded as it loads."""
    return weight.packing.stays_packed and type(layer) is torch.nn.Linear and layer.weight.shape == weight.shape


class PackedCost(NamedTuple):
    """The `Quantization` of a file whose weights stay packed."""

    packing: Packing  # the one that holds most of them
    bytes_per_value: float  # the mean over the blocks' matrices, of which some may be in other formats
    may_use_matmul: bool = True

    @property
    def name(self) -> str:
        return self.packing.name

    @property
    def code_dtype(self) -> torch.dtype:
        return self.packing.code_dtype

    def has_matmul(self, arch: int | None) -> bool:
        return self.may_use_matmul and self.packing.has_matmul(arch)

    def weight_bytes(self, outputs: int, inputs: int) -> int:
        return math.ceil(outputs * inputs * self.bytes_per_value)

    def scratch_bytes(self, tokens: int, inputs: int, weights: int, arch: int) -> int:
        if not self.has_matmul(arch):
            return self.packing.expansion_bytes(weights)
        # Only the int8 kernel applies GELU as it rounds. The others first make a copy of the input, or two.
        return tokens * inputs * (1 if self.code_dtype == torch.int8 else 5)


def take_rows(x: Tensor, rows: Sequence[range]) -> Tensor:
    """A single range gives a view, so nothing of a mapped file is read."""
    pieces = [x[each.start : each.stop] for each in rows]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
