"""What every quantised linear layer has in common, and what the loader and the planner may ask of one."""

import abc
import functools
import types
from collections.abc import Callable
from typing import ClassVar, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqpar_kernels.fused import operators

_SIZE_MULTIPLE = 16  # of a layer's inputs and outputs, for an 8-bit matmul


class Quantization(Protocol):
    """What the planner asks about the quantised linear layers of a model's blocks."""

    @property
    def name(self) -> str: ...

    @property
    def code_dtype(self) -> torch.dtype: ...

    def has_matmul(self, arch: int | None) -> bool:
        """Whether there is a matmul for this compute capability, such as 89, or with None for a CPU."""

    def weight_bytes(self, outputs: int, inputs: int) -> int:
        """What takes the place of a weight of this shape."""

    def scratch_bytes(self, tokens: int, inputs: int, weights: int, arch: int) -> int:
        """What a call needs beside its input and output: the input's codes, or else the expanded weight."""


class QuantizedLinear(nn.Module, abc.ABC):
    """A linear layer for inference. Its weights are plain parameters, so they are sharded and streamed like any other.

    If it `uses_matmul`, it rounds its input too. Otherwise it expands its weight for each call, and saves no time.
    """

    qweight: Tensor

    def __init__(self, parts: dict[str, Tensor], bias: Tensor | None, dtype: torch.dtype, uses_matmul: bool) -> None:
        """`parts` has the codes as `qweight`, and any scales. `dtype` is that of the layer's inputs and outputs."""
        super().__init__()
        for name, part in parts.items():
            self.register_parameter(name, nn.Parameter(part, requires_grad=False))
        device = self.qweight.device
        self.bias = None if bias is None else nn.Parameter(bias.detach().to(device, dtype), requires_grad=False)
        self.dtype = dtype
        self.uses_matmul = uses_matmul

    @abc.abstractmethod
    def expanded_weight(self) -> Tensor: ...

    @abc.abstractmethod
    def matmul(self, x: Tensor, gelu: bool) -> Tensor: ...

    def forward(self, x: Tensor, gelu: bool = False) -> Tensor:
        """With `gelu`, the input first goes through GELU's tanh form, in the kernel that rounds it."""
        return self.matmul(x, gelu) if self.uses_matmul else self.with_expanded_weight(x, gelu)

    def with_expanded_weight(self, x: Tensor, gelu: bool) -> Tensor:
        return F.linear(F.gelu(x, approximate="tanh") if gelu else x, self.expanded_weight(), self.bias)

    @property
    def applies_gelu(self) -> bool:
        """Tells a fused block that it may pass `gelu`."""
        return self.uses_matmul

    @property
    def weight(self) -> types.SimpleNamespace:
        """Some models read a layer's weight to learn its dtype. Any other use of this one raises an error."""
        return types.SimpleNamespace(dtype=self.dtype, device=self.qweight.device)


class RoundedLinear(QuantizedLinear):
    """A layer whose weight seqpar rounds to 8 bits, with a scale for each row. Its class is a `Quantization`."""

    name: ClassVar[str]  # the value of the `quantization` option
    extra: ClassVar[str | None] = None  # the extra that installs its matmul
    code_dtype: ClassVar[torch.dtype]
    matmul_error: ClassVar[float]  # the most that rounding a Gaussian input may change the result, in relative terms
    scale: Tensor

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, uses_matmul: bool) -> None:
        """`weight` is rounded once, from float32."""
        codes, scales = self.quantize(weight.detach().float())
        super().__init__({"qweight": codes, "scale": scales}, bias, dtype, uses_matmul)

    @staticmethod
    @abc.abstractmethod
    def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
        """The codes, (outputs, inputs), and the float32 scales, (outputs, 1)."""

    @staticmethod
    @abc.abstractmethod
    def has_matmul(arch: int | None) -> bool: ...

    def expanded_weight(self) -> Tensor:
        return self.qweight.float().mul_(self.scale).to(self.dtype)

    @classmethod
    def matmul_works(cls, device: torch.device, dtype: torch.dtype) -> bool:
        """Whether the device has the matmul, and it gives the expanded weight's result."""
        make_layer = functools.partial(cls, dtype=dtype, uses_matmul=True)
        widths = 512, 64  # a library may have a kernel for each
        has_matmul = cls.has_matmul(arch_of(device))
        return has_matmul and matmul_passes_check(cls.name, make_layer, widths, cls.matmul_error, device, dtype)

    @staticmethod
    def weight_bytes(outputs: int, inputs: int) -> int:
        return outputs * (inputs + 4)

    @classmethod
    def scratch_bytes(cls, tokens: int, inputs: int, weights: int, arch: int) -> int:
        return tokens * inputs if cls.has_matmul(arch) else 8 * weights


def arch_of(device: torch.device) -> int | None:
    """Its compute capability, such as 89, or None for a CPU."""
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    return 10 * major + minor or None


def matmul_passes_check(
    name: str,
    make_layer: Callable[[Tensor, Tensor], QuantizedLinear],
    widths: tuple[int, ...],
    allowed_error: float,
    device: torch.device,
    dtype: torch.dtype,
) -> bool:
    """Compare a layer's matmul with its expanded weight's result, once. `make_layer` takes a weight and a bias."""

    @torch.no_grad()
    def check() -> None:
        like = torch.empty(0, device=device, dtype=dtype)
        for width, gelu in ((widths[0], True), *((width, False) for width in widths)):
            weight = operators.seeded_randn(like, 160, width) / width**0.5
            layer = make_layer(weight, operators.seeded_randn(like, 160, seed=1))
            x = operators.seeded_randn(like, 1, 133, width, seed=2)
            expected = layer.with_expanded_weight(x, gelu).float()
            error = ((layer(x, gelu).float() - expected).norm() / expected.norm()).item()
            if not error <= allowed_error:
                raise ArithmeticError(f"relative error {error:.2g}")

    return operators.passes_self_test(f"{name} matmul", (device, dtype), check)


def eligible_layers(block: nn.Module) -> dict[str, nn.Linear]:
    """The linear layers whose sizes an 8-bit matmul accepts, by their paths."""
    layers = {path: layer for path, layer in block.named_modules() if type(layer) is nn.Linear}
    return {
        path: layer
        for path, layer in layers.items()
        if layer.in_features % _SIZE_MULTIPLE == 0 and layer.out_features % _SIZE_MULTIPLE == 0
    }
