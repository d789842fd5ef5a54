"""Views of sharded tensors.

A view uses the local shard if a `TokenSplit` can describe it, and is deferred otherwise.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ...comm import Comm
from .spec import (
    DeferredView,
    ShardSpec,
    TensorMeta,
    TokenSplit,
    ViewOp,
    make_spec,
    reshape_split,
    slice_runs,
    tokens_on_rank,
)

aten = torch.ops.aten

ViewResult = tuple[ShardSpec, Any]
"""The view's spec, and a function that makes its local shard from that of its base."""

_RESHAPES = {"view", "_unsafe_view", "squeeze", "unsqueeze", "_reshape_alias"}
_PERMUTES = {"permute", "transpose", "t"}
_LAST_DIMENSION = {"view_as_real", "view_as_complex", "view"}  # `view` to another dtype


def view(step: ViewOp, spec: ShardSpec, tensor_meta: TensorMeta) -> ViewResult:
    """Work out the view that `step` makes of a tensor with this spec. `tensor_meta` describes the result."""
    if spec.deferred is not None:
        return make_spec(
            tensor_meta, spec.split, DeferredView(spec.deferred.base, (*spec.deferred.steps, step))
        ), aten.alias
    found = _described(step, spec, tensor_meta) if all(tensor_meta.shape) else None
    if found is not None:
        return found
    # narrow first, so that only the selected token is ever gathered
    if step.name == "select" and all(tensor_meta.shape):
        dim, index = _dim(step.args[0], spec), step.args[1] % spec.tensor_meta.shape[step.args[0]]
        narrow = ViewOp("slice", "Tensor", (dim, index, index + 1), (), None)
        if (found := _described(narrow, spec, TensorMeta.of(narrow(spec.tensor_meta.to_meta_tensor())))) is not None:
            first = ViewOp("select", "int", (dim, 0), (), None)
            return make_spec(tensor_meta, found[0].split, DeferredView(found[0].tensor_meta, (first,))), found[1]
    return make_spec(tensor_meta, spec.split, DeferredView(spec.tensor_meta, (step,))), aten.alias


def _described(step: ViewOp, spec: ShardSpec, tensor_meta: TensorMeta) -> ViewResult | None:
    """Return the view if a `TokenSplit` can describe it, and None otherwise."""
    split, old, new = spec.split, spec.tensor_meta.shape, tensor_meta.shape
    if step.name in ("alias", "detach"):
        return make_spec(tensor_meta, split), aten.alias
    if step.name in _RESHAPES and step.overload != "dtype":
        return _reshaped(split, old, tensor_meta)
    if step.name in _LAST_DIMENSION:
        return (make_spec(tensor_meta, split), step) if split.stop < len(old) or old == new[: len(old)] else None
    if step.name in _PERMUTES:
        order = _order(step, len(old))
        moved = split.with_start_dim(order.index(split.start))
        together = order[moved.start : moved.stop] == list(range(split.start, split.stop))
        return (make_spec(tensor_meta, moved), step) if together else None
    if step.name == "expand":
        moved = split.with_start_dim(split.start + len(new) - len(old))
        if new[moved.start : moved.stop] != old[split.start : split.stop]:
            return None
        result = make_spec(tensor_meta, moved)
        return result, lambda x: x.expand(result.local_shape)
    if step.name in ("slice", "select"):
        dim = _dim(step.args[0] if step.args else 0, spec)
        if not split.start <= dim < split.stop:
            return make_spec(
                tensor_meta, split.with_start_dim(split.start - (step.name == "select" and dim < split.start))
            ), step
        return _some_tokens(step, spec, tensor_meta, dim)
    return None


def _reshaped(split: TokenSplit, old: tuple[int, ...], tensor_meta: TensorMeta) -> ViewResult | None:
    found = reshape_split(split, old, tensor_meta.shape)
    if found is None:
        return None
    result = make_spec(tensor_meta, found)
    return result, lambda x: x.view(result.local_shape)


def _some_tokens(step: ViewOp, spec: ShardSpec, tensor_meta: TensorMeta, dim: int) -> ViewResult | None:
    """Handle a slice or a select along one of the token dimensions."""
    split, shape = spec.split, spec.tensor_meta.shape
    if step.name == "select":
        kept = range(step.args[1] % shape[dim], step.args[1] % shape[dim] + 1)
    else:
        first, end, stride = (*step.args[1:], None, None, None)[:3]
        kept = range(shape[dim])[first:end:stride]
    if len(kept) == shape[dim] and step.name == "slice":
        return make_spec(tensor_meta, split), aten.alias
    if dim != split.start or (kept.step != 1 and len(kept) > 1):
        return None
    inner, rank = math.prod(shape[dim + 1 : split.stop]), Comm.find(split.comm).rank
    runs = slice_runs(split.runs, kept[0] * inner, (kept[-1] + 1) * inner)
    skipped, count = tokens_on_rank(slice_runs(split.runs, 0, kept[0] * inner), rank), tokens_on_rank(runs, rank)
    stop = split.stop - (step.name == "select")
    if stop == dim:
        return None
    result = make_spec(tensor_meta, TokenSplit(split.comm, dim, stop, runs, split.by_heads))
    return result, lambda x: x.narrow(dim, skipped, count).view(result.local_shape)


def _order(step: ViewOp, ndim: int) -> list[int]:
    if step.name == "permute":
        return [dim % ndim for dim in step.args[0]]
    order, (a, b) = list(range(ndim)), step.args or (0, -1)
    order[a], order[b] = order[b], order[a]
    return order


def _dim(dim: int, spec: ShardSpec) -> int:
    return dim % len(spec.tensor_meta.shape)


def steps_of(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> list[ViewOp]:
    """Return a `ViewOp` for each tensor in `result`, which the view operator `func` returned for these arguments."""
    name, overload = func.overloadpacket.__name__, func.__name__.partition(".")[2]
    rest, options = tuple(map(_frozen, args[1:])), tuple((key, _frozen(x)) for key, x in kwargs.items())
    if isinstance(result, Tensor):
        return [ViewOp(name, overload, rest, options, None)]
    if name == "unbind":
        return [ViewOp("select", "int", (args[1] if args[1:] else 0, i), (), None) for i in range(len(result))]
    if "split" not in name:
        return [ViewOp(name, overload, rest, options, item) for item in range(len(result))]
    dim, steps, first = args[2] if args[2:] else 0, [], 0
    for piece in result:
        steps.append(ViewOp("slice", "Tensor", (dim, first, first + piece.shape[dim]), (), None))
        first += piece.shape[dim]
    return steps


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
