"""FlashAttention-4 (`flash_attn.cute`)."""

import functools
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..backend import Backend, Kernels
from ..contract import NATIVE_TILE, Case
from ..optional import require
from . import self_test
from .flash import BACKWARD, FLASH_CAPABILITIES, FORWARD, VARLEN, FlashFunctions, bind


@functools.cache
def _kernels(interface: ModuleType) -> Kernels:
    def entry(name: str, given: tuple[str, ...], **fixed: Any) -> Callable[..., Any]:
        plain = bind(interface, name, (*given, *fixed), {})
        # This is bound on first use, so that a release without block sparsity can still run everything else.
        sparse = functools.cache(lambda: bind(interface, name, (*given, *fixed, "block_sparse_tensors"), {}))

        def call(keep: Tensor | None = None, **values: Any) -> Any:
            if keep is None:
                return plain(**fixed, **values)
            # The backward pass needs the query tiles of each key tile.
            lists = _lists(keep.mT if name == "_flash_attn_bwd" else keep)
            return sparse()(block_sparse_tensors=lists, **fixed, **values)

        return call

    # The copy inside flash-attn 2.8.3 has no return_lse, so binding refuses it.
    return FlashFunctions(
        entry("_flash_attn_fwd", FORWARD, return_lse=True),
        entry("_flash_attn_fwd", FORWARD + VARLEN, return_lse=True),
        entry("_flash_attn_bwd", BACKWARD),
        entry("_flash_attn_bwd", BACKWARD + VARLEN),
    ).kernels()


def _lists(keep: Tensor) -> Any:
    """Convert a tile map to FA4's block-sparse lists, with every kept tile listed as a full block.

    The tiles are in ascending order, because FA4 starts from the last one and masks the keys past the end only there.
    """
    counts = keep.sum(3, dtype=torch.int32)
    order = (~keep).to(torch.uint8).argsort(dim=3, stable=True).int().contiguous()
    make = require("flash_attn.cute.block_sparsity").BlockSparseTensorsTorch
    return make(torch.zeros_like(counts), torch.zeros_like(order), counts, order, block_size=(NATIVE_TILE, NATIVE_TILE))


def _limit(case: Case) -> str | None:
    arch, dims = case.arch or 90, (case.head_dim, case.value_dim)
    if case.backward and arch < 90:
        return "it has no backward pass before sm90"
    if arch >= 100 and max(dims) > 128 and (arch >= 120 or dims not in ((192, 128), (256, 256))):
        return f"it does not take head_dim {dims[0]}/{dims[1]} on sm{arch}"
    if case.pattern == "tiles" and (arch != 90 or max(dims) > 128):
        return "it takes tiles of 128 only on sm90, at head_dim up to 128"
    return None


BACKEND = Backend(
    "fa4",
    replace(
        FLASH_CAPABILITIES,
        patterns=(*FLASH_CAPABILITIES.patterns, "tiles"),
        archs=range(80, 130),
        native_dims=tuple((arch, 192, 128) for arch in (90, 100, 103, 110)),
    ),
    lambda: _kernels(require("flash_attn.cute.interface")),
    auto=lambda case: 90 <= (case.arch or 90) < 120,
    limit=_limit,
    self_test=functools.partial(self_test.library_is_correct, "fa4"),
)
