"""Wrapping models: which tensors are token streams, and how their attention reaches the schedulers."""

from .api import parallelize
from .plan import Cut, Join, Keys, Plan
from .wan.sparse import Sparse

__all__ = ["Cut", "Join", "Keys", "Plan", "Sparse", "parallelize"]
