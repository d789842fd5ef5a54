"""Compile a Triton kernel for any GPU by calling its real launcher on meta tensors of Wan's size at 720p.

Triton itself then derives the types, constants and alignments from the arguments, as it does at a launch on that GPU.
"""

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import Autotuner, JITFunction

from seqpar_kernels.contract import BackwardInputs
from seqpar_kernels.triton_ops import (
    backward,
    conv_input,
    forward,
    int8,
    int8_forward,
    merge,
    norms,
    tile_means,
    tiles,
    traversal,
    wire,
)

TOKENS, HEADS, DIM = 75600, 40, 128
MAP_TILE = 128  # the size of a tile in the map of sparse attention

# The kinds of mask to compile. A key mask reaches the kernels as a band, unless there is also a tile map.
MASK_KINDS = ("dense", "band", "tiles", "tiles, band, mask", "small tiles")


def _empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


@contextlib.contextmanager
def _compiling(arch: int, wanted: Callable[[JITFunction, dict[str, Any]], bool]) -> Iterator[list[CompiledKernel]]:
    """Inside, no launch runs. Those that `wanted` accepts are compiled for `arch` and added to the list."""
    compiled, run = [], JITFunction.run

    def compile_only(kernel: JITFunction, *args: Any, **keywords: Any) -> None:
        if wanted(kernel, keywords):
            compiled.append(run(kernel, *args, **keywords | {"warmup": True}))

    driver = SimpleNamespace(
        get_current_device=lambda: arch,  # Triton keeps a cache for each device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(tiles, "device_and_arch", return_value=("cuda", arch)),
        mock.patch.object(int8_forward, "device_and_arch", return_value=("cuda", arch)),
    ):
        yield compiled


class Attention(NamedTuple):
    """One variant of an attention kernel to compile."""

    kernel: str  # forward, int8_forward, dq, dk or dv
    arch: int
    dtype: torch.dtype
    dim: int
    tile: tiles.TileConfig
    mask_kind: str
    resume: bool = False

    @property
    def title(self) -> str:
        dtype = "fp32" if self.dtype == torch.float32 else "bf16"
        title = f"sm{self.arch} {self.kernel} {dtype} dim {self.dim} {self.mask_kind}"
        rows, keys, warps, stages, specialize = self.tile
        shape = f"{rows} x {keys}, {warps} {'specialised ' if specialize else ''}warps, {stages} stages"
        return f"{title}, resumed ({shape})" if self.resume else f"{title} ({shape})"

    def compile(self) -> CompiledKernel:
        # As the schedulers pack them: q, k and v are views of one buffer, with the tokens outermost.
        q, k, v = _empty(TOKENS, 1, 3 * HEADS, self.dim, dtype=self.dtype).transpose(0, 1).chunk(3, dim=2)
        out = _empty(*q.shape, dtype=torch.float32 if self.resume else self.dtype)
        size = MAP_TILE // 2 if "small" in self.mask_kind else MAP_TILE
        lse, count = _empty(1, HEADS, TOKENS, dtype=torch.float32), triton.cdiv(TOKENS, size)
        key_mask = _empty(1, TOKENS, dtype=torch.bool) if "mask" in self.mask_kind else None
        bounds = _empty(1, 2, TOKENS, dtype=torch.int32) if "band" in self.mask_kind else None
        keep = _empty(1, HEADS, count, count, dtype=torch.bool) if "tiles" in self.mask_kind else None
        masks = key_mask, traversal.Traversal(TOKENS, TOKENS, TOKENS, bounds, keep, size, (0, 0))
        arguments = q, k, v, *masks, 0.1

        def run_this_tile(tuner: Autotuner, **keywords: Any) -> None:
            tuner.fn.run(**keywords, **tiles.config(self.tile).all_kwargs())

        with _compiling(self.arch, self._is_wanted) as compiled, mock.patch.object(Autotuner, "run", run_this_tile):
            if self.kernel == "forward":
                forward.attend(*arguments, (out, lse), self.resume)
            elif self.kernel == "int8_forward":
                codes = _empty(TOKENS, 1, 3 * HEADS, self.dim, dtype=torch.int8).transpose(0, 1).chunk(3, dim=2)
                scales = _empty(1, TOKENS, HEADS, 1), _empty(1, TOKENS, HEADS, 1), _empty(1, 1, HEADS, 1)
                values = _empty(*v.shape, dtype=torch.float16)
                int8_forward.attend(*codes[:2], values, *masks, 0.1, scales, (out, lse), self.resume)
            else:
                backward.run_backward(*arguments, BackwardInputs(out, None, out, lse))
        return compiled[0]

    def _is_wanted(self, kernel: JITFunction, keywords: dict[str, Any]) -> bool:
        if kernel is backward.dkv_kernel:
            return self.kernel == ("dk" if keywords["OF_KEYS"] else "dv")
        return kernel.__name__ == f"{self.kernel}_kernel"


