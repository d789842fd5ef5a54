"""Apply a plan to a model's submodules, by wrapping each one at which it cuts, attends or joins."""

import fnmatch
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from seqpar_kernels.errors import UsageError

from ... import diffusers_private
from ...torch_private import allow_side_effects, eager
from ..adapters import swap
from ..adapters.diffusers_compat import BlockRegistration
from ..modules import plain_path
from ..plan import Cut, Join, Keys, Plan
from ..scope import CallScope, CurrentCall
from .streams import AttentionVisit, PlannedCall


@dataclass
class ModuleWrapper:
    """Runs around one module's call.

    It cuts the arguments, marks the module's attention, and cuts or joins the output.
    """

    current: CurrentCall
    arguments: list[tuple[int | None, Cut]] = field(default_factory=list)  # each with the argument's position
    outputs: list[Cut] = field(default_factory=list)
    joins: list[Join] = field(default_factory=list)
    keys: Keys | None = None
    may_attend: bool = False  # without a plan, any module that is not torch's may call attention

    def __call__(
        self, module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        scope = self.current.scope
        if scope is None:
            return forward(*args, **kwargs)
        if not scope.is_entered and (self.may_attend or self.keys is not None):
            return self._recompute(scope, module, forward, args, kwargs)
        call = scope.call
        if not isinstance(call, PlannedCall):
            return forward(*args, **kwargs)
        for position, rule in self.arguments:
            if rule.argument in kwargs:
                kwargs = {**kwargs, rule.argument: call.cut(kwargs[rule.argument], rule)}
            elif position is not None and position < len(args):
                args = (*args[:position], call.cut(args[position], rule), *args[position + 1 :])
        if self.keys is None:
            result = forward(*args, **kwargs)
        # inside a checkpoint, Dynamo refuses even a side effect that is undone
        elif torch.compiler.is_dynamo_compiling():
            result = allow_side_effects(_attend, call, self.keys, module, forward, args, kwargs)
        else:
            result = _attend(call, self.keys, module, forward, args, kwargs)
        for rule in self.outputs:
            result = call.cut(result, rule)
        for join in self.joins:
            result = call.join(result, join)
        return result

    @eager(recursive=False)
    def _recompute(
        self,
        scope: CallScope,
        module: nn.Module,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Enter the scope again, because a checkpoint that is not torch's is recomputing this module."""
        with scope.entered():
            return self(module, forward, args, kwargs)


def _attend(
    call: PlannedCall, keys: Keys, module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Any
) -> Any:
    """Call a module that the plan lists under `keys`, and check that its attention was intercepted."""
    outer, visit = call.visit, AttentionVisit(keys)
    call.visit = visit
    try:
        result = forward(*args, **kwargs)
    finally:
        call.visit = outer
    # A step cache may return a stored result, in which case the module computes nothing.
    if not visit.attended and (visit.projected or diffusers_private.hook_registry(module) is None):
        raise UsageError(
            f"{keys.module} ({type(module).__name__}) cannot be split exactly: it finished without calling "
            "scaled_dot_product_attention, so it saw only this rank's tokens. Use a processor that calls it"
        )
    return result


class SubmoduleWrappers:
    """Keeps a `ModuleWrapper` attached to each submodule that needs one."""

    def __init__(self, model: nn.Module, plan: Plan | None, current: CurrentCall, strict: bool) -> None:
        self._model, self._plan, self._current, self._strict = model, plan, current, strict
        self.by_path: dict[str, ModuleWrapper] = {}
        self._modules: dict[str, nn.Module] | None = None
        self._attached: list[nn.Module] = []
        self._registrations: list[BlockRegistration] = []

    def attach(self, modules: dict[str, nn.Module]) -> None:
        """Call this before each call, since LoRA, quantisation and checkpoint wrappers add or replace modules."""
        if self._modules == modules:
            return
        self.detach()
        self.by_path = bind(self._model, self._plan, self._current, self._strict)
        for path in filter(None, self.by_path):  # the model itself is already wrapped
            self._attached.append(modules[path])
            swap.attach(modules[path], self.by_path[path])
        self._registrations = [BlockRegistration(cls) for cls in set(map(type, self._attached))]
        self._modules = modules

    def detach(self) -> None:
        for module in self._attached:
            swap.detach(module)
        for registration in self._registrations:
            registration.remove()
        self.by_path, self._modules, self._attached, self._registrations = {}, None, [], []


def bind(model: nn.Module, plan: Plan | None, current: CurrentCall, strict: bool) -> dict[str, ModuleWrapper]:
    """Return the wrappers that the plan needs, by module path.

    `strict` refuses a plan entry that matches nothing. Built-in plans have optional entries, so they are not strict.
    """
    # A checkpoint or compile wrapper has the same plain path as the module inside it. The inner one comes later and
    # wins.
    modules = {plain_path(path): (path, module) for path, module in model.named_modules()}
    if plan is None:
        found = (path for path, module in modules.values() if not path or _may_attend(module))
        return {path: ModuleWrapper(current, may_attend=True) for path in found}

    wrappers = {modules[""][0]: ModuleWrapper(current)}
    rules: list[Cut | Keys | Join] = [*plan.cuts, *plan.keys, *plan.joins]
    for rule in rules:
        matched = False
        for path, module in (entry for name, entry in modules.items() if _matches(name, rule.module)):
            parameters = list(inspect.signature(type(module).forward).parameters)[1:]
            if isinstance(rule, Cut) and rule.argument is not None and rule.argument not in parameters:
                continue
            wrapper, matched = wrappers.setdefault(path, ModuleWrapper(current)), True
            if isinstance(rule, Keys):
                wrapper.keys = rule
            elif isinstance(rule, Join):
                wrapper.joins.append(rule)
            elif rule.argument is None:
                wrapper.outputs.append(rule)
            else:
                wrapper.arguments.append((parameters.index(rule.argument), rule))
        if not matched and (strict or isinstance(rule, Join)):
            raise UsageError(f"plan: {rule} matches no module, or no argument, of {type(model).__name__}")
    return wrappers


def _matches(name: str, pattern: str) -> bool:
    return bool(name) == bool(pattern) and name.count(".") == pattern.count(".") and fnmatch.fnmatchcase(name, pattern)


def _may_attend(module: nn.Module) -> bool:
    return isinstance(module, nn.MultiheadAttention) or not type(module).forward.__module__.startswith("torch.")
