"""Compare a parallel result with the one-device result."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from seqpar_kernels.errors import UsageError

from ..torch_private import pytree

# The largest error, as a share of the largest value (or of 1). Half precision rounds differently on shards.
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


@dataclass(frozen=True)
class Report:
    ok: bool
    max_abs_error: float


def compare(found: Any, expected: Any, dtypes: set[torch.dtype]) -> Report:
    """`dtypes` are those that the model computes in; a pipeline's float32 output may come from bfloat16."""
    pairs = list(zip(_tensors(found), _tensors(expected), strict=True))
    if not pairs:
        raise UsageError("verify found no tensor, array or image in the output")
    ok, worst = True, 0.0
    for a, b in pairs:
        if a.shape != b.shape:
            return Report(False, float("inf"))
        tolerance = max(_TOLERANCE.get(dtype, 0) for dtype in (*dtypes, b.dtype))
        rounding = 1 if b.dtype == torch.uint8 else 0  # pixels
        a, b = a.detach().cpu().double(), b.detach().cpu().double()
        error = (a - b).masked_fill(a == b, 0).abs().nan_to_num(torch.inf, torch.inf).max().item()
        ok &= error <= max(rounding, tolerance * max(1.0, b.nan_to_num(0, 0, 0).abs().max().item()))
        worst = max(worst, error)
    return Report(ok, worst)


def _tensors(output: Any) -> Iterator[Tensor]:
    for leaf in pytree.tree_leaves(output):
        if hasattr(leaf, "__array_interface__"):  # an array or a PIL image
            import numpy as np

            leaf = torch.from_numpy(np.array(leaf))
        if isinstance(leaf, Tensor) and leaf.numel():
            yield torch.view_as_real(leaf) if leaf.is_complex() else leaf


@contextlib.contextmanager
def same_noise(inputs: Any, device: torch.device) -> Iterator[None]:
    """The same random numbers in every such block and on every rank; the caller's generators are left as they were."""
    generators = [(x, x.get_state()) for x in pytree.tree_leaves(inputs) if isinstance(x, torch.Generator)]
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(0)
        if device.type == "cuda":
            torch.cuda.manual_seed(0)
        try:
            yield
        finally:
            for generator, state in generators:
                generator.set_state(state)
