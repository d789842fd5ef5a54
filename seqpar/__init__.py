"""Exact sequence-parallel attention for diffusion transformers."""

import importlib
from typing import TYPE_CHECKING, Any

from seqpar_kernels import patterns

from .mesh import Mesh, init
from .models import Cut, Join, Keys, Plan, handle_of, parallelize
from .models.follow.caches import shard_cache
from .models.follow.declarations import register_tokenwise
from .models.follow.mesh_shim import attention
from .wan import extension as _wan_extension  # noqa: F401 (registers itself with `parallelize`)
from .wan.sparse import Sparse

if TYPE_CHECKING:
    from .generate.generator import Generator
    from .generate.results import Cancelled

# The application's names are imported at first use, so that a trainer or a plug-in loads only the library.
_OF_THE_APPLICATION = {"Generator": ".generate.generator", "Cancelled": ".generate.results"}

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
    "handle_of",
    "init",
    "parallelize",
    "patterns",
    "register_tokenwise",
    "shard_cache",
]


def __getattr__(name: str) -> Any:
    if name not in _OF_THE_APPLICATION:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_OF_THE_APPLICATION[name], __name__), name)


def __dir__() -> list[str]:
    return [*globals(), *_OF_THE_APPLICATION]
