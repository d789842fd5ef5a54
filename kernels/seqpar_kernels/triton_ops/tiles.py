"""Tile shapes for the attention kernels, their autotuner, and the arguments that the kernels share."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..contract import device_and_arch
from ..fused.operators import interpreted
from .loading import source
from .traversal import Traversal


class TileConfig(NamedTuple):
    """One candidate for the autotuner: a tile's shape and its launch parameters."""

    rows: int
    keys: int
    warps: int
    stages: int
    # Whether to use producer and consumer warps. On sm90, Triton fails on this with 4 warps and ignores it with 8.
    specialize: bool = False


# The tiles were fitted with Triton 3.9. With 3.6, a few spill, and warp specialisation does not compile.
TUNED_COMPILER = tuple(int(n) for n in triton.__version__.split(".")[:2]) >= (3, 9)

TMA_FAMILIES = (90, 100)  # family 80 loads through pointers

Table = dict[tuple[int, int, int], list[TileConfig]]
"""The autotuner's candidates by (GPU family, bytes an element, padded head size)."""

# scripts/compile_kernels.py checks that every entry uses tensor cores and asynchronous loads, spills no registers, and
# fits the shared memory of each GPU in its family. Family 80 has to fit in the 99 KB of sm86, sm89 and sm120. With
# pointer loads, one stage gives blocking loads, two give one buffer for each tensor, and three give two buffers.
FORWARD: Table = {
    (80, 2, 64): [TileConfig(128, 64, 8, 3), TileConfig(64, 64, 4, 3)],
    (80, 2, 128): [TileConfig(128, 64, 8, 3)],
    (80, 2, 256): [TileConfig(64, 16, 8, 3)],
    (80, 4, 64): [TileConfig(32, 32, 8, 2)],
    (80, 4, 128): [TileConfig(16, 16, 8, 2)],
    (90, 2, 64): [TileConfig(128, 128, 8, 3), TileConfig(64, 64, 4, 3)],
    (90, 2, 128): [TileConfig(128, 128, 8, 3), TileConfig(128, 64, 8, 3), TileConfig(64, 64, 4, 2)],
    (90, 2, 256): [TileConfig(32, 32, 8, 2)],
    (90, 4, 64): [TileConfig(32, 16, 8, 2)],
    (90, 4, 128): [TileConfig(16, 16, 8, 2)],
    (100, 2, 64): [TileConfig(128, 128, 8, 2)],
    (100, 2, 128): [
        TileConfig(128, 128, 8, 2),
        *([TileConfig(128, 64, 8, 2, specialize=True)] if TUNED_COMPILER else []),
    ],
    (100, 2, 256): [TileConfig(64, 32, 8, 2)],
    (100, 4, 64): [TileConfig(32, 16, 8, 2)],
    (100, 4, 128): [TileConfig(16, 16, 8, 2)],
}

# The candidates for a tile map, whose loop needs more registers. The last of each list is for maps of small tiles.
LISTED: Table = {key: found[-1:] for key, found in FORWARD.items()} | {
    (80, 2, 64): FORWARD[80, 2, 64],
    (80, 2, 128): [TileConfig(128, 64, 8, 3), TileConfig(64, 32, 4, 3)],
    (90, 2, 64): FORWARD[90, 2, 64],
    (90, 2, 128): FORWARD[90, 2, 128],
    (100, 2, 128): [TileConfig(128, 64, 8, 2), TileConfig(64, 64, 4, 2)],
}

# The int8 kernel's candidates. No tile may have more than 128 keys, or its float16 sum could overflow.
INT8: Table = {
    (80, 1, 64): [TileConfig(128, 64, 4, 3), TileConfig(64, 64, 4, 3)],
    (80, 1, 128): [TileConfig(128, 64, 8, 3), TileConfig(64, 64, 4, 3)],
    (90, 1, 64): [TileConfig(128, 128, 8, 3), TileConfig(64, 64, 4, 3)],
    (90, 1, 128): [TileConfig(128, 128, 8, 3), TileConfig(128, 64, 8, 3), TileConfig(64, 64, 4, 3)],
    **{(100, 1, dim): [TileConfig(128, 64, 8, 2)] for dim in (64, 128)},
    **{(family, 1, 256): [TileConfig(32, 32, 8, 2)] for family in (80, *TMA_FAMILIES)},
}

INT8_LISTED: Table = INT8

DQ: Table = {
    (80, 2, 64): [TileConfig(64, 64, 4, 3)],
    (80, 2, 128): [TileConfig(128, 32, 8, 3), TileConfig(64, 32, 4, 3)],
    (80, 2, 256): [TileConfig(32, 32, 8, 2)],
    (80, 4, 64): [TileConfig(16, 16, 8, 2)],
    (80, 4, 128): [TileConfig(32, 16, 8, 2)],
    (90, 2, 128): [TileConfig(128, 64, 8, 2)],
    (100, 2, 128): [TileConfig(64, 64, 8, 2)],
    **{(family, 2, 64): [TileConfig(64, 64, 4, 2)] for family in TMA_FAMILIES},
    **{(family, 2, 256): [TileConfig(16, 32, 8, 1)] for family in TMA_FAMILIES},
    **{(family, 4, dim): [TileConfig(16, 16, 8, 1)] for family in TMA_FAMILIES for dim in (64, 128)},
}

