"""Moving tensors between ranks: the small interface that schedulers use, and its engines."""

from .base import Comm, Transfer

__all__ = ["Comm", "Transfer"]
