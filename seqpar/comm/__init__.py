"""Communication between ranks: the `Comm` interface that the schedulers use, and its implementations."""

from .base import Comm, Transfer

__all__ = ["Comm", "Transfer"]
