"""Give full tensors to users' module hooks in a followed model, and let a loss use what a hook has seen.

Every rank gathers wherever any rank has a hook, so a hook may be registered on one rank only.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ... import torch_private
from .. import origins
from ..follow.follower import FollowScope
from ..modules import ModuleIndex
from ..scope import CurrentCall
from ..sharded import mean_gradients
from ..sharded.containers import tensors_in
from . import diffusers_compat

INPUTS, OUTPUT_TOO = 1, 2
"""Whether a module's hooks see only its inputs, or its output too."""


def _is_users(hook: Any) -> bool:
    """Hooks from known libraries run on every rank, so they are followed like the model's own code."""
    return not (getattr(hook, "tokenwise", False) or origins.is_library(hook))


def seen_by_hooks(modules: Mapping[str, nn.Module]) -> dict[str, int]:
    """Return, for each module that has a user's hook, whether it sees only the inputs or the output too."""
    found = {}
    for path, module in modules.items():
        before, after, *backward = torch_private.hooks_of(module)
        if before or after or backward[0] or backward[1]:
            if any(_is_users(hook) for hooks in (after, *backward) for hook in hooks.values()):
                found[path] = OUTPUT_TOO
            elif any(map(_is_users, before.values())):
                found[path] = INPUTS
    return found


def any_global() -> bool:
    """Return whether the user has registered a hook that runs for every module."""
    return any(_is_users(hook) for hooks in torch_private.global_hooks() for hook in hooks.values())


def _following(current: CurrentCall) -> FollowScope | None:
    scope = current.scope
    return scope if isinstance(scope, FollowScope) and not scope.paused else None


def _with_side_effects(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function`. Inside a checkpoint, Dynamo would otherwise refuse any side effect, even one that is undone."""
    if torch.compiler.is_dynamo_compiling():
        return torch_private.allow_side_effects(function, *args)
    return function(*args)


class _UserHook:
    """Wraps a user's hook so that it gets full tensors, and so that nothing inside it starts to be sharded."""

    def __init__(self, hook: Callable[..., Any], current: CurrentCall) -> None:
        self.__wrapped__, self._current = hook, current

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        follower = _following(self._current)
        if follower is None:
            return self.__wrapped__(*args, **kwargs)
        return _with_side_effects(follower.run_gathered, self.__wrapped__, args, kwargs, "a hook")


class _GatherHooks:
    """Our own hooks around a module's other hooks. They gather on every rank, and afterwards write back any edits."""

    def __init__(self, current: CurrentCall) -> None:
        self._current = current
        self._copies: list[list[tuple[Tensor, Tensor]]] = []

    def gather_inputs(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        inputs = args, kwargs
        if (follower := _following(self._current)) is not None:
            inputs = _with_side_effects(self._gather_args, follower, inputs)
        self._average_gradients(inputs)
        return inputs

    def _gather_args(self, follower: FollowScope, inputs: Any) -> Any:
        inputs, copies = follower.gather_args(inputs, "a hook")
        self._copies.append(copies)
        return inputs

    def gather_output(self, module: nn.Module, args: Any, output: Any) -> Any:
        if (follower := _following(self._current)) is not None:
            output = follower.gather_all(output, "a hook")
        self._average_gradients(output)
        return output

    def _average_gradients(self, seen: Any) -> None:
        """A hook may keep what it sees for a loss, and that loss may differ between the ranks."""
        scope = self._current.scope
        if scope is None or not torch.is_grad_enabled() or (isinstance(scope, FollowScope) and scope.paused):
            return
        for x in tensors_in(seen):
            if x.requires_grad:
                mean_gradients.average_gradient(x, scope.call.mesh.groups.sequence.key)

    def close(self, module: nn.Module, args: Any, output: Any) -> None:
        follower = _following(self._current)
        if follower is not None:
            follower.write_back(_with_side_effects(self._copies.pop))

    def forget(self) -> None:
        """Drop the copies that were left by a call that raised, or by a recomputation that stopped early."""
        self._copies.clear()


class HookGatherer:
    """Installs and removes the `_GatherHooks` and `_UserHook`s of one model."""

    def __init__(self, current: CurrentCall) -> None:
        self._current = current
        self._handles: list[Any] = []
        self._gather_hooks: list[_GatherHooks] = []
        self._wrapped_slots: list[tuple[dict[Any, Any], Any]] = []
        self._arranged: Any = None

    def arrange(self, modules: ModuleIndex, seen: Mapping[str, int]) -> None:
        """Bring the hooks up to date before a call. `seen` is the union of every rank's `seen_by_hooks`."""
        for ours in self._gather_hooks:
            ours.forget()
        hooked = {path: modules.all[path] for path in seen if path in modules.all}
        slots = diffusers_compat.users_hook_slots(modules.customized.values())
        if self._arranged == self._state(hooked, seen, slots):
            return
        self.remove()
        if hooked:
            mean_gradients.declare_to_dynamo()
        for path, module in hooked.items():
            for hooks in torch_private.hooks_of(module)[:2]:
                slots += [(hooks, key) for key, hook in hooks.items() if _is_users(hook)]
            self._gather_hooks.append(ours := _GatherHooks(self._current))
            self._handles += [
                module.register_forward_pre_hook(ours.gather_inputs, prepend=True, with_kwargs=True),
                module.register_forward_hook(ours.close),
            ]
            if seen[path] == OUTPUT_TOO:
                self._handles.append(module.register_forward_hook(ours.gather_output, prepend=True))
            torch_private.fix_hook_order(module)
        for hooks, key in slots:
            hooks[key] = _UserHook(hooks[key], self._current)
        self._wrapped_slots = slots
        self._arranged = self._state(hooked, seen, diffusers_compat.users_hook_slots(modules.customized.values()))

    @staticmethod
    def _state(hooked: Mapping[str, nn.Module], seen: Mapping[str, int], slots: list[Any]) -> Any:
        keys = [[list(hooks) for hooks in torch_private.hooks_of(module)] for module in hooked.values()]
        return dict(hooked), dict(seen), keys, [hooks[key] for hooks, key in slots]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        for hooks, key in self._wrapped_slots:
            if isinstance(hooks.get(key), _UserHook):
                hooks[key] = hooks[key].__wrapped__
        self._handles, self._gather_hooks, self._wrapped_slots, self._arranged = [], [], [], None
