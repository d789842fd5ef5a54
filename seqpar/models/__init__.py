"""The model layer: `parallelize` keeps a model's tokens on shards, and sends its attention to the schedulers."""

from .api import parallelize
from .handle import handle_of
from .plan import Cut, Join, Keys, Plan

__all__ = ["Cut", "Join", "Keys", "Plan", "handle_of", "parallelize"]