def _other_kernels() -> dict[str, Callable[[], object]]:
    """Return a function for each kernel other than attention, which launches it as one rank of 8 would."""
    tokens, width, count = TOKENS // 8, HEADS * DIM, triton.cdiv(TOKENS, MAP_TILE)
    heads, lse = _empty(1, tokens, HEADS, DIM), _empty(1, HEADS, tokens, dtype=torch.float32)
    x, modulation = _empty(1, tokens, width), _empty(1, 1, width, dtype=torch.float32)
    angles = _empty(1, tokens, 1, DIM, dtype=torch.float32)
    keep = _empty(1, HEADS, count, count, dtype=torch.bool)
    rounded = _empty(*heads.shape, dtype=torch.int8), _empty(1, tokens, HEADS, 1)
    mean = _empty(1, HEADS, DIM, dtype=torch.float32)

    pixels = _empty(1, 6, 96, 1280, 96)

    order, tile_sums = _empty(tokens, dtype=torch.int64), _empty(1, count, HEADS, DIM, dtype=torch.float32)

    def attend_to_means(q: Tensor, scales: Tensor | None) -> None:
        means = _empty(1, count, HEADS, DIM)
        tile_means.attend_to_means(q, scales, means, means, keep, heads, lse, order, heads, TOKENS, 0.1)

    def pack(x: Tensor) -> None:
        size = 3 * x.numel() // 8
        wire.pack_heads([x] * 3, x.new_empty(7 * size), x.new_empty(size), 0, HEADS // 8, 8, 0)

    return {
        "lists": traversal.Traversal(TOKENS, TOKENS, TOKENS, None, keep, MAP_TILE, (0, 0)).arguments,
        "merge": lambda: merge.merge_into([heads] * 8, [lse] * 8, heads, lse),
        "pack": lambda: pack(heads),
        "pack_codes": lambda: pack(rounded[0]),
        "pack_scales": lambda: pack(rounded[1]),
        "to_int8": lambda: int8.to_int8(heads, mean, _empty(1, tokens, dtype=torch.bool), *rounded),
        "from_int8": lambda: int8.from_int8(*rounded, heads),
        "dot_rows": lambda: int8.dot_rows(heads, mean, lse),
        "rms_norm_rope": lambda: norms.rms_norm_rope(x, _empty(width), 1e-6, angles, angles),
        "residual_norm": lambda: norms.residual_norm(x, x, modulation, modulation, modulation, 1e-6),
        "residual_norm_fp8": lambda: norms.residual_norm_fp8(x, x, modulation, modulation, modulation, 1e-6),
        "average_tiles": lambda: tile_means.average_tiles(heads, None, order, heads, tile_sums),
        "average_codes": lambda: tile_means.average_tiles(*rounded, order, rounded[0], tile_sums),
        "attend_to_means": lambda: attend_to_means(heads, None),
        "attend_codes_to_means": lambda: attend_to_means(*rounded),
        "conv_input": lambda: conv_input.conv_input(
            pixels[:, :4], _empty(96), pixels[:, :4], _empty(96), pixels[:, :2], pixels, True
        ),
        "gelu_fp8": lambda: norms.round_to_fp8(_empty(1, tokens, 13824), True),
    }


OTHER_KERNELS = _other_kernels()
NEED_FP8 = ("residual_norm_fp8", "gelu_fp8")  # they run only beside an fp8 matmul, so from sm89


class OtherKernel(NamedTuple):
    """One of the kernels other than attention, to compile for one GPU."""

    kernel: str  # a key of OTHER_KERNELS
    arch: int

    @property
    def title(self) -> str:
        return f"sm{self.arch} {self.kernel} at Wan's sizes"

    def compile(self) -> CompiledKernel:
        with _compiling(self.arch, lambda *_: True) as compiled:
            OTHER_KERNELS[self.kernel]()
        return compiled[0]
