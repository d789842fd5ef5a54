"""The sections of `scripts/gpu_check.py`."""

import os

import torch

GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if GPU else ("cpu", torch.float16)
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"
