"""Run code on shards if it is declared to treat tokens independently, having checked that once for each shape."""

import contextlib
import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seqpar_kernels.contract import needs_grad
from seqpar_kernels.errors import UsageError

from ... import shards, torch_private
from ...comm import Comm
from ...comm.agreement import all_gather_json
from ...torch_private import pytree
from ...torch_private.selective import hidden_from_policy
from ..sharded import differentiable, dispatch, shard_ops, tensor
from ..sharded.spec import TokenSplit, even_runs
from ..sharded.tensor import split_of

Call = Callable[[list[Tensor]], Any]
"""Calls the operator with these in place of the tensors among its arguments."""
Dims = tuple[int | None, ...]
"""The token dimension of each tensor argument, if it has one."""

_MAX_GUESSES = 16
_CHECKING = "the first call of a token-wise operator"
_REFUSES_SHAPES = (RuntimeError, ValueError, IndexError, AssertionError)
# A long sequence is first checked on so many tokens of each rank, since all of them may not fit one GPU. Few other
# dimensions are a multiple of this prime.
_SAMPLE_TOKENS = 37
_LONG_SHARD = 512

_KITCHEN_ROPES = itertools.product(("apply", "rms"), ("", "_split_half"), ("", "1"), ("", "_"))
_BUILT_IN = {
    *(f"comfy_kitchen.{kind}_rope{half}{one}{in_place}" for kind, half, one, in_place in _KITCHEN_ROPES),
    *(f"comfy_kitchen.{name}" for name in ("adaln", "rms_adaln", "int8_linear", "quantize_fp8", "dequantize_fp8")),
}
registered: set[object] = set()
"""The names of custom operators, and the classes of autograd functions, that the user has declared."""


class _Layout(NamedTuple):
    """Where the tokens are in a call that has been checked."""

    inputs: Dims
    outputs: list[int]


class Claim(NamedTuple):
    """Some code that is said to be token-wise."""

    key: object  # an operator's name, a class or a function
    by_user: bool  # a user's claim raises if it turns out false, and one of ours then gathers
    last_may_be_tokens: bool = True  # whether a tensor's last dimension may hold them


# For each group, by the call's signature. None means that such a call must gather.
_checked: "weakref.WeakKeyDictionary[Comm, dict[tuple[Any, ...], _Layout | None]]" = weakref.WeakKeyDictionary()


def run_on_shards(
    key: object,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    context: contextlib.AbstractContextManager[None] | None = None,
) -> Any:
    """Like `run_claimed`, for a custom operator by its name or an autograd function by its class, if it is declared."""
    if key not in registered and key not in _BUILT_IN:
        return NotImplemented
    return run_claimed(Claim(key, key in registered), function, args, kwargs, context)


