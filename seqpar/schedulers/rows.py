"""The one layout in which tensors travel: tokens outermost, and a token's heads of each tensor side by side.

So the blocks from all ranks arrive as one tensor, and any run of tokens can be sent as it lies.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

Shape = tuple[int, int]  # (heads, dim)


class Rows(NamedTuple):
    buffer: Tensor  # (tokens, batch, all the shapes), contiguous
    shapes: Sequence[Shape]

    @staticmethod
    def empty(like: Tensor, tokens: int, shapes: Sequence[Shape]) -> "Rows":
        return Rows(like.new_empty(tokens, like.shape[0], width(shapes)), shapes)

    @property
    def tensors(self) -> list[Tensor]:
        """Views, each (batch, tokens, heads, dim)."""
        tokens, batch, _ = self.buffer.shape
        return [x[0] for x in columns(self.buffer, batch, tokens, self.shapes)]

    def resized(self, tokens: int) -> "Rows":
        """A new buffer for other tokens."""
        return Rows(self.buffer.new_empty(tokens, *self.buffer.shape[1:]), self.shapes)


def width(shapes: Sequence[Shape]) -> int:
    return sum(heads * dim for heads, dim in shapes)


def columns(buffer: Tensor, batch: int, tokens: int, shapes: Sequence[Shape], blocks: int = 1) -> list[Tensor]:
    """Views as (blocks, batch, tokens, heads, dim) of a buffer of (blocks, tokens, batch, all the shapes)."""
    row, offset, views = width(shapes), buffer.storage_offset(), []
    for heads, dim in shapes:
        strides = (tokens * batch * row, row, batch * row, dim, 1)
        views.append(buffer.as_strided((blocks, batch, tokens, heads, dim), strides, offset))
        offset += heads * dim
    return views
