"""Attention over a sequence that is spread over a mesh."""

from .api import attention

__all__ = ["attention"]
