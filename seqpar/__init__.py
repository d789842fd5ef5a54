"""Exact sequence-parallel attention for diffusion transformers."""

from seqpar_kernels import patterns

from .mesh import Mesh, init
from .models import Cut, Join, Keys, Plan, parallelize
from .schedulers import attention

__all__ = ["Cut", "Join", "Keys", "Mesh", "Plan", "attention", "init", "parallelize", "patterns"]
