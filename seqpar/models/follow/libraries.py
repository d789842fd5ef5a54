"""The autograd functions of flash-attn and Liger that treat tokens independently, and so can be given shards.

They are known by name, so that nothing is imported. Each is still compared once with its result on full tensors.
"""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..sharded.tensor import ShardedTensor, split_of
from . import tokenwise

# Liger has several classes for each of these, one for each of its backends.
_LIGER = ("RMSNorm", "LayerNorm", "PolyNorm", "DyT", "SiLUMul", "SwiGLU", "GELUMul", "GeGLU")
_ROTARY = ("ApplyRotaryEmb", "ApplyRotaryEmbQKV_", "ApplyRotaryEmbKV_")  # a name that ends in _ writes in place
_ROTARY_TABLES = ("cos", "sin", "cos_k", "sin_k")


def run_on_shards(cls: type, apply: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Run such a function on this rank's tokens, or return NotImplemented if this call must gather."""
    if cls.__module__.startswith("liger_kernel.") and any(kind in cls.__name__ for kind in _LIGER):
        return tokenwise.run_library_function(cls, apply, args)
    if cls.__module__.startswith("flash_attn.") and cls.__name__ in _ROTARY:
        return _rotate(cls, apply, args)
    return NotImplemented


def _rotate(cls: Any, apply: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Cut the tables to one row for each token, so that they can be sharded together with the tokens."""
    names = list(inspect.signature(cls.forward).parameters)[1:]
    x, given = args[0], dict(zip(names, args))
    offset = given.get("seqlen_offsets", 0)
    by_position = isinstance(offset, int) and given.get("cu_seqlens") is None
    if not (by_position and isinstance(x, ShardedTensor) and split_of(x) and len(given) == len(args)):
        return NotImplemented
    for name in _ROTARY_TABLES:
        if isinstance(table := given.get(name), Tensor):
            if len(table) < offset + x.shape[1]:
                return NotImplemented  # flash-attn refuses this in its own words
            given[name] = table[offset : offset + x.shape[1]]
    if offset:
        given["seqlen_offsets"] = 0
    if not (given.get("inplace") or cls.__name__.endswith("_")):
        return tokenwise.run_library_function(cls, apply, tuple(given.values()))

    result = tokenwise.run_library_function(cls, lambda x, *rest: apply(x.clone(), *rest), tuple(given.values()))
    if result is not NotImplemented:
        x.local.copy_(result.local)  # like the kernel's own write, this is not seen by autograd
    return result
