"""The buffer layout of all transfers: tokens are outermost, and each token's heads of all tensors lie side by side.

The blocks from all ranks therefore arrive as one tensor, and any range of tokens can be sent without a copy.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

Shape = tuple[int, int]  # (heads, dim)


class PackedRows(NamedTuple):
    """Several tensors of the same tokens, packed into one buffer. `shapes` gives each tensor's heads and head size."""

    buffer: Tensor  # contiguous, of (tokens, batch, width(shapes))
    shapes: Sequence[Shape]

    @staticmethod
    def empty(like: Tensor, tokens: int, shapes: Sequence[Shape]) -> "PackedRows":
        return PackedRows(like.new_empty(tokens, like.shape[0], width(shapes)), shapes)

    @property
    def tensors(self) -> list[Tensor]:
        """Views of the packed tensors, each of (batch, tokens, heads, dim)."""
        tokens, batch, _ = self.buffer.shape
        return [x[0] for x in columns(self.buffer, batch, tokens, self.shapes)]

    def resized(self, tokens: int) -> "PackedRows":
        """Return an uninitialised buffer with the same layout, for another number of tokens."""
        return PackedRows(self.buffer.new_empty(tokens, *self.buffer.shape[1:]), self.shapes)


def width(shapes: Sequence[Shape]) -> int:
    return sum(heads * dim for heads, dim in shapes)


def columns(buffer: Tensor, batch: int, tokens: int, shapes: Sequence[Shape], blocks: int = 1) -> list[Tensor]:
    """View a buffer of (blocks, tokens, batch, width) as one (blocks, batch, tokens, heads, dim) for each shape."""
    row, offset, views = width(shapes), buffer.storage_offset(), []
    for heads, dim in shapes:
        strides = (tokens * batch * row, row, batch * row, dim, 1)
        views.append(buffer.as_strided((blocks, batch, tokens, heads, dim), strides, offset))
        offset += heads * dim
    return views
