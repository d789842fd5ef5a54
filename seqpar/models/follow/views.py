"""What a view of a sharded tensor is: a view of this rank's part if a split describes it, and deferred otherwise."""

import math
from typing import Any

import torch
from torch import Tensor

from ...comm import Comm
from .layout import Deferred, Form, Geometry, Split, Step, between, form_of, held, reshaped

aten = torch.ops.aten

View = tuple[Form, Any]
"""The view's form, and a function that gives its part from its base's."""

_RESHAPES = {"view", "_unsafe_view", "squeeze", "unsqueeze", "_reshape_alias"}
_PERMUTES = {"permute", "transpose", "t"}
_LAST_DIMENSION = {"view_as_real", "view_as_complex", "view"}  # `view` to another dtype


def view(step: Step, form: Form, geometry: Geometry) -> View:
    """`geometry` is that of the step's result."""
    if form.deferred is not None:
        return form_of(geometry, form.split, Deferred(form.deferred.base, (*form.deferred.steps, step))), aten.alias
    found = _described(step, form, geometry) if all(geometry.shape) else None
    if found is not None:
        return found
    if step.name == "select" and all(geometry.shape):  # only that token need ever be gathered
        dim, index = _dim(step.args[0], form), step.args[1] % form.geometry.shape[step.args[0]]
        narrow = Step("slice", "Tensor", (dim, index, index + 1), (), None)
        if (found := _described(narrow, form, Geometry.of(narrow(form.geometry.meta())))) is not None:
            first = Step("select", "int", (dim, 0), (), None)
            return form_of(geometry, found[0].split, Deferred(found[0].geometry, (first,))), found[1]
    return form_of(geometry, form.split, Deferred(form.geometry, (step,))), aten.alias


def _described(step: Step, form: Form, geometry: Geometry) -> View | None:
    split, old, new = form.split, form.geometry.shape, geometry.shape
    if step.name in ("alias", "detach"):
        return form_of(geometry, split), aten.alias
    if step.name in _RESHAPES and step.overload != "dtype":
        return _reshaped(split, old, geometry)
    if step.name in _LAST_DIMENSION:
        return (form_of(geometry, split), step) if split.stop < len(old) or old == new[: len(old)] else None
    if step.name in _PERMUTES:
        order = _order(step, len(old))
        moved = split.at(order.index(split.start))
        together = order[moved.start : moved.stop] == list(range(split.start, split.stop))
        return (form_of(geometry, moved), step) if together else None
    if step.name == "expand":
        moved = split.at(split.start + len(new) - len(old))
        if new[moved.start : moved.stop] != old[split.start : split.stop]:
            return None
        result = form_of(geometry, moved)
        return result, lambda x: x.expand(result.local_shape)
    if step.name in ("slice", "select"):
        dim = _dim(step.args[0] if step.args else 0, form)
        if not split.start <= dim < split.stop:
            return form_of(geometry, split.at(split.start - (step.name == "select" and dim < split.start))), step
        return _some_tokens(step, form, geometry, dim)
    return None


def _reshaped(split: Split, old: tuple[int, ...], geometry: Geometry) -> View | None:
    found = reshaped(split, old, geometry.shape)
    if found is None:
        return None
    result = form_of(geometry, found)
    return result, lambda x: x.view(result.local_shape)


def _some_tokens(step: Step, form: Form, geometry: Geometry, dim: int) -> View | None:
    split, shape = form.split, form.geometry.shape
    if step.name == "select":
        kept = range(step.args[1] % shape[dim], step.args[1] % shape[dim] + 1)
    else:
        first, end, stride = (*step.args[1:], None, None, None)[:3]
        kept = range(shape[dim])[first:end:stride]
    if len(kept) == shape[dim] and step.name == "slice":
        return form_of(geometry, split), aten.alias
    if dim != split.start or (kept.step != 1 and len(kept) > 1):
        return None
    inner, rank = math.prod(shape[dim + 1 : split.stop]), Comm.find(split.comm).rank
    runs = between(split.runs, kept[0] * inner, (kept[-1] + 1) * inner)
    skipped, count = held(between(split.runs, 0, kept[0] * inner), rank), held(runs, rank)
    stop = split.stop - (step.name == "select")
    if stop == dim:
        return None
    result = form_of(geometry, Split(split.comm, dim, stop, runs))
    return result, lambda x: x.narrow(dim, skipped, count).view(result.local_shape)


def _order(step: Step, ndim: int) -> list[int]:
    if step.name == "permute":
        return [dim % ndim for dim in step.args[0]]
    order, (a, b) = list(range(ndim)), step.args or (0, -1)
    order[a], order[b] = order[b], order[a]
    return order


def _dim(dim: int, form: Form) -> int:
    return dim % len(form.geometry.shape)


def steps_of(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> list[Step]:
    """One step for each tensor in `result`, which a view operation gave for `args`."""
    name, overload = func.overloadpacket.__name__, func.__name__.partition(".")[2]
    rest, options = tuple(map(_frozen, args[1:])), tuple((key, _frozen(x)) for key, x in kwargs.items())
    if isinstance(result, Tensor):
        return [Step(name, overload, rest, options, None)]
    if name == "unbind":
        return [Step("select", "int", (args[1] if args[1:] else 0, i), (), None) for i in range(len(result))]
    if "split" not in name:
        return [Step(name, overload, rest, options, item) for item in range(len(result))]
    dim, steps, first = args[2] if args[2:] else 0, [], 0
    for piece in result:
        steps.append(Step("slice", "Tensor", (dim, first, first + piece.shape[dim]), (), None))
        first += piece.shape[dim]
    return steps


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
