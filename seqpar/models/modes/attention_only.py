"""Attention-only: every rank runs the whole model, but computes only its share of each attention."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from seqpar_kernels.errors import UsageError

from ...mesh import Mesh
from ...torch_private import eager, is_compiled
from ..adapters.hooks import OUTPUT_TOO, HookGatherer
from ..call import ModelCall
from ..replicated_attention import attend_replicated
from ..scope import CallScope, CurrentCall
from ..sdpa_call import SdpaCall
from ..stats import ATTENTION, CallStats
from .base import Invocation, Mode, Settings
from .gradients import GradientAverager
from .intercept import SdpaScope
from .submodules import SubmoduleWrappers


class AttentionOnlyMode(Mode):
    """Runs when `follow=False` asks for it, and for any call that neither a plan nor following can take."""

    name = "attention-only"

    def __init__(
        self, model: nn.Module, mesh: Mesh, settings: Settings, current: CurrentCall, gradients: GradientAverager
    ) -> None:
        super().__init__(model, mesh, settings, current, gradients)
        # In this mode the wrappers cut nothing. They only re-enter the scope when a submodule is recomputed.
        self._wrappers = SubmoduleWrappers(model, settings.plan, current, strict=settings.plan is not None)
        self._hooks = HookGatherer(current)  # here they gather nothing, and only average gradients
        self._must_attend = settings.follow is False and settings.plan is None  # checked until one call has passed

    def prepare(self, invocation: Invocation, stack: contextlib.ExitStack) -> CallScope:
        modules, agreed = invocation.modules, invocation.agreed
        self._wrappers.attach(modules.all)
        if torch.is_grad_enabled():
            self._hooks.arrange(
                modules, dict.fromkeys(modules.all, OUTPUT_TOO) if agreed.global_hooks else agreed.hooks
            )
        scope = AttentionOnlyScope(self._new_call(ModelCall, invocation, wire=None, by_plan=False))
        self._share_rng(invocation, stack)
        return scope

    @eager
    def finish(self, scope: Any, invocation: Invocation, result: Any) -> None:
        if self._must_attend and not scope.attended and not any(map(is_compiled, invocation.modules.all.values())):
            raise UsageError(
                f"{type(self.model).__name__} cannot be split: it never called scaled_dot_product_attention. "
                "For a transformers model, load it with attn_implementation='sdpa'"
            )
        self._must_attend = False
        super().finish(scope, invocation, result)

    def before_backward(self, scope: CallScope) -> None:
        super().before_backward(scope)
        self._keep_context_in_backward(scope)

    def deactivate(self) -> None:
        self._wrappers.detach()
        self._hooks.remove()

    def warning(self, stats: CallStats, reason: str | None) -> tuple[str, str] | None:
        unused = f" and wire={self.settings.wire!r} not applied" if self.settings.wire else ""
        return str(reason), f"runs attention-only, with all else repeated on each rank{unused}: {reason}"


class AttentionOnlyScope(SdpaScope):
    """Splits each `scaled_dot_product_attention` by heads or by queries, and gathers its result."""

    attended = False

    def apply(self, cls: type, apply: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if cls.__module__.startswith(("torch.", "seqpar")):
            return apply(*args, **kwargs)
        with self.counting_opaque_attention(args):
            return apply(*args, **kwargs)

    def _is_shard(self, x: Tensor) -> bool:
        return self.call.mesh.size == 1

    def _attend(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        sdpa = SdpaCall.of(*args, **kwargs)
        out = attend_replicated(sdpa, self.call)
        if not torch.compiler.is_compiling():
            self.attended = True
            self.call.stats.count(ATTENTION, sdpa.work(), spread=True)
            self.call.record_ulysses(sdpa)
        return out