DKV: Table = DQ | {
    (80, 2, 64): [TileConfig(32, 64, 8, 3)],
    (80, 2, 128): [TileConfig(32, 128, 8, 3), TileConfig(32, 64, 4, 2)],
    (80, 4, 64): [TileConfig(32, 32, 8, 2)],
    (80, 4, 128): [TileConfig(16, 16, 8, 2)],
    (90, 2, 128): [TileConfig(32, 128, 8, 2)],
    (90, 2, 256): [TileConfig(16, 16, 8, 1)],
    (100, 2, 64): [TileConfig(32, 128, 8, 2)],
    (100, 2, 256): [TileConfig(16, 16, 8, 1)],
}


def family_of_arch(arch: int | None) -> int:
    """Return the family whose tables a GPU uses. sm120 has sm80's matrix instructions and sm89's shared memory."""
    return 100 if arch in range(100, 120) else 90 if arch == 90 else 80


def family_of(device: torch.device) -> int:
    return family_of_arch(device_and_arch(device)[1])


def config(tile: TileConfig) -> triton.Config:
    constants = {"ROWS": tile.rows, "KEYS": tile.keys, "SPECIALIZE": tile.specialize}
    return triton.Config(constants, num_warps=tile.warps, num_stages=tile.stages)


def autotune(dense: Table, listed: Table, **options: Any) -> Callable[..., Any]:
    """Return an autotuner that tunes once for each GPU family, head size, dtype, kind of mask and length class.

    Lengths are in one class if they have the same number of bits. Triton keeps the choices in its cache on disk, so
    later runs do not tune again. It would not do so for a config that has a `pre_hook`.
    """
    configs = {tile: config(tile) for tiles in (*dense.values(), *listed.values()) for tile in tiles}

    def candidates(_: list[triton.Config], arguments: dict[str, Any], **keywords: Any) -> list[triton.Config]:
        arguments = arguments | keywords
        q, size = arguments["q"].base, arguments["SIZE"]
        dim = max(64, arguments["DIM"], arguments["VALUE_DIM"])
        tiles = (listed if size else dense)[family_of(q.device), q.itemsize, dim]
        if size:  # a kernel tile larger than the map's tiles would be partly idle
            tiles = [tile for tile in tiles if max(tile.rows, tile.keys) <= size] or tiles[-1:]
        # The interpreter cannot time candidates, so it gets only one.
        return [configs[tile] for tile in (tiles if q.is_cuda else tiles[-1:])]

    if interpreted():  # there is one candidate, which Triton 3.6 would try to time on a GPU
        options["do_bench"] = lambda *_, **__: [0.0]
    key = ["DIM", "VALUE_DIM", "SIZE", "size_class"]
    pruning = {"early_config_prune": candidates}
    tune = triton.autotune(list(configs.values()), key, prune_configs_by=pruning, cache_results=True, **options)

    def decorate(kernel: triton.JITFunction) -> Any:
        shaping = {name: functools.partial(_with_block, name) for name in _BLOCKS if name in kernel.arg_names}
        return tune(triton.heuristics(shaping)(kernel))

    return decorate


_BLOCKS = {"q": ("ROWS", "DIM"), "k": ("KEYS", "DIM"), "v": ("KEYS", "VALUE_DIM"), "dout": ("ROWS", "VALUE_DIM")}


def _with_block(name: str, arguments: dict[str, Any]) -> Any:
    """Return the argument `name`. A tensor descriptor gets the shape of the tile that the autotuner chose."""
    if not isinstance(arguments[name], TensorDescriptor):
        return arguments[name]
    tokens, dim = _BLOCKS[name]
    return dataclasses.replace(arguments[name], block_shape=[1, arguments[tokens], 1, arguments[dim]])


def shared_arguments(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, traversal: Traversal, scale: float
) -> dict[str, Any]:
    """Return the arguments that the forward and backward kernels have in common."""
    (_, q_tokens, heads, dim), k_tokens = q.shape, k.shape[1]
    family = family_of(q.device)
    # The autotuner's key has to be made of the kernel's arguments, so these go in as the digits of one number.
    classes = family // 10, q_tokens.bit_length(), k_tokens.bit_length(), traversal.diagonal < k_tokens, q.itemsize
    return {
        "q": source(q, family in TMA_FAMILIES),
        "k": source(k, family in TMA_FAMILIES),
        "v": source(v, family in TMA_FAMILIES),
        "key_mask": None if key_mask is None else key_mask.contiguous().view(torch.uint8),
        "q_tokens": q_tokens,
        "k_tokens": k_tokens,
        "heads": heads,
        "group": heads // k.shape[2],
        "scale": scale,
        "size_class": sum(digit * 32**place for place, digit in enumerate(classes)),
        "DIM": max(16, triton.next_power_of_2(dim)),
        "VALUE_DIM": max(16, triton.next_power_of_2(v.shape[3])),
    }


# These arguments vary with uneven shards, so specialising on them would recompile for no gain.
UNSPECIALIZED = [
    *("q_tokens", "k_tokens", "heads", "group", "size_class", "low", "high", "own_offset", "other_offset"),
    *("bounds_batch", "list_batch", "list_head", "list_row", "lse_batch", "lse_head"),
]
