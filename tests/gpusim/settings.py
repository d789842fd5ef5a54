"""The simulated machine, as the environment describes it."""

import os

_CARDS = {
    75: "Tesla T4",
    80: "NVIDIA A100-SXM4-80GB",
    86: "NVIDIA GeForce RTX 3090",
    89: "NVIDIA GeForce RTX 4090",
    90: "NVIDIA H100 80GB HBM3",
    100: "NVIDIA B200",
    120: "NVIDIA GeForce RTX 5090",
}


def _visible_gpus():
    installed = int(os.environ.get("GPUSIM_GPUS", 4))
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return installed
    return sum(index.isdigit() and int(index) < installed for index in visible.split(","))


GPUS = _visible_gpus()
ARCH = int(os.environ.get("GPUSIM_ARCH", 90))
BYTES = int(float(os.environ.get("GPUSIM_GB", 80)) * 1e9)
TAKEN_BYTES = int(float(os.environ.get("GPUSIM_TAKEN_GB", 0)) * 1e9)  # by other programs
NAME = os.environ.get("GPUSIM_NAME") or _CARDS.get(ARCH, f"NVIDIA sm{ARCH}")
