"""Helpers for running another library's attention kernel on this rank's heads, over all tokens."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from seqpar_kernels import contract

from ..call import ModelCall
from ..sharded.spec import TokenSplit
from ..sharded.tensor import split_of


def is_head_split_enough(q: Tensor, heads: int, call: ModelCall) -> bool:
    """Return whether the user's kernel on a share of the heads does what our schedulers would do.

    It is then preferred, because it needs no host sync to read a mask.
    """
    as_asked = call.mesh.ring == 1 and call.backend == "auto" and not call.wire
    return as_asked and heads % call.mesh.size == 0 and contract.device_and_arch(q.device)[0] == "cuda"


def rows_of(x: Tensor, dim: int, otherwise: Callable[[int, int, int], TokenSplit]) -> TokenSplit:
    """Return the split of `x` if it is along `dim` alone, and `otherwise(start, stop, tokens)` if not."""
    split: Any = split_of(x)
    return split if split and (split.start, split.stop) == (dim, dim + 1) else otherwise(dim, dim + 1, x.shape[dim])
