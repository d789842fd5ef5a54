"""Make the input of a causal video convolution in one pass: the residual sum, an RMS norm, SiLU and the frame cache.

Tensors are (batch, frames, rows, columns, channels), and each frame is contiguous. It is for inference only.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..contract import accumulation_dtype
from .operators import KernelWithFallback, define_op, seeded_randn, triton_supports

CACHED_FRAMES = 2
MIN_NORM = 1e-12  # as in `F.normalize`


def prepare(
    x: Tensor,
    bias: Tensor | None,
    shortcut: Tensor | None,
    gamma: Tensor | None,
    cache: Tensor,
    out: Tensor,
    keeps_sum: bool,
) -> None:
    """Fill `out` with the two frames in `cache`, followed by the activations of `x + bias + shortcut`.

    The activation is SiLU of the RMS norm over the channels, with the gain `gamma`. With no `gamma` there is none.
    `cache` then gets the last two frames of `out`. With `keeps_sum`, the sum replaces `x`.
    """
    function = _conv_input if triton_supports(x) or x.is_meta else conv_input
    function(x, bias, shortcut, gamma, cache, out, keeps_sum)


def conv_input(
    x: Tensor,
    bias: Tensor | None,
    shortcut: Tensor | None,
    gamma: Tensor | None,
    cache: Tensor,
    out: Tensor,
    keeps_sum: bool,
) -> None:
    out[:, :CACHED_FRAMES] = cache
    for frame in range(x.shape[1]):  # one at a time, so that the temporary tensors stay small
        values = x[:, frame].to(accumulation_dtype(x.dtype))
        values = values if bias is None else values + bias
        values = values if shortcut is None else values + shortcut[:, frame]
        if keeps_sum:
            x[:, frame] = values
        if gamma is not None:
            values = F.silu(F.normalize(values, dim=-1, eps=MIN_NORM) * len(gamma) ** 0.5 * gamma)
        out[:, CACHED_FRAMES + frame] = values
    cache.copy_(out[:, -CACHED_FRAMES:])


def _sample(x: Tensor, *args: Any) -> tuple[Any, ...]:
    """Make small random arguments like the real ones, for the kernel's self-test."""
    bias, shortcut, gamma, _, _, keeps_sum = args
    channels = x.shape[-1]

    def video(frames: int, seed: int) -> Tensor:
        return seeded_randn(x, 2, frames, 5, 7, channels, seed=seed)[:, :, 1:-1]

    bias = None if bias is None else seeded_randn(bias, channels, seed=1)
    gamma = None if gamma is None else seeded_randn(gamma, channels, seed=2)
    shortcut = None if shortcut is None else video(3, seed=3)
    return video(3, seed=4), bias, shortcut, gamma, video(2, seed=5), torch.zeros_like(video(5, seed=6)), keeps_sum


_conv_input = define_op(
    "conv_input(Tensor(a!) x, Tensor? bias, Tensor? shortcut, Tensor? gamma, Tensor(b!) cache, Tensor(c!) out, "
    "bool keeps_sum) -> ()",
    KernelWithFallback("conv_input", conv_input, _sample),
    lambda *_: None,
)
