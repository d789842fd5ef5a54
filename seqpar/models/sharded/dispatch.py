"""Run a torch operator on sharded tensors: on the local shards if a rule allows it, and else on full tensors."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from seqpar_kernels.errors import UsageError

from ... import torch_private
from ..scope import is_followed
from . import rewrites, shard_ops, views
from .propagation import USE_FULL, USE_LOCAL, LocalCall, Operand, Reshard, propagate_sharding
from .rules import rule_for
from .spec import TensorMeta, make_spec
from .tensor import ShardedTensor, apply_deferred_views, full_base, full_tensor, redistribute, split_of

aten = torch.ops.aten

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Runner = Callable[[Args, Kwargs, list[Any]], Any]
"""Called with an operation's arguments, and the tensors among them in order."""

_runners: dict[tuple[Any, ...], Runner] = {}
_MAX_RUNNERS = 2**14
_LISTS = frozenset((list, tuple, torch.Size))
_SHAPE_INDEPENDENT = frozenset((float, complex, torch.Generator))  # their values do not affect any shape

run_declared_operator: Callable[[Any, Args, Kwargs], Any] = lambda *_: NotImplemented  # noqa: E731
"""Runs a token-wise custom operator on shards, or returns NotImplemented. It is set by `follow/tokenwise.py`."""


@torch_private.eager
def run(func: Any, types: tuple[type, ...], args: Args, kwargs: Kwargs) -> Any:
    """This is `ShardedTensor.__torch_dispatch__`."""
    if len(types) > 1 and any(
        kind is not ShardedTensor and not torch_private.is_tracing_subclass(kind) for kind in types
    ):
        return NotImplemented  # let the other subclass, such as a quantised weight, go first
    if torch_private.is_tracing():
        args, kwargs = torch_private.pytree.tree_map_only(torch.SymInt, int, (args, kwargs))
        with torch_private.flagged_as_compiling():
            return _run(func, args, kwargs, TensorMeta.of)
    return _run(func, args, kwargs, _geometry)


ShardedTensor.dispatch = run


def _geometry(x: Tensor) -> Any:
    return x.shape, x.stride(), x.dtype


def _run(func: Any, args: Args, kwargs: Kwargs, describe: Callable[[Tensor], Any]) -> Any:
    """Look up the cached runner for this operator and these shapes and splits, or make one, and call it."""
    key: list[Any] = [func, *kwargs]
    tensors: list[Any] = []
    exposed = False
    for value in (*args, *kwargs.values()):
        listed = type(value) in _LISTS
        for x in value if listed else (value,):
            kind = type(x)
            if kind is ShardedTensor:
                tensors.append(x)
                key.append(x.spec)
                exposed |= x.store.exposed is not None
            elif kind is int or not issubclass(kind, Tensor):
                key += kind, None if kind in _SHAPE_INDEPENDENT else x
            else:
                tensors.append(x)
                key.append(describe(x))
        key.append(listed)
    if exposed:
        plain = [
            x.materialize() if isinstance(x, ShardedTensor) and x.store.exposed is not None else x for x in tensors
        ]
        return _as_given(_call(func, args, kwargs, plain), plain, tensors)
    # If the model kept this tensor, and it is being used after the call, the result is plain. A cache stays split.
    may_gather = not is_followed() and not func.is_view and torch.Tag.inplace_view not in func.tags
    if may_gather and not all(x.spec.split.by_heads for x in tensors if isinstance(x, ShardedTensor)):
        return _run_gathered(func, args, kwargs, tensors)
    runner = _runners.get(signature := tuple(key))
    if runner is None:
        if len(_runners) > _MAX_RUNNERS:
            _runners.clear()
        with torch_private.outside_modes():
            runner = _runners[signature] = _runner(func, args, kwargs, tensors)
    return runner(args, kwargs, tensors)


