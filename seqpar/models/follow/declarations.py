"""`seqpar.register_tokenwise`, and the wrappers through which a declared module or function is given shards."""

import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from seqpar_kernels.contract import describe_value
from seqpar_kernels.errors import UsageError

from ... import torch_private
from ..scope import current_scope
from ..sharded.tensor import split_of
from . import layers, tokenwise
from .follower import FollowScope
from .tokenwise import Claim

Declared = TypeVar("Declared")

functions: dict[Callable[..., Any], Callable[..., Any]] = {}
"""The wrapper of each declared function. A followed call rebinds the function's names to it."""


def register_tokenwise(operator: Declared) -> Declared:
    """Declare that some code treats tokens independently, and return it, so that this also works as a decorator.

    It may be a custom operator, a subclass of `autograd.Function`, a module's class or a Python function. A followed
    model then gives it shards, and the matching part of any other tensor that has a row for each token. The first call
    with each set of shapes is compared with a call on the tokens of all ranks, and raises ValueError if it differs.
    """
    return declare(operator, by_user=True)


def declare(operator: Any, by_user: bool) -> Any:
    """A declaration that fails its check raises if it was made `by_user`. One of our own gathers instead."""
    if isinstance(operator, type) and issubclass(operator, torch.autograd.Function):
        tokenwise.registered.add(operator)
    elif isinstance(operator, torch.library.CustomOpDef) or torch_private.is_custom_op(operator):
        tokenwise.registered.add(torch_private.operator_name(operator))
    elif isinstance(operator, type) and issubclass(operator, nn.Module):
        if not hasattr(operator.forward, "seqpar_original"):
            operator.forward = _wrapped(operator.forward, Claim(operator, by_user))  # type: ignore[method-assign]
    elif isinstance(operator, types.FunctionType):
        function = getattr(operator, "seqpar_original", operator)
        return functions.setdefault(function, _wrapped(function, Claim(function, by_user)))
    else:
        raise UsageError(
            "register_tokenwise takes a custom operator, such as torch.ops.namespace.name, a subclass of "
            f"torch.autograd.Function, a module's class or a Python function; got {describe_value(operator)}"
        )
    return operator


def _wrapped(function: Callable[..., Any], claim: Claim) -> Callable[..., Any]:
    """Outside a followed call, and in compiled code, the wrapper only calls the function."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        scope = None if torch.compiler.is_compiling() else current_scope()
        if not isinstance(scope, FollowScope) or scope.paused or scope.busy or _must_be_followed(claim, args):
            return function(*args, **kwargs)
        if len(args) == 2 and _is_linear_layer(args[0]) and isinstance(args[1], Tensor) and args[1].ndim > 1:
            return _run_linear_layer(scope, claim, function, args[0], args[1], kwargs)
        return scope.run_tokenwise(claim, function, args, kwargs)

    wrapper.seqpar_original = function  # type: ignore[attr-defined]
    return wrapper


def _must_be_followed(claim: Claim, args: tuple[Any, ...]) -> bool:
    """On plain shards, a trained weight would get only this rank's part of its gradient, and a hook a part of a tensor.

    A function may reach any weight, so it is followed whenever gradients are on.
    """
    if not isinstance(claim.key, type):
        return torch.is_grad_enabled()
    is_trained = torch.is_grad_enabled() and any(x.requires_grad for x in args[0].parameters())
    return is_trained or any(any(torch_private.hooks_of(x)) for x in args[0].modules() if x is not args[0])


def _is_linear_layer(module: Any) -> bool:
    return isinstance(module, nn.Module) and getattr(getattr(module, "weight", None), "ndim", None) == 2


def _run_linear_layer(
    scope: FollowScope, claim: Claim, forward: Callable[..., Any], layer: nn.Module, x: Tensor, kwargs: dict[str, Any]
) -> Any:
    """As at any linear layer, sharding may start here, and the tokens may span several dimensions."""
    if x.is_floating_point():  # an embedding has a matrix too
        x = scope.while_paused(layers.rows_on_shards, (x, scope.split_policy), {})
    split = split_of(x)
    if split is None or split.stop in (split.start + 1, x.ndim):
        return scope.run_tokenwise(claim, forward, (layer, x), kwargs)
    result = scope.run_tokenwise(claim, forward, (layer, x.flatten(split.start, split.stop - 1)), kwargs)
    return result.unflatten(split.start, x.shape[split.start : split.stop])
