"""Exact sequence-parallel attention for diffusion transformers."""

from seqpar_kernels import patterns

from .generate.generator import Generator
from .generate.results import Cancelled
from .mesh import Mesh, init
from .models import Cut, Join, Keys, Plan, Sparse, parallelize
from .schedulers import attention

__all__ = [
    "Cancelled",
    "Cut",
    "Generator",
    "Join",
    "Keys",
    "Mesh",
    "Plan",
    "Sparse",
    "attention",
    "init",
    "parallelize",
    "patterns",
]
