"""A plan bound to a model's modules: what happens around each module's call."""

import fnmatch
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from seqpar_kernels.errors import UsageError

from ..torch_private import allow_side_effects, eager
from .plan import Cut, Join, Keys, Plan
from .streams import Call, Visit

_WRAPPERS = ("_checkpoint_wrapped_module", "_orig_mod")


@dataclass
class Current:
    """The model call in progress, or being differentiated. Outside one, sites do nothing."""

    call: Call | None = None


@dataclass
class Site:
    current: Current
    arguments: list[tuple[int | None, Cut]] = field(default_factory=list)  # each with the argument's position
    outputs: list[Cut] = field(default_factory=list)
    joins: list[Join] = field(default_factory=list)
    keys: Keys | None = None
    ambient: bool = False  # with no plan, any module may attend

    def __call__(
        self, module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        call = self.current.call
        if call is None:
            return forward(*args, **kwargs)
        if not call.intercepting and (self.ambient or self.keys is not None):
            return self._again(call, module, forward, args, kwargs)
        if not call.sharded:
            return forward(*args, **kwargs)
        for position, rule in self.arguments:
            if rule.argument in kwargs:
                kwargs = {**kwargs, rule.argument: call.cut(kwargs[rule.argument], rule)}
            elif position is not None and position < len(args):
                args = (*args[:position], call.cut(args[position], rule), *args[position + 1 :])
        if self.keys is None:
            result = forward(*args, **kwargs)
        elif torch.compiler.is_dynamo_compiling():  # inside a checkpoint it refuses even a change that is undone
            result = allow_side_effects(_attend, call, self.keys, module, forward, args, kwargs)
        else:
            result = _attend(call, self.keys, module, forward, args, kwargs)
        for rule in self.outputs:
            result = call.cut(result, rule)
        for join in self.joins:
            result = call.join(result, join)
        return result

    @eager(recursive=False)
    def _again(
        self, call: Call, module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """In the backward pass, under a checkpoint that is not torch's."""
        assert call.scope is not None
        with call.scope.entered():
            return self(module, forward, args, kwargs)


def _attend(
    call: Call, keys: Keys, module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Any
) -> Any:
    outer, visit = call.visit, Visit(keys)
    call.visit = visit
    try:
        result = forward(*args, **kwargs)
    finally:
        call.visit = outer
    # A step cache may answer for the module, which then computes nothing.
    if not visit.reached and (visit.projected or not hasattr(module, "_diffusers_hook")):
        raise UsageError(
            f"{keys.module} ({type(module).__name__}) cannot be split exactly: it finished without calling "
            "scaled_dot_product_attention, so it saw only this rank's tokens. Use a processor that calls it"
        )
    return result


def bind(model: nn.Module, plan: Plan | None, current: Current, strict: bool) -> dict[str, Site]:
    """The sites by module path. `strict` refuses an entry that matches nothing; built-in plans have optional ones."""
    # Of a wrapper and the module inside it, the inner one comes later and takes the name.
    modules = {plain_path(path): (path, module) for path, module in model.named_modules()}
    if plan is None:
        found = (path for path, module in modules.values() if not path or _may_attend(module))
        return {path: Site(current, ambient=True) for path in found}

    sites = {modules[""][0]: Site(current)}
    rules: list[Cut | Keys | Join] = [*plan.cuts, *plan.keys, *plan.joins]
    for rule in rules:
        matched = False
        for path, module in (entry for name, entry in modules.items() if _matches(name, rule.module)):
            parameters = list(inspect.signature(type(module).forward).parameters)[1:]
            if isinstance(rule, Cut) and rule.argument is not None and rule.argument not in parameters:
                continue
            site, matched = sites.setdefault(path, Site(current)), True
            if isinstance(rule, Keys):
                site.keys = rule
            elif isinstance(rule, Join):
                site.joins.append(rule)
            elif rule.argument is None:
                site.outputs.append(rule)
            else:
                site.arguments.append((parameters.index(rule.argument), rule))
        if not matched and (strict or isinstance(rule, Join)):
            raise UsageError(f"plan: {rule} matches no module, or no argument, of {type(model).__name__}")
    return sites


def plain_path(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS)


def _matches(name: str, pattern: str) -> bool:
    return bool(name) == bool(pattern) and name.count(".") == pattern.count(".") and fnmatch.fnmatchcase(name, pattern)


def _may_attend(module: nn.Module) -> bool:
    return isinstance(module, nn.MultiheadAttention) or not type(module).forward.__module__.startswith("torch.")
