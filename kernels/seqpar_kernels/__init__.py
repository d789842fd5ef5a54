"""Attention on one device. Every backend returns `(out, lse)`, so results over different keys merge exactly."""

from . import patterns
from .api import attention
from .backend import Capabilities
from .kvcache import attention_with_kvcache
from .merging import merge
from .selection import explain, register_backend

__all__ = ["Capabilities", "attention", "attention_with_kvcache", "explain", "merge", "patterns", "register_backend"]
