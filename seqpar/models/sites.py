"""A plan bound to a model's modules: what happens around each module's call."""

import fnmatch
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from seqpar_kernels.errors import UsageError

from .intercept import Intercept
from .plan import Cut, Join, Keys, Plan
from .streams import Call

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
    ambient: bool = False  # it may attend, to keys that are whole

    def __call__(
        self, module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        call = self.current.call
        if call is None:
            return forward(*args, **kwargs)
        if not call.sharded:
            if call.intercepting or not (self.ambient or self.keys is not None):
                return forward(*args, **kwargs)
            # A checkpointed module, recomputed after the model's own interception has ended.
            with Intercept(call, None):
                call.intercepting = True
                try:
                    return forward(*args, **kwargs)
                finally:
                    call.intercepting = False

        for position, rule in self.arguments:
            if rule.argument in kwargs:
                kwargs = {**kwargs, rule.argument: call.cut(kwargs[rule.argument], rule)}
            elif position is not None and position < len(args):
                args = (*args[:position], call.cut(args[position], rule), *args[position + 1 :])
        if self.keys is not None:
            result = self._attend(call, module, forward, args, kwargs)
        elif self.ambient:
            result = Intercept(call, None).run(forward, args, kwargs)
        else:
            result = forward(*args, **kwargs)
        for rule in self.outputs:
            result = call.cut(result, rule)
        for join in self.joins:
            result = call.join(result, join)
        return result

    def _attend(
        self, call: Call, module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        assert self.keys is not None
        mode = Intercept(call, self.keys)
        result = mode.run(forward, args, kwargs)
        # A step cache may answer for the module, which then computes nothing.
        if not mode.reached and (mode.projected or not hasattr(module, "_diffusers_hook")):
            raise UsageError(
                f"{self.keys.module} ({type(module).__name__}) cannot be split exactly: it finished without calling "
                "scaled_dot_product_attention, so it saw only this rank's tokens. Use a processor that calls it"
            )
        return result


def bind(model: nn.Module, plan: Plan | None, current: Current, strict: bool) -> dict[str, Site]:
    """The sites by module path. `strict` refuses an entry that matches nothing; built-in plans have optional ones."""
    # Of a wrapper and the module inside it, the inner one comes later and takes the name.
    modules = {_plain(path): (path, module) for path, module in model.named_modules()}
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
    taken = [path for path, site in sites.items() if site.keys is not None]
    for path, module in modules.values():
        if path and _may_cross_attend(module) and not any(_nested(path, other) for other in taken):
            sites.setdefault(path, Site(current)).ambient = True
            taken.append(path)
    return sites


def fits(model: nn.Module, plan: Plan) -> bool:
    """False if someone has moved or wrapped blocks, so that their attention would escape the plan and stay local."""
    paths = [_plain(path) for path, _ in model.named_modules()]
    for rule in plan.keys:
        stack, *_, leaf = rule.module.split(".")
        for path in paths:
            if path.endswith(f".{leaf}") and _matches(path.split(".")[0], stack) and not _matches(path, rule.module):
                return False
    return any(_matches(path, plan.keys[0].module) for path in paths)


def _plain(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS)


def _matches(name: str, pattern: str) -> bool:
    return bool(name) == bool(pattern) and name.count(".") == pattern.count(".") and fnmatch.fnmatchcase(name, pattern)


def _may_attend(module: nn.Module) -> bool:
    return isinstance(module, nn.MultiheadAttention) or not type(module).forward.__module__.startswith("torch.")


def _may_cross_attend(module: nn.Module) -> bool:
    """diffusers' modules attend only through a processor."""
    in_diffusers = type(module).forward.__module__.startswith("diffusers.")
    return "processor" in vars(module) if in_diffusers else _may_attend(module)


def _nested(a: str, b: str) -> bool:
    return f"{a}.".startswith(f"{b}.") or f"{b}.".startswith(f"{a}.")
