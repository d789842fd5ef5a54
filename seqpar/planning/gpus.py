"""The GPUs that the planner knows by name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    """The memory and the rates of one card."""

    memory: float  # bytes
    matmul: float  # sustained bf16 FLOP/s
    attention: float  # sustained FLOP/s of bf16 attention
    bandwidth: float  # bytes/s of its own memory
    link: float  # bytes/s that one GPU can send to others in its node
    nvlink: bool
    fp8: bool = True  # whether it has an fp8 matmul
    int8_speedup: float = 1.8  # of `triton_int8` over `attention`
    sage_speedup: float | None = 3.0  # of SageAttention 2; None where it is not built for the card

    def attention_rate(self, backend: str) -> float:
        """The sustained FLOP/s of attention on this backend. Every exact backend is taken for the fastest."""
        return self.attention * ({"triton_int8": self.int8_speedup, "sage": self.sage_speedup}.get(backend) or 1)


# The H100's FLOP/s are published measurements; all other rates are estimates from data sheets.
# The 8-bit speed-ups of the H100, the RTX 4090 and the RTX 5090 follow SageAttention's charts, with version 1 standing
# in for `triton_int8`, though at no more than our target of 1.8. We have measured none of them.
GPUS = {
    "h100": Gpu(81559 * 2**20, 790e12, 648e12, 3e12, 340e9, True, int8_speedup=0.8, sage_speedup=1.36),
    "h200": Gpu(141e9, 790e12, 648e12, 4.3e12, 340e9, True, int8_speedup=0.8, sage_speedup=1.36),
    "b200": Gpu(180e9, 1500e12, 1300e12, 7e12, 700e9, True, int8_speedup=0.8, sage_speedup=None),
    "a100": Gpu(80e9, 250e12, 200e12, 1.8e12, 220e9, True, fp8=False, int8_speedup=1.2, sage_speedup=1.3),
    "a100-40": Gpu(40e9, 250e12, 200e12, 1.4e12, 220e9, True, fp8=False, int8_speedup=1.2, sage_speedup=1.3),
    "l40s": Gpu(48e9, 250e12, 180e12, 0.75e12, 25e9, False, int8_speedup=1.3, sage_speedup=1.8),
    "rtx5090": Gpu(32e9, 200e12, 180e12, 1.6e12, 25e9, False),
    "rtx4090": Gpu(24e9, 160e12, 150e12, 0.9e12, 12e9, False),
    "rtx3090": Gpu(24e9, 70e12, 65e12, 0.85e12, 12e9, False, fp8=False, sage_speedup=1.8),
    "rtx5080": Gpu(16e9, 110e12, 100e12, 0.85e12, 25e9, False),
    "rtx4080": Gpu(16e9, 95e12, 90e12, 0.65e12, 12e9, False),
}
HOST_LINK = 25e9  # bytes/s from host memory to one GPU


def gpu_like(product_name: str, nvlink: bool) -> Gpu:
    """The entry for a card as CUDA names it. A card that is not listed is taken for the commonest with its links."""
    name = product_name.lower().replace(" ", "")
    return GPUS[next((key for key in GPUS if key in name), "a100" if nvlink else "rtx4090")]
