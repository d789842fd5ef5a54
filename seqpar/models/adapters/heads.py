"""Helpers for running another library's attention kernel on this rank's heads, over all tokens."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from seqpar_kernels import contract

from ...comm import Comm
from ..call import ModelCall
from ..sharded import differentiable
from ..sharded.spec import TokenSplit, even_runs
from ..sharded.tensor import split_of

_REASON = "attention by heads"


class HeadSplit:
    """An even split of the query heads over the ranks. `own` is this rank's slice of them."""

    def __init__(self, comm: Comm, heads: int) -> None:
        self._split, self._heads = TokenSplit(comm.key, 0, 1, even_runs(heads, comm.size)), heads
        self.lengths = self._split.lengths()
        self.own = slice(sum(self.lengths[: comm.rank]), sum(self.lengths[: comm.rank + 1]))
        self._ranks = comm.size

    def to_local(self, x: Tensor, dim: int) -> Tensor:
        """Return this rank's heads of `x`. Dimension `dim` holds the query heads, or the fewer key heads under GQA."""
        dim, heads = dim % x.ndim, x.shape[dim]
        if heads == self._heads:
            return differentiable.to_local(x, self._split.at(dim), _REASON)
        if heads % self._ranks == 0:
            return differentiable.to_local(x, self._split._replace(runs=even_runs(heads, self._ranks)).at(dim), _REASON)
        return self.to_local(x.repeat_interleave(self._heads // heads, dim), dim)

    def from_local(self, local: Tensor, dim: int, tokens: TokenSplit | None = None) -> Tensor:
        """Combine every rank's heads into a tensor that is split by `tokens`, or into a full tensor if that is None."""
        dim %= local.ndim
        shape = (*local.shape[:dim], self._heads, *local.shape[dim + 1 :])
        return differentiable.redistribute(
            differentiable.from_local(local, shape, self._split.at(dim)), tokens, _REASON
        )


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
