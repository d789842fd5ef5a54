"""Wrapping models: which tensors are token streams, and how their attention reaches the schedulers."""

from ..families.wan.sparse import Sparse
from .api import parallelize
from .plan import Cut, Join, Keys, Plan

__all__ = ["Cut", "Join", "Keys", "Plan", "Sparse", "parallelize"]