def run_library_function(cls: type, apply: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Like `run_claimed`, for a library's function whose tensors all have their features in the last dimension."""
    return run_claimed(Claim(cls, cls in registered, last_may_be_tokens=False), apply, args, {})


def _run_dispatched(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For an operator that no function mode has seen, since it is called from a quantised weight's own dispatch."""
    if torch_private.is_tracing() or needs_grad(*(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))):
        return NotImplemented
    return run_on_shards(torch_private.operator_name(operator), operator, args, kwargs)


dispatch.run_declared_operator = _run_dispatched


def run_claimed(
    claim: Claim,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    context: contextlib.AbstractContextManager[None] | None = None,
) -> Any:
    """Call `function` on this rank's tokens, or return NotImplemented if this call must gather.

    `context` is entered for the call itself, and not for the calls that check it.
    """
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

    comm = Comm.find(split.comm)
    described = ((x.shape, x.dtype, split_of(x), needs_grad(x)) for x in tensors)
    modules = (weakref.ref(x) for x in values if isinstance(x, nn.Module))
    signature = claim.key, *described, *modules, *(x for x in values if isinstance(x, int | str | None))
    checked = _checked.setdefault(comm, {})
    if signature not in checked:
        checked[signature] = _check(claim, call, tensors, lead, needs_grad(*tensors))
    if (layout := checked[signature]) is None:
        return NotImplemented

    local = [
        shards.replicated(differentiable.full_tensor(x, "a token-wise operator"), comm)
        if dim is None
        else _to_local(x, split.with_start_dim(dim))
        for x, dim in zip(tensors, layout.inputs)
    ]
    with context or contextlib.nullcontext():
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


def _token_dims(claim: Claim, x: Tensor, lead: Any) -> list[int]:
    """Return the dimensions of `x` that may hold the tokens. Those that line up with the tokens of `lead` are first."""
    start = lead.spec.split.start
    if (own := split_of(x)) is not None and own.stop == own.start + 1 and x.shape[own.start] == lead.shape[start]:
        dims = [own.start]
    else:
        dims = [dim for dim, n in enumerate(x.shape) if n == lead.shape[start]]
    dims.sort(key=lambda dim: (dim - x.ndim != start - lead.ndim, dim != start))
    return [dim for dim in dims if claim.last_may_be_tokens or dim < x.ndim - 1]


class _Differs(Exception):
    """No way to shard the arguments gave the result of the full tensors. It is raised on every rank."""


@hidden_from_policy
@torch.no_grad()
def _check(claim: Claim, call: Call, tensors: list[Tensor], lead: Any, trains: bool) -> _Layout | None:
    """Find the way to shard the arguments that gives the result of the full tensors, or raise on every rank."""
    choices = [[*_token_dims(claim, x, lead), *([] if x is lead else [None])] for x in tensors]
    guesses = list(itertools.islice(itertools.product(*choices), _MAX_GUESSES))
    split = lead.spec.split
    # A write reaches a tensor only through its own shard, where autograd does not see it.
    splits = (split_of(x) for x in tensors)
    writable = [not trains and own is not None and own.with_start_dim(split.start) == split for own in splits]
    compare = _compare_on_a_sample if min(split.lengths()) > _LONG_SHARD else _compare
    with contextlib.suppress(_Differs):
        return compare(claim, call, tensors, lead, guesses, writable)
    if not claim.by_user:  # some of a library's operators accept tables that are longer than the sequence
        return None
    name = getattr(claim.key, "__name__", str(claim.key))
    raise UsageError(
        f"{name} is registered as token-wise, but its result on a shard of the tokens differs from its result on all "
        "of them. Do not pass it to register_tokenwise, and it gets full tensors"
    )


def _compare_on_a_sample(
    claim: Claim, call: Call, tensors: list[Tensor], lead: Any, guesses: list[Dims], writable: list[bool]
) -> _Layout | None:
    """Like `_compare`, on a few tokens of each rank.

    It falls back on all the tokens if the code refuses the sample's shapes, and before it calls a user's claim false.
    """
    split = lead.spec.split
    differs = False
    for inputs in guesses:
        sample = [x if dim is None else _first_tokens(x, split.with_start_dim(dim)) for x, dim in zip(tensors, inputs)]
        sample_lead = next(small for small, x in zip(sample, tensors) if x is lead)
        try:
            return _compare(claim, call, sample, sample_lead, [inputs], writable)
        except _Differs:
            differs = True
        except torch.OutOfMemoryError:
            raise
        except _REFUSES_SHAPES:  # every rank has made the same call
            continue
    if differs and not claim.by_user:
        raise _Differs
    return _compare(claim, call, tensors, lead, guesses, writable)


def _first_tokens(x: Tensor, split: TokenSplit) -> Tensor:
    """Return a short sequence, which has the first few tokens of each rank."""
    ranks = Comm.find(split.comm).size
    local = _to_local(x, split).narrow(split.start, 0, _SAMPLE_TOKENS).clone()
    shape = (*x.shape[: split.start], ranks * _SAMPLE_TOKENS, *x.shape[split.stop :])
    return tensor.from_local(local, shape, split._replace(runs=even_runs(ranks * _SAMPLE_TOKENS, ranks)))


def _compare(
    claim: Claim, call: Call, tensors: list[Tensor], lead: Any, guesses: list[Dims], writable: list[bool]
) -> _Layout | None:
    """Return the first guess that holds, or None if no result of this call could be sharded."""
    split = lead.spec.split
    full = [tensor.full_tensor(x, _CHECKING) for x in tensors]
    after = [x.clone() for x in full]
    expected = [x for x in pytree.tree_leaves(call(after)) if isinstance(x, Tensor)]
    written = [index for index, (x, y) in enumerate(zip(full, after)) if not _is_close(x, y, exactly=True)]
    places = [_token_dims(claim, x, lead) for x in expected]
    if not (all(places) and all(writable[index] for index in written) and (expected or written)):
        return None
    outputs = [dims[0] for dims in places]
    for inputs in guesses:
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
        except _REFUSES_SHAPES:
            same = False
        if all(all_gather_json(Comm.find(split.comm), same)):
            return _Layout(inputs, outputs)
    raise _Differs


def _is_close(found: Tensor, expected: Tensor, exactly: bool = False) -> bool:
    """Allow for the rounding of a kernel that sums in another order at another shape."""
    if found.shape != expected.shape:
        return False
    if not (expected.is_floating_point() or expected.is_complex()):
        return torch.equal(found, expected)
    is_code = expected.itemsize == 1  # in fp8, the rounding is the result, and its steps would hide a wrong one
    tolerance = 0.0 if exactly or is_code else max(torch.finfo(expected.dtype).eps, 1e-5)
    found, expected = (x.to(torch.complex64 if x.is_complex() else torch.float32) for x in (found, expected))
    error = (found - expected).nan_to_num(0.0).norm() if torch.equal(found.isnan(), expected.isnan()) else torch.inf
    return bool(error <= tolerance * expected.nan_to_num(0.0, 0.0, 0.0).norm())
