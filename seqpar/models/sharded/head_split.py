"""Split tensors by attention heads: for the length of one attention, or for good in a KV cache."""

from torch import Tensor

from ...comm import Comm
from . import differentiable
from .spec import TokenSplit, even_runs

_REASON = "attention by heads"


class HeadSplit:
    """An even split of the query heads over the ranks. `own` is this rank's slice of them.

    With `group`, that many neighbouring heads stay on one rank, as those that share a key head in a cache must.
    """

    def __init__(self, comm: Comm, heads: int, group: int = 1) -> None:
        self._comm, self._heads, self._group = comm, heads, group
        self.lengths = self.split(heads, 0).lengths()
        self.own = slice(sum(self.lengths[: comm.rank]), sum(self.lengths[: comm.rank + 1]))

    def split(self, heads: int, dim: int) -> TokenSplit:
        """Return the split of a tensor that has the query heads, or the fewer key heads, in dimension `dim`."""
        group = self._group if heads == self._heads else 1
        runs = tuple((rank, count * group) for rank, count in even_runs(heads // group, self._comm.size))
        return TokenSplit(self._comm.key, dim, dim + 1, runs, by_heads=True)

    def to_local(self, x: Tensor, dim: int) -> Tensor:
        """Return this rank's heads of `x`. Dimension `dim` holds the query heads, or the fewer key heads under GQA."""
        dim, heads = dim % x.ndim, x.shape[dim]
        if heads not in (self._heads, self._heads // self._group) and heads % self._comm.size:
            return self.to_local(x.repeat_interleave(self._heads // heads, dim), dim)
        return differentiable.to_local(x, self.split(heads, dim), _REASON)

    def from_local(self, local: Tensor, dim: int, tokens: TokenSplit | None = None) -> Tensor:
        """Combine every rank's heads into a tensor that is split by `tokens`, or into a full tensor if that is None."""
        dim %= local.ndim
        shape = (*local.shape[:dim], self._heads, *local.shape[dim + 1 :])
        return differentiable.redistribute(
            differentiable.from_local(local, shape, self.split(self._heads, dim)), tokens, _REASON
        )
