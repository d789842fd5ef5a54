"""Patterns say which keys each query sees, by position in the whole sequence. Pass one to `attention(pattern=)`.

With fewer queries than keys, `window` and `block_causal` align bottom-right, as `causal` does.
"""

import itertools
import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

from .contract import Pattern, describe_value
from .errors import UsageError
from .regions import NO_LIMIT

__all__ = ["block_causal", "packed", "tiles", "window"]


def window(left: int | None, right: int | None) -> Pattern:
    """A sliding window: query i sees the keys from i - left to i + right. None means no limit on that side."""
    return Pattern("window", (_limit("left", left, 0), _limit("right", right, 0)))


def packed(cu_seqlens: Sequence[int] | Tensor) -> Pattern:
    """Packed sequences, each of which attends only to itself.

    `cu_seqlens` holds 0 and then the end of each sequence. Sequences may be empty. A tensor is copied to the host when
    this function is called.
    """
    ends = cu_seqlens.tolist() if hasattr(cu_seqlens, "tolist") else cu_seqlens
    if not (isinstance(ends, Sequence) and ends and all(map(_is_integer, ends))):
        raise UsageError(
            f"cu_seqlens must be a list, or a tensor of one dimension, of integers; got {describe_value(cu_seqlens)}"
        )
    if ends[0] != 0 or any(a > b for a, b in itertools.pairwise(ends)):
        raise UsageError(f"cu_seqlens must start at 0 and never decrease, got {describe_value(ends)}")
    return Pattern("packed", tuple(map(int, ends)))


def block_causal(size: int, window: int | None = None, sink: int = 0) -> Pattern:
    """Block-causal attention: a query sees its own block of `size` tokens and the earlier blocks.

    With `window`, it sees only the last `window` blocks, including its own, and the first `sink` blocks.
    """
    return Pattern("block_causal", (_count("size", size, 1), _limit("window", window, 1), _count("sink", sink, 0)))


def tiles(keep: Tensor, size: int = 128) -> Pattern:
    """Block-sparse attention: only the scores in the tiles that `keep` marks are computed.

    `keep` is a bool tensor of (batch or 1, q's heads or 1, q tiles, k tiles). A tile has `size` tokens on each side,
    except that the last one may be shorter.
    """
    if not (isinstance(keep, Tensor) and keep.dtype == torch.bool and keep.ndim == 4):
        raise UsageError(
            f"keep must be a bool tensor of (batch or 1, heads or 1, q tiles, k tiles), got {describe_value(keep)}"
        )
    return Pattern("tiles", (_count("size", size, 1),), keep)


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _count(name: str, value: int, least: int, also: str = "") -> int:
    if not _is_integer(value) or value < least:
        raise UsageError(f"{name} must be an integer of {least} or more{also}, got {describe_value(value)}")
    return min(int(value), NO_LIMIT)


def _limit(name: str, value: int | None, least: int) -> int:
    return NO_LIMIT if value is None else _count(name, value, least, ", or None for no limit")
