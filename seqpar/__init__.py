"""Exact sequence-parallel attention for diffusion transformers."""

from seqpar_kernels import patterns

from .families.wan import extension as _wan_extension  # noqa: F401 (registers itself with `parallelize`)
from .families.wan.sparse import Sparse
from .generate.generator import Generator
from .generate.results import Cancelled
from .mesh import Mesh, init
from .models import Cut, Join, Keys, Plan, parallelize
from .models.follow.caches import shard_cache
from .models.follow.mesh_shim import attention
from .models.follow.tokenwise import register_tokenwise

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
    "register_tokenwise",
    "shard_cache",
]
