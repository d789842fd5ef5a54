"""A wrapped model: each of its calls is checked across the ranks, and then handed to one of the three modes."""

import contextlib
import dataclasses
import logging
from typing import Any

import torch
from torch import nn

from seqpar_kernels.contract import needs_grad
from seqpar_kernels.errors import UsageError
from seqpar_kernels.selection import resolve_backend

from .. import torch_private
from ..comm import Comm
from ..mesh import Mesh
from ..torch_private import eager, pytree
from . import fingerprint
from .adapters import diffusers_compat, hooks, swap
from .checks import ranks
from .checks.bypass import BYPASSED, BypassWatch
from .checks.stock import StockChecker
from .follow.follower import FollowScope
from .follow.mesh_shim import Alone
from .guidance import CfgParallel
from .modes import builtin_plans
from .modes.attention_only import AttentionOnlyMode
from .modes.base import Args, Forward, Invocation, Kwargs, Mode, Settings
from .modes.follow import FollowMode
from .modes.gradients import GradientAverager
from .modes.plan import PlanMode
from .modes.streams import PlanDoesNotApply
from .modules import ModuleIndex
from .scope import CurrentCall, current_scope
from .stats import CallStats
from .verify import Replay

log = logging.getLogger("seqpar")


class WrappedModel:
    """Sits around a model's `__call__` and `forward`, and chooses a mode for each call."""

    def __init__(self, model: nn.Module, mesh: Mesh, settings: Settings, guidance: CfgParallel | None) -> None:
        self.model, self.mesh, self.settings, self.guidance = model, mesh, settings, guidance
        self.enabled, self._running = True, False
        self.replay: Replay | None = None  # set while `verify` runs a pipeline
        self.last_mode: Mode | None = None
        self.last_stats: CallStats | None = None
        self._last_reason: str | None = None
        self._name = type(model).__name__
        may_use_built_in = settings.plan is None and settings.follow is None
        self._built_in = builtin_plans.built_in_for(model) if may_use_built_in else None
        self._stock_checker = StockChecker(model)
        self._weights = ranks.WeightSampler() if settings.check_weights else None
        self._warned: set[str] = set()
        self._bypass = BypassWatch(self._name)

        self._gradients = GradientAverager(mesh)
        shared = model, mesh, settings, CurrentCall(), self._gradients
        plan = self._built_in.plan if self._built_in else settings.plan
        self._by_plan = None if plan is None else PlanMode(*shared, plan)
        self._follow, self._attention_only = FollowMode(*shared), AttentionOnlyMode(*shared)
        self._modes = [mode for mode in (self._by_plan, self._follow, self._attention_only) if mode is not None]

    def attach(self) -> None:
        swap.attach(self.model, self, forward_too=True)  # PEFT calls forward() directly
        if self.mesh.size > 1:
            self._bypass.start(self.model)

    def detach(self) -> None:
        for mode in self._modes:
            mode.remove()
        swap.detach(self.model)
        self._bypass.stop()
        self._gradients.remove()

    def explain(self) -> str:
        mode, stats = self.last_mode, self.last_stats
        if mode is None or stats is None:
            return f"{self._name} has not been called" + (f". It {BYPASSED}" if self._bypass.seen else "")
        how = f"{mode.name}, by its plan" if isinstance(mode, PlanMode) else mode.name
        reason = f": {self._last_reason}" if self._last_reason else ""
        lines = [f"{self._name} ran {how} on {self.mesh.size} ranks{reason}"]
        if mode.has_counted_attention(stats):
            lines.append(f"  {stats.shares()}")
        else:
            lines.append("  its attention was compiled or cached, and such work is counted only when following")
        if (whole_blocks := stats.describe_whole_blocks()) is not None:
            lines.append(f"  warning: it {whole_blocks}")
        if stats.traced:
            lines.append("  compiled code counts once for each graph, as it was when compiled")
        counted_all = mode.has_counted_attention(stats) and not stats.traced
        return "\n".join(lines + [f"  {line}" for line in stats.describe_passes(with_ulysses=counted_all)])

    def __call__(self, model: nn.Module, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        if self.replay is not None and not self.replay.in_call:
            return self.replay.run(lambda: self(model, forward, args, kwargs), on_mesh=self.enabled)
        # `_running` means that `__call__` has already come through here, and that this is its call of `forward`.
        if self._running:
            return forward(*args, **kwargs)
        if not self.enabled:
            return self._run_alone(forward, args, kwargs)
        return self._dispatch(forward, args, kwargs)

    def call_function(self, function: Forward, args: Args, kwargs: Kwargs) -> Any:
        """Run a function that drives the model's layers as if it were the model's `forward`."""
        if self._running:
            return function(*args, **kwargs)
        if not self.enabled:
            return self._run_alone(function, args, kwargs)
        return self._dispatch(function, args, kwargs, is_function=True)

    @eager(recursive=False)
    def _run_alone(self, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        with contextlib.ExitStack() as stack:
            self._prepare_to_run_alone(stack)
            return forward(*args, **kwargs)

    @eager
    def _prepare_to_run_alone(self, stack: contextlib.ExitStack) -> None:
        self._bypass.stop()
        self._gradients.suspend()
        if self.mesh.pauses:
            stack.enter_context(Alone(self.mesh).installed())

    @eager(recursive=False)
    def _dispatch(self, forward: Forward, args: Args, kwargs: Kwargs, is_function: bool = False) -> Any:
        # A followed model is calling this one, so give it full tensors.
        if isinstance(outer := current_scope(), FollowScope) and not outer.paused:
            return outer.run_gathered(self._dispatch, (forward, args, kwargs, is_function), {}, self._name)
        modules = self._modules(args, kwargs) if is_function else self._modules((), {})

        def check(comm: Comm) -> ranks.AgreedState:
            return self._check(comm, modules, args, kwargs, is_function)

        @eager(recursive=False)
        def run(agreed: ranks.AgreedState, args: Args, kwargs: Kwargs) -> Any:
            self._running = True
            try:
                return self._run(Invocation(forward, args, kwargs, modules, agreed, is_function))
            finally:
                self._running = False

        if self.guidance is not None and not is_function:
            return self.guidance.call(self.model, check, run, args, kwargs)
        return run(check(self.mesh.groups.sequence), args, kwargs)

    @eager
    def _modules(self, args: Args, kwargs: Kwargs) -> ModuleIndex:
        """Index the model, and any other modules among these arguments."""
        self._bypass.stop()
        named = fingerprint.named_leaves(args, kwargs)
        return ModuleIndex(self.model, {name: x for name, x in named.items() if isinstance(x, nn.Module)})

    @eager
    def _check(
        self, comm: Comm, modules: ModuleIndex, args: Args, kwargs: Kwargs, is_function: bool
    ) -> ranks.AgreedState:
        """Compare the ranks. This takes one exchange, and one more if they differ in a way that is allowed."""
        settings = self.settings

        def describe_rank() -> tuple[dict[str, object], ranks.RankState]:
            if torch_private.is_transformed():
                raise UsageError(f"{self._name} is parallelized, so jvp, vmap and torch.func's other transforms fail")
            theirs = diffusers_compat.hooks_of(modules.customized.values())
            diffusers_compat.refuse_context_parallel(theirs)
            fields: dict[str, object] = {
                "the mesh": (self.mesh.ulysses, self.mesh.ring),
                "the plan": settings.plan,
                "follow": settings.follow,
                "backend": resolve_backend(settings.backend),
                "wire": settings.wire,
                "check_weights": settings.check_weights,
                "sparse": settings.sparse and settings.sparse.settings,
                "grad mode": torch.is_grad_enabled(),
                "training": self.model.training,
                "diffusers' hooks": sorted({diffusers_compat.hook_kind(hook) for hook in theirs}),
            }
            matters = self._built_in is not None or self.guidance is not None
            non_stock_reason = self._stock_checker.non_stock_reason(modules) if matters else "it has no built-in plan"
            # A stock model draws only in training, where some drop a class's label or a whole layer.
            may_draw = non_stock_reason is not None or is_function or self.model.training
            hooked = hooks.seen_by_hooks(modules.customized)
            return fields, ranks.RankState(non_stock_reason, hooked, hooks.any_global(), may_draw)

        return ranks.check_ranks_agree(comm, self._name, describe_rank, self._weights, modules, args, kwargs)

    @eager(recursive=False)
    def _run(self, invocation: Invocation) -> Any:
        mode, reason = self._choose_mode(invocation)
        if mode is self._by_plan:
            try:
                return self._run_in(mode, reason, invocation)
            except PlanDoesNotApply as error:
                if self.settings.plan is None:
                    raise UsageError(f"{self._name}'s plan does not hold: {error}. Pass follow=True") from None
                mode, reason = self._attention_only, str(error)
        return self._run_in(mode, reason, invocation)

    @eager
    def _choose_mode(self, invocation: Invocation) -> tuple[Mode, str | None]:
        """Return the mode, and the reason why a plan is not used. Every rank comes to the same answer."""
        given = builtin_plans.arguments_by_name(self.model, invocation.args, invocation.kwargs)
        agreed, users_plan, reason = invocation.agreed, self.settings.plan, None
        if users_plan is not None:
            their_hooks = diffusers_compat.hooks_of(invocation.modules.customized.values())
            reason = diffusers_compat.needs_whole_tokens(their_hooks)
            reason = reason or builtin_plans.excluded_argument_reason(users_plan, given)
            reason = reason or _hidden_gradient_reason(invocation)
            if reason:
                return self._attention_only, reason
        elif self.settings.follow is False:
            return self._attention_only, "follow=False"
        elif invocation.is_function:
            reason = "a wrapped function drives its layers"
        elif self._built_in is not None:
            reason = agreed.non_stock_reason or self._built_in.unsupported_reason(self.model, given, self.mesh.size)
        if self._by_plan is not None and not reason:
            return self._by_plan, None
        if agreed.global_hooks:
            return self._attention_only, "every module has a hook, which must see whole tensors"
        return self._follow, reason

    @eager(recursive=False)
    def _run_in(self, mode: Mode, reason: str | None, invocation: Invocation) -> Any:
        result, stats = mode.execute(self._switch_to(mode, invocation))
        self._record(mode, reason, stats, invocation.agreed)
        return result

    @eager
    def _switch_to(self, mode: Mode, invocation: Invocation) -> Invocation:
        """Deactivate the other modes, and return a copy of the invocation that `mode` may change."""
        for other in self._modes:
            if other is not mode:
                other.deactivate()
        traced = self.last_stats.traced if self.last_stats and self.last_mode is mode else None
        return dataclasses.replace(invocation, traced_work=traced)

    @eager
    def _record(self, mode: Mode, reason: str | None, stats: CallStats, agreed: ranks.AgreedState) -> None:
        if agreed.inputs is not None:
            agreed.inputs.remember()
        self.last_mode, self._last_reason, self.last_stats = mode, reason, stats
        if (warning := mode.warning(stats, reason)) is not None:
            key, message = warning
            if key not in self._warned and self.mesh.rank == 0:
                log.warning("seqpar: %s %s", self._name, message)
            self._warned.add(key)


def _hidden_gradient_reason(invocation: Invocation) -> str | None:
    """A plan sums an input's gradient over the ranks by replacing that input, which it cannot do inside an object."""
    visible = set(map(id, pytree.tree_leaves((invocation.args, invocation.kwargs))))
    for name, x in fingerprint.named_leaves(invocation.args, invocation.kwargs).items():
        if isinstance(x, torch.Tensor) and needs_grad(x) and id(x) not in visible:
            return f"{name} needs a gradient, and is inside an object that a plan cannot rebuild"
    return None