def _runner(func: Any, args: Args, kwargs: Kwargs, tensors: list[Any]) -> Runner:
    """Decide how to run the operator, by trying it on meta tensors of the full shapes."""
    if torch_private.is_composite(func):  # in inference mode, composite operators arrive undecomposed
        return lambda args, kwargs, _: func.decompose(*args, **kwargs)
    if torch.Tag.inplace_view in func.tags:
        return functools.partial(_reshape_in_place, func)
    if func.namespace == "c10d" or func is aten.as_strided.default:  # these need the tensor's real storage
        return lambda args, kwargs, tensors: _call(func, args, kwargs, list(map(_materialize, tensors)))

    gathering = functools.partial(_run_gathered, func)
    metas = [
        x.spec.tensor_meta.to_meta_tensor() if isinstance(x, ShardedTensor) else TensorMeta.of(x).to_meta_tensor()
        for x in tensors
    ]
    meta_args, meta_kwargs = _replaced(args, kwargs, metas)
    arguments = _by_name(func, meta_args, meta_kwargs)
    rewrite = rewrites.find(func, arguments, tensors)
    is_view = func.is_view or func.overloadpacket in (
        aten._unsafe_view,
        aten.unsafe_split,
        aten.unsafe_split_with_sizes,
    )
    rule = None if rewrite or is_view else rule_for(func, arguments)
    if not (rewrite or is_view or rule):
        return functools.partial(_run_custom, func) if torch_private.is_custom_op(func) else gathering
    if rewrite:
        return lambda args, kwargs, _: rewrite(func, _by_name(func, args, kwargs))
    try:
        result = func(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    # Either the call is invalid, which torch reports best on full tensors, or the operator has no meta kernel.
    except Exception:
        return gathering
    results = list(result) if isinstance(result, list | tuple) else [result]
    if rule is None:
        steps = views.steps_of(func, meta_args, meta_kwargs, result)
        found = [views.view(step, tensors[0].spec, TensorMeta.of(x)) for step, x in zip(steps, results)]
        return functools.partial(_views, found, isinstance(result, Tensor))
    if any(x.shape != meta.shape for x, meta in zip(tensors, metas)):  # `out=` has been resized
        return gathering
    specs = [x.spec if isinstance(x, ShardedTensor) else None for x in tensors]
    names = list(_argument_of_each_tensor(func, args, kwargs))
    operands = [Operand(name, meta, spec, name in _written(func)) for name, meta, spec in zip(names, metas, specs)]
    local_call = propagate_sharding(rule, operands, results)
    return gathering if local_call is None else functools.partial(_run_on_shards, func, local_call, _name(func))


def _views(found: list[views.ViewResult], single: bool, args: Args, kwargs: Kwargs, tensors: list[Any]) -> Any:
    base = tensors[0]
    # a view is an inference tensor only if its base is
    if torch.is_inference_mode_enabled() and not base.is_inference():
        with torch.inference_mode(False):
            return _views(found, single, args, kwargs, tensors)
    results = [ShardedTensor(part(base.local), spec, base.store) for spec, part in found]
    return results[0] if single else results


def _run_on_shards(func: Any, local_call: LocalCall, name: str, args: Args, kwargs: Kwargs, tensors: list[Any]) -> Any:
    local = [x.local if how is USE_LOCAL else _prepared(x, how, name) for x, how in zip(tensors, local_call.inputs)]
    if local_call.sizes is not None and local_call.outputs[0] is not None:
        args, kwargs = (), _by_name(func, args, kwargs) | {local_call.sizes: local_call.outputs[0].local_shape}
    result = _call(func, args, kwargs, local)
    if _written(func):
        return _as_given(result, local, tensors)
    results: list[Any] = []
    for x, spec in zip((result,) if isinstance(result, Tensor) else result, local_call.outputs):
        if spec is not None and x is not None:
            if x.dtype is not spec.tensor_meta.dtype:  # the dtype of a norm's statistics depends on the device
                spec = make_spec(spec.tensor_meta._replace(dtype=x.dtype), spec.split)
            results.append(ShardedTensor(shard_ops.with_strides(x, spec.local_stride), spec))
        else:
            results.append(None if x is None else shard_ops.sum_over_ranks(x, local_call.split, name))
    return results[0] if isinstance(result, Tensor) else tuple(results)


def _prepared(x: Tensor, how: Reshard | str, reason: str) -> Tensor:
    if how is USE_FULL:
        return full_tensor(x, reason)
    assert isinstance(how, Reshard)
    split = split_of(x)
    fits = (x.ndim, x.shape[how.split.start : how.split.stop]) == (how.ndim, how.tokens)
    if split and fits and (split.stop == how.split.stop or split.by_heads != how.split.by_heads):
        return redistribute(x, how.split, reason).local  # type: ignore[attr-defined]
    x = full_tensor(x, reason)
    return shard_ops.local_shard(x if x.ndim == how.ndim else x[(None,) * (how.ndim - x.ndim)], how.split, how.tokens)


def _run_custom(func: Any, args: Args, kwargs: Kwargs, tensors: list[Any]) -> Any:
    result = run_declared_operator(func, args, kwargs)
    return _run_gathered(func, args, kwargs, tensors) if result is NotImplemented else result


def _run_gathered(func: Any, args: Args, kwargs: Kwargs, tensors: list[Any]) -> Any:
    """This fallback is always correct: gather, run as one device would, and reshard what was written to."""
    name, written = _name(func), _written(func)
    # An empty view has no values to gather, however large its base is.
    bases = {id(x): x for x in tensors if isinstance(x, ShardedTensor) and 0 not in x.spec.tensor_meta.shape}
    full_bases = {key: full_base(x, name) for key, x in bases.items()}
    plain = [
        apply_deferred_views(full_bases[id(x)], x.spec.deferred) if id(x) in bases else full_tensor(x, name)
        for x in tensors
    ]
    result = _call(func, args, kwargs, plain)
    for argument, x in zip(_argument_of_each_tensor(func, args, kwargs), tensors) if written else ():
        if argument in written and id(x) in bases:
            x.local.copy_(shard_ops.local_shard(full_bases[id(x)], x.spec.split))
    return _as_given(result, plain, tensors) if written else result


def _reshape_in_place(func: Any, args: Args, kwargs: Kwargs, tensors: list[Any]) -> Any:
    """Run an operator that changes a tensor's shape in place, such as `unsqueeze_` or `transpose_`."""
    x, name = args[0], _name(func)
    if name == "resize_" and tuple(args[1]) == x.shape:
        return x
    if name not in ("unsqueeze_", "squeeze_", "transpose_", "t_", "detach_"):
        raise UsageError(f"{name} changes the storage of a tensor that is spread over the ranks")
    view = getattr(aten, name[:-1])(*args, **kwargs)
    torch_private.set_shape_and_strides(x, *view.spec.tensor_meta[:3])
    x.local, x.spec = view.local, view.spec
    return x


def _materialize(x: Tensor) -> Tensor:
    return x.materialize() if isinstance(x, ShardedTensor) else x


def _call(func: Any, args: Args, kwargs: Kwargs, tensors: list[Tensor]) -> Any:
    args, kwargs = _replaced(args, kwargs, tensors)
    return func(*args, **kwargs)


def _replaced(args: Args, kwargs: Kwargs, tensors: list[Tensor]) -> tuple[Args, Kwargs]:
    """Return the arguments with their tensors replaced, in order, by `tensors`."""
    supply = iter(tensors)

    def replace(value: Any) -> Any:
        if type(value) in _LISTS:
            return [next(supply) if isinstance(x, Tensor) else x for x in value]
        return next(supply) if isinstance(value, Tensor) else value

    return tuple(map(replace, args)), kwargs and {name: replace(x) for name, x in kwargs.items()}


def _as_given(result: Any, used: list[Tensor], given: list[Tensor]) -> Any:
    """An in-place operator returns its argument, so map each `used` tensor in `result` back to the one that was
    `given`.
    """
    if isinstance(result, tuple):
        return tuple(_as_given(x, used, given) for x in result)
    return next((original for x, original in zip(used, given) if x is result), result)


def _by_name(func: Any, args: Args, kwargs: Kwargs) -> Kwargs:
    schema = torch_private.arguments_of(func)
    given = dict(zip((x.name for x in schema), args)) | kwargs
    return {x.name: given.get(x.name, x.default_value) for x in schema}


def _argument_of_each_tensor(func: Any, args: Args, kwargs: Kwargs) -> Iterator[str]:
    for name, value in (*zip((x.name for x in torch_private.arguments_of(func)), args), *kwargs.items()):
        yield from (name for x in (value if isinstance(value, list | tuple) else (value,)) if isinstance(x, Tensor))


@functools.cache
def _written(func: Any) -> frozenset[str]:
    """Return the names of the arguments that the operator writes to."""
    return frozenset(x.name for x in torch_private.arguments_of(func) if x.alias_info and x.alias_info.is_write)


def _name(func: Any) -> str:
    return str(func.name().partition(".")[0].removeprefix("aten::"))
