"""The GPUs that the planner knows by name."""

import dataclasses
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Gpu:
    """The memory and the rates of one card."""

    arch: int  # its compute capability, such as 89
    memory: float  # bytes
    matmul: float  # sustained bf16 FLOP/s
    attention: float  # sustained FLOP/s of bf16 attention
    bandwidth: float  # bytes/s of its own memory
    link: float  # bytes/s that one GPU can send to others in its node
    nvlink: bool
    int8_speedup: float = 1.8  # of `triton_int8` over `attention`
    sage_speedup: float | None = 3.0  # of SageAttention 2; None where it is not built for the card
    int8_matmul_speedup: float = 2.8  # these two are over `matmul`, and leave out the rounding of the input
    fp8_matmul_speedup: float = 1.8
    convolution_share: float = 0.8  # of `matmul`, that a VAE's convolutions reach in bf16
    tile_share: float = 0.9  # of a kernel's dense rate, that it reaches on scattered tiles

    def attention_rate(self, backend: str) -> float:
        """The sustained FLOP/s of attention on this backend. Every exact backend is taken for the fastest."""
        return self.attention * ({"triton_int8": self.int8_speedup, "sage": self.sage_speedup}.get(backend) or 1)

    def backend_for_tiles(self, backend: str) -> str:
        """SageAttention takes no tiles, so sparse calls then take the fastest of our own."""
        return backend if backend != "sage" else "triton_int8" if self.int8_speedup > 1 else "auto"

    def convolution_rate(self, itemsize: int) -> float:
        """Tensor cores run float32, as TF32, at half the rate of bfloat16."""
        return self.matmul * self.convolution_share * 2 / itemsize

    def matmul_speedup(self, code_dtype: torch.dtype) -> float:
        """How much faster than in bfloat16 a linear layer is with 8-bit codes, if the card can multiply them."""
        return self.fp8_matmul_speedup if code_dtype.is_floating_point else self.int8_matmul_speedup


# The H100's FLOP/s are published measurements; all other rates are estimates from data sheets.
# The 8-bit speed-ups of attention on the H100, the RTX 4090 and the RTX 5090 follow SageAttention's charts, with
# version 1 standing in for `triton_int8`, though at no more than our target of 1.8. That of the int8 matmul on GeForce
# cards gives, with the rounding, the 2.49 that SGLang reports for comfy-kitchen on an RTX 4090. We have measured none
# of them. `scripts/gpu_check.py stages` sets them beside a real card's.
_DATA_CENTRE = {"fp8_matmul_speedup": 1.58, "convolution_share": 0.57, "tile_share": 0.85}
_HOPPER = _DATA_CENTRE | {"int8_speedup": 0.8, "sage_speedup": 1.36, "int8_matmul_speedup": 1.0}
_A100 = _DATA_CENTRE | {"int8_speedup": 1.2, "sage_speedup": 1.3, "int8_matmul_speedup": 1.6}
_L40S = _DATA_CENTRE | {"int8_speedup": 1.3, "sage_speedup": 1.8, "int8_matmul_speedup": 1.6}
GPUS = {
    "h100": Gpu(90, 81559 * 2**20, 790e12, 648e12, 3e12, 340e9, True, **_HOPPER),
    "h200": Gpu(90, 141e9, 790e12, 648e12, 4.3e12, 340e9, True, **_HOPPER),
    "b200": Gpu(100, 180e9, 1500e12, 1300e12, 7e12, 700e9, True, 0.8, None, 1.0, **_DATA_CENTRE),
    "a100": Gpu(80, 80e9, 250e12, 200e12, 1.8e12, 220e9, True, **_A100),
    "a100-40": Gpu(80, 40e9, 250e12, 200e12, 1.4e12, 220e9, True, **_A100),
    "l40s": Gpu(89, 48e9, 250e12, 180e12, 0.75e12, 25e9, False, **_L40S),
    "rtx5090": Gpu(120, 32e9, 200e12, 180e12, 1.6e12, 25e9, False),
    "rtx4090": Gpu(89, 24e9, 160e12, 150e12, 0.9e12, 12e9, False),
    "rtx3090": Gpu(86, 24e9, 70e12, 65e12, 0.85e12, 12e9, False, sage_speedup=1.8),
    "rtx5080": Gpu(120, 16e9, 110e12, 100e12, 0.85e12, 25e9, False),
    "rtx4080": Gpu(89, 16e9, 95e12, 90e12, 0.65e12, 12e9, False),
}
HOST_LINK = 25e9  # bytes/s from pinned host memory to one GPU
UNPINNED_LINK = 10e9  # the same from ordinary memory, which the driver first copies to a pinned buffer
_PCIE_LINK = 25e9  # bytes/s between two cards that are made for NVLink, and lack it
_COMMONEST = {80: "a100", 86: "rtx3090", 89: "rtx4090", 90: "h100", 100: "b200", 120: "rtx5090"}  # by capability


def gpu_like(product_name: str, arch: int, nvlink: bool) -> Gpu:
    """The entry for a card as CUDA names it. One that is not listed gets the rates of the commonest of its kind."""
    name = product_name.lower().replace(" ", "")
    commonest = _COMMONEST[min(_COMMONEST, key=lambda other: abs(other - arch))]
    gpu = GPUS[next((key for key, gpu in GPUS.items() if key in name and gpu.arch == arch), commonest)]
    link = gpu.link if nvlink else min(gpu.link, _PCIE_LINK)
    return dataclasses.replace(gpu, arch=arch, link=link, nvlink=nvlink)
