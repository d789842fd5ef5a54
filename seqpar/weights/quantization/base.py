"""What every quantised linear layer has in common, and what the loader and the planner may ask of one."""

import abc
import functools
import types
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqpar_kernels.fused import operators

_SIZE_MULTIPLE = 16  # of a layer's inputs and outputs, for an 8-bit matmul


class QuantizedLinear(nn.Module, abc.ABC):
    """A linear layer for inference. Its weights are plain parameters, so they are sharded and streamed like any other.

    If it `uses_matmul`, it rounds its input too. Otherwise it expands its weight for each call, and saves no time.
    """

    name: ClassVar[str]  # the value of the `quantization` option
    extra: ClassVar[str | None] = None  # the extra that installs its matmul
    code_dtype: ClassVar[torch.dtype]
    matmul_error: ClassVar[float]  # the most that rounding a Gaussian input may change the result, in relative terms

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, uses_matmul: bool) -> None:
        """`weight` is rounded once, from float32. `dtype` is that of the layer's inputs and outputs."""
        super().__init__()
        codes, scales = self.quantize(weight.detach().float())
        self.qweight = nn.Parameter(codes, requires_grad=False)
        self.scale = nn.Parameter(scales, requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias.detach().to(weight.device, dtype), requires_grad=False)
        self.dtype = dtype
        self.uses_matmul = uses_matmul

    @staticmethod
    @abc.abstractmethod
    def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
        """The codes, (outputs, inputs), and the float32 scales, (outputs, 1)."""

    @staticmethod
    @abc.abstractmethod
    def has_matmul(arch: int | None) -> bool:
        """Whether there is a matmul for this compute capability, such as 89, or with None for a CPU."""

    @abc.abstractmethod
    def matmul(self, x: Tensor, gelu: bool) -> Tensor: ...

    def expanded_weight(self) -> Tensor:
        return self.qweight.float().mul_(self.scale).to(self.dtype)

    def forward(self, x: Tensor, gelu: bool = False) -> Tensor:
        """With `gelu`, the input first goes through GELU's tanh form, in the kernel that rounds it."""
        return self.matmul(x, gelu) if self.uses_matmul else self._with_expanded_weight(x, gelu)

    def _with_expanded_weight(self, x: Tensor, gelu: bool) -> Tensor:
        return F.linear(F.gelu(x, approximate="tanh") if gelu else x, self.expanded_weight(), self.bias)

    @property
    def applies_gelu(self) -> bool:
        """Tells a fused block that passing `gelu` saves a pass over the input."""
        return self.uses_matmul

    @property
    def weight(self) -> types.SimpleNamespace:
        """Some models read a layer's weight to learn its dtype. Any other use of this one raises an error."""
        return types.SimpleNamespace(dtype=self.dtype, device=self.qweight.device)

    @classmethod
    def matmul_works(cls, device: torch.device, dtype: torch.dtype) -> bool:
        """Whether the device has the matmul, and it gives the expanded weight's result. It is tried once."""
        major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
        if not cls.has_matmul(10 * major + minor or None):
            return False
        check = functools.partial(cls._check_matmul, device, dtype)
        return operators.passes_self_test(f"{cls.name} matmul", (device, dtype), check)

    @classmethod
    @torch.no_grad()
    def _check_matmul(cls, device: torch.device, dtype: torch.dtype) -> None:
        like = torch.empty(0, device=device, dtype=dtype)
        for width, gelu in ((512, False), (512, True), (64, False)):  # a library may have a kernel for each
            weight = operators.seeded_randn(like, 144, width) / width**0.5
            layer = cls(weight, operators.seeded_randn(like, 144, seed=1), dtype, uses_matmul=True)
            x = operators.seeded_randn(like, 1, 133, width, seed=2)
            expected = layer._with_expanded_weight(x, gelu).float()
            error = ((layer(x, gelu).float() - expected).norm() / expected.norm()).item()
            if not error <= cls.matmul_error:
                raise ArithmeticError(f"relative error {error:.2g}")

    @staticmethod
    def weight_bytes(outputs: int, inputs: int) -> int:
        """What takes the place of a weight of this shape."""
        return outputs * (inputs + 4)

    @classmethod
    def scratch_bytes(cls, tokens: int, inputs: int, weights: int, arch: int) -> int:
        """What a call needs beside its input and output: the input's codes, or else the expanded weight."""
        return tokens * inputs if cls.has_matmul(arch) else 8 * weights


Quantization = type[QuantizedLinear]


def eligible_layers(block: nn.Module) -> dict[str, nn.Linear]:
    """The linear layers whose sizes an 8-bit matmul accepts, by their paths."""
    layers = {path: layer for path, layer in block.named_modules() if type(layer) is nn.Linear}
    return {
        path: layer
        for path, layer in layers.items()
        if layer.in_features % _SIZE_MULTIPLE == 0 and layer.out_features % _SIZE_MULTIPLE == 0
    }
