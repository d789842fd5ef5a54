"""Wrapping models: which tensors are token streams, and how their attention reaches the schedulers."""

from .api import parallelize
from .plan import Cut, Join, Keys, Plan

__all__ = ["Cut", "Join", "Keys", "Plan", "parallelize"]
