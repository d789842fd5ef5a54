"""Run custom operators and autograd functions on shards, if they have been declared to treat tokens independently."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from seqpar_kernels.contract import describe_value, needs_grad
from seqpar_kernels.errors import UsageError

from ... import shards, torch_private
from ...comm import Comm
from ...comm.agreement import all_gather_json
from ...torch_private import pytree
from ...torch_private.selective import hidden_from_policy
from ..sharded import differentiable, shard_ops, tensor
from ..sharded.spec import TokenSplit
from ..sharded.tensor import split_of

Operator = TypeVar("Operator")
Call = Callable[[list[Tensor]], Any]
"""Calls the operator with these in place of the tensors among its arguments."""

_MAX_GUESSES = 16
_CHECKING = "the first call of a token-wise operator"

_KITCHEN_ROPES = itertools.product(("apply", "rms"), ("", "_split_half"), ("", "1"), ("", "_"))
_BUILT_IN = {
    *(f"comfy_kitchen.{kind}_rope{half}{one}{in_place}" for kind, half, one, in_place in _KITCHEN_ROPES),
    "comfy_kitchen.adaln",
    "comfy_kitchen.rms_adaln",
}
_registered: set[object] = set()


class _Layout(NamedTuple):
    """Where the tokens are in a call that has been checked."""

    inputs: tuple[int | None, ...]  # the token dimension of each tensor argument, if it has one
    outputs: list[int]


_checked: dict[tuple[Any, ...], _Layout | None] = {}  # None means that such a call must gather


def register_tokenwise(operator: Operator) -> Operator:
    """Declare that a custom operator or an `autograd.Function` treats tokens independently, and return it.

    A followed model then gives it shards, and the matching part of any other tensor that has a row for each token. The
    first call with each set of shapes is compared with a call on the full tensors, and raises ValueError if it differs.
    """
    if isinstance(operator, type) and issubclass(operator, torch.autograd.Function):
        _registered.add(operator)
    elif isinstance(operator, torch.library.CustomOpDef) or torch_private.is_custom_op(operator):
        _registered.add(torch_private.operator_name(operator))
    else:
        raise UsageError(
            "register_tokenwise takes a custom operator, such as torch.ops.namespace.name, or a subclass of "
            f"torch.autograd.Function; got {describe_value(operator)}"
        )
    return operator


def run_on_shards(
    key: object,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    context: contextlib.AbstractContextManager[None] | None = None,
) -> Any:
    """Call `function` on this rank's tokens, or return NotImplemented if this call must gather.

    `key` is the operator's name, or the autograd function's class. `context` is entered for the call itself, and not
    for the calls that check it.
    """
    if key not in _registered and key not in _BUILT_IN:
        return NotImplemented
    return _run(key, function, args, kwargs, context or contextlib.nullcontext(), last_may_be_tokens=True)


def run_library_function(cls: type, apply: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Like `run_on_shards`, for a library's function whose tensors all have their features in the last dimension."""
    return _run(cls, apply, args, {}, contextlib.nullcontext(), last_may_be_tokens=False)


def _run(
    key: object,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    context: contextlib.AbstractContextManager[None],
    last_may_be_tokens: bool,
) -> Any:
    values, structure = pytree.tree_flatten((args, kwargs))
    tensors = [x for x in values if isinstance(x, Tensor)]
    lead = max((x for x in tensors if split_of(x) and not tensor.is_split_by_heads(x)), key=Tensor.numel, default=None)
    split = None if lead is None else split_of(lead)
    if lead is None or split is None or split.stop != split.start + 1 or not min(split.lengths()):
        return NotImplemented

    def call(given: list[Tensor]) -> Any:
        supply = iter(given)
        args, kwargs = pytree.tree_unflatten([next(supply) if isinstance(x, Tensor) else x for x in values], structure)
        return function(*args, **kwargs)

    described = ((x.shape, x.dtype, split_of(x), needs_grad(x)) for x in tensors)
    signature = key, *described, *(x for x in values if isinstance(x, int | str | None))
    if signature not in _checked:
        _checked[signature] = _check(key, call, tensors, lead, split, needs_grad(*tensors), last_may_be_tokens)
    if (layout := _checked[signature]) is None:
        return NotImplemented

    comm = Comm.find(split.comm)
    local = [
        shards.replicated(differentiable.full_tensor(x, "a token-wise operator"), comm)
        if dim is None
        else _to_local(x, split.with_start_dim(dim))
        for x, dim in zip(tensors, layout.inputs)
    ]
    with context:
        result = call(local)
    dims, tokens = iter(layout.outputs), lead.shape[split.start]

    def sharded(x: Tensor) -> Tensor:
        dim = next(dims)
        return differentiable.from_local(x, (*x.shape[:dim], tokens, *x.shape[dim + 1 :]), split.with_start_dim(dim))

    return pytree.tree_map_only(Tensor, sharded, result)


