# mypy: allow-untyped-defs
"""The kernel of `fused.conv_input`. Each program takes some pixels through all the frames.

The optional terms are switched at run time, by flags of 0 or 1 in their masks, so that a decoder compiles it
only once for each number of channels.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..fused import conv_input as plain

MIN_NORM = tl.constexpr(plain.MIN_NORM)
VALUES_PER_PROGRAM = 2048  # in each frame
_STRIDES = [f"{name}_{dim}" for name in ("x", "shortcut", "cache", "out") for dim in ("batch", "frame")]


@triton.jit
def _frame(base, batch_stride, frame_stride, frame, CHANNELS: tl.constexpr):
    """Return a pointer to a frame. Strides count pixels, which proves the rows' alignment to the compiler."""
    return base + (tl.program_id(1).to(tl.int64) * batch_stride + tl.cast(frame, tl.int64) * frame_stride) * CHANNELS


# fmt: off
@triton.jit(do_not_specialize=[*_STRIDES, "frames", "pixels", "has_bias", "has_shortcut", "has_gamma", "keeps_sum"])
def conv_input_kernel(
    x, x_batch, x_frame, shortcut, shortcut_batch, shortcut_frame, cache, cache_batch, cache_frame,
    out, out_batch, out_frame, bias, gamma, frames, pixels, has_bias, has_shortcut, has_gamma, keeps_sum,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, PIXELS: tl.constexpr,
):
    channels = tl.arange(0, WIDTH)[None, :]
    own = tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)[:, None]
    offsets = own * CHANNELS + channels
    inside = (own < pixels) & (channels < CHANNELS)
    biases = tl.load(bias + channels, mask=channels < CHANNELS * has_bias, other=0.0).to(tl.float32)
    gains = tl.load(gamma + channels, mask=channels < CHANNELS * has_gamma, other=0.0).to(tl.float32)
    gains *= CHANNELS**0.5

    older = tl.load(_frame(cache, cache_batch, cache_frame, 0, CHANNELS) + offsets, mask=inside)
    newer = tl.load(_frame(cache, cache_batch, cache_frame, 1, CHANNELS) + offsets, mask=inside)
    tl.store(_frame(out, out_batch, out_frame, 0, CHANNELS) + offsets, older, mask=inside)
    tl.store(_frame(out, out_batch, out_frame, 1, CHANNELS) + offsets, newer, mask=inside)
    for frame in range(frames):
        source = _frame(x, x_batch, x_frame, frame, CHANNELS) + offsets
        values = tl.load(source, mask=inside, other=0.0).to(tl.float32) + biases
        added = _frame(shortcut, shortcut_batch, shortcut_frame, frame, CHANNELS) + offsets
        values += tl.load(added, mask=inside & (own < pixels * has_shortcut), other=0.0).to(tl.float32)
        tl.store(source, values.to(x.dtype.element_ty), mask=inside & (own < pixels * keeps_sum))
        if has_gamma != 0:
            inverse_norm = tl.rsqrt(tl.maximum(tl.sum(values * values, 1), MIN_NORM * MIN_NORM))
            values *= inverse_norm[:, None] * gains
            values /= 1.0 + tl.exp(-values)
        older, newer = newer, values.to(out.dtype.element_ty)
        tl.store(_frame(out, out_batch, out_frame, frame + 2, CHANNELS) + offsets, newer, mask=inside)
    tl.store(_frame(cache, cache_batch, cache_frame, 0, CHANNELS) + offsets, older, mask=inside)
    tl.store(_frame(cache, cache_batch, cache_frame, 1, CHANNELS) + offsets, newer, mask=inside)
# fmt: on


def conv_input(
    x: Tensor,
    bias: Tensor | None,
    shortcut: Tensor | None,
    gamma: Tensor | None,
    cache: Tensor,
    out: Tensor,
    keeps_sum: bool,
) -> None:
    batch, frames, rows, columns, channels = x.shape
    width = triton.next_power_of_2(channels)
    pixels = max(1, VALUES_PER_PROGRAM // width)
    videos = x, x if shortcut is None else shortcut, cache, out
    with torch.cuda.device_of(x):
        conv_input_kernel[(triton.cdiv(rows * columns, pixels), batch)](
            *(value for video in videos for value in (video, video.stride(0) // channels, video.stride(1) // channels)),
            *(x if vector is None else vector for vector in (bias, gamma)),
            frames,
            rows * columns,
            *(int(term is not None) for term in (bias, shortcut, gamma)),
            int(keeps_sum),
            CHANNELS=channels,
            WIDTH=width,
            PIXELS=pixels,
            num_warps=4,
        )
