"""Exact sequence-parallel attention for diffusion transformers."""

from .mesh import Mesh, init
from .models import Cut, Join, Keys, Plan, parallelize
from .schedulers import attention

__all__ = ["Cut", "Join", "Keys", "Mesh", "Plan", "attention", "init", "parallelize"]