def _to_local(x: Tensor, split: TokenSplit) -> Tensor:
    """A kernel may rely on a tensor being contiguous, which a slice of it need not be."""
    local = differentiable.to_local(x, split, "a token-wise operator")
    return local.contiguous() if split_of(x) is None and x.is_contiguous() else local


def _token_dims(x: Tensor, lead: Tensor, split: TokenSplit) -> list[int]:
    """Return the dimensions of `x` that may hold the tokens. Those that line up with the tokens of `lead` are first."""
    if (own := split_of(x)) is not None and own.stop == own.start + 1 and x.shape[own.start] == lead.shape[split.start]:
        return [own.start]
    dims = [dim for dim, n in enumerate(x.shape) if n == lead.shape[split.start]]
    return sorted(dims, key=lambda dim: (dim - x.ndim != split.start - lead.ndim, dim != split.start))


@hidden_from_policy
@torch.no_grad()
def _check(
    key: object,
    call: Call,
    tensors: list[Tensor],
    lead: Tensor,
    split: TokenSplit,
    trains: bool,
    last_may_be_tokens: bool,
) -> _Layout | None:
    """Find the way to shard the arguments that gives the result of the full tensors, or raise on every rank."""

    def token_dims(x: Tensor) -> list[int]:
        return [dim for dim in _token_dims(x, lead, split) if last_may_be_tokens or dim < x.ndim - 1]

    full = [tensor.full_tensor(x, _CHECKING) for x in tensors]
    after = [x.clone() for x in full]
    expected = [x for x in pytree.tree_leaves(call(after)) if isinstance(x, Tensor)]
    written = [index for index, (x, y) in enumerate(zip(full, after)) if not _is_close(x, y, exactly=True)]
    places = [token_dims(x) for x in expected]
    # A write reaches a tensor only through its own shard, where autograd does not see it.
    if not all(places) or (written and trains) or not (expected or written):
        return None
    if any((own := split_of(tensors[index])) is None or own.with_start_dim(split.start) != split for index in written):
        return None
    outputs = [dims[0] for dims in places]
    choices = [[*token_dims(x), *([] if x is lead else [None])] for x in tensors]
    for inputs in itertools.islice(itertools.product(*choices), _MAX_GUESSES):
        local = [
            (x if dim is None else shard_ops.local_shard(x, split.with_start_dim(dim))).clone()
            for x, dim in zip(full, inputs)
        ]
        wanted = [*zip(expected, outputs), *((after[index], inputs[index]) for index in written)]
        try:
            found = [x for x in pytree.tree_leaves(call(local)) if isinstance(x, Tensor)] + [local[i] for i in written]
            same = len(found) == len(wanted) and all(
                dim is not None and _is_close(x, shard_ops.local_shard(y, split.with_start_dim(dim)))
                for x, (y, dim) in zip(found, wanted)
            )
        except (RuntimeError, ValueError, IndexError, AssertionError):  # it has refused these shapes
            same = False
        if all(all_gather_json(Comm.find(split.comm), same)):
            return _Layout(inputs, outputs)
    if key not in _registered:  # the user has claimed nothing, and some accept tables that are longer than the sequence
        return None
    name = getattr(key, "__name__", str(key))
    raise UsageError(
        f"{name} is registered as token-wise, but its result on a shard of the tokens differs from its result on all "
        "of them. Do not pass it to register_tokenwise, and it gets full tensors"
    )


def _is_close(found: Tensor, expected: Tensor, exactly: bool = False) -> bool:
    """Allow for the rounding of a kernel that sums in another order at another shape."""
    if found.shape != expected.shape:
        return False
    if not (expected.is_floating_point() or expected.is_complex()):
        return torch.equal(found, expected)
    tolerance = 0.0 if exactly else max(torch.finfo(expected.dtype).eps, 1e-5)
    found, expected = (x.to(torch.complex64 if x.is_complex() else torch.float32) for x in (found, expected))
    error = (found - expected).nan_to_num(0.0).norm() if torch.equal(found.isnan(), expected.isnan()) else torch.inf
    return bool(error <= tolerance * expected.nan_to_num(0.0, 0.0, 0.0).norm())
