"""Run somebody else's attention kernel on this rank's heads, over all the tokens."""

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
    def __init__(self, comm: Comm, heads: int) -> None:
        self._split, self._heads = TokenSplit(comm.key, 0, 1, even_runs(heads, comm.size)), heads
        lengths = self._split.lengths()
        self.own = slice(sum(lengths[: comm.rank]), sum(lengths[: comm.rank + 1]))
        self._ranks = comm.size

    def to_local(self, x: Tensor, dim: int) -> Tensor:
        """`dim` holds the queries' heads, or the fewer of the keys."""
        dim, heads = dim % x.ndim, x.shape[dim]
        if heads == self._heads:
            return differentiable.to_local(x, self._split.at(dim), _REASON)
        if heads % self._ranks == 0:
            return differentiable.to_local(x, self._split._replace(runs=even_runs(heads, self._ranks)).at(dim), _REASON)
        return self.to_local(x.repeat_interleave(self._heads // heads, dim), dim)

    def from_local(self, local: Tensor, dim: int, tokens: TokenSplit | None = None) -> Tensor:
        """From every rank's heads, to `tokens` or else whole."""
        dim %= local.ndim
        shape = (*local.shape[:dim], self._heads, *local.shape[dim + 1 :])
        return differentiable.redistribute(
            differentiable.from_local(local, shape, self._split.at(dim)), tokens, _REASON
        )


def is_head_split_enough(q: Tensor, heads: int, call: ModelCall) -> bool:
    """Whether the user's own kernel on a share of the heads is what our schedulers would do, and needs no host sync."""
    as_asked = call.mesh.ring == 1 and call.backend == "auto" and not call.wire
    return as_asked and heads % call.mesh.size == 0 and contract.placement(q.device)[0] == "cuda"


def rows_of(x: Tensor, dim: int, otherwise: Callable[[int, int, int], TokenSplit]) -> TokenSplit:
    """The split of `x` if it is along `dim` alone, or else `otherwise(start, stop, tokens)`."""
    split: Any = split_of(x)
    return split if split and (split.start, split.stop) == (dim, dim + 1) else otherwise(dim, dim + 1, x.shape[dim])
