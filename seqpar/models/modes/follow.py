"""Following: the model runs on `ShardedTensor`s, so it needs no plan and is exact whatever its code does."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from ...comm.agreement import require_agreement
from ...mesh import Mesh
from ...torch_private import eager, patches
from ..adapters.hooks import HookGatherer
from ..adapters.patch_attention import AttentionPatcher, calls_attention
from ..adapters.patch_bound_apply import BoundApplyPatcher
from ..call import ModelCall
from ..follow.caches import is_cache
from ..follow.follower import FollowScope
from ..follow.mesh_shim import MeshShim
from ..follow.weight_sums import WeightSums
from ..scope import CallScope, CurrentCall
from ..sharded import saving
from ..sharded.collectives import SAME_BRANCHES
from ..stats import CallStats
from .base import Invocation, Mode, Settings
from .gradients import GradientAverager


class FollowMode(Mode):
    """Runs any model that has no plan, and any call that its built-in plan does not cover."""

    name = "followed"

    def __init__(
        self, model: nn.Module, mesh: Mesh, settings: Settings, current: CurrentCall, gradients: GradientAverager
    ) -> None:
        super().__init__(model, mesh, settings, current, gradients)
        self._hooks = HookGatherer(current)
        self._attention_patcher = AttentionPatcher()
        self._apply_patcher = BoundApplyPatcher()

    def prepare(self, invocation: Invocation, stack: contextlib.ExitStack) -> CallScope:
        self._hooks.arrange(invocation.modules, invocation.agreed.hooks)
        scope = FollowScope(self._new_call(ModelCall, invocation, self.settings.wire, by_plan=False), calls_attention)
        if self._gradients.has_wrapper():
            scope.weight_sums = WeightSums(self.mesh.groups.sequence, self._gradients)
        self._share_rng(invocation, stack)
        stack.enter_context(patches.adapting_current_hooks(saving.for_shards))
        self._attention_patcher.patch(invocation.modules.all.values())
        self._apply_patcher.patch(invocation.modules.all.values())
        return scope

    @eager(recursive=False)
    def run(self, scope: Any, invocation: Invocation) -> Any:
        return self._gather_output(scope, invocation, invocation.forward(*invocation.args, **invocation.kwargs))

    def deactivate(self) -> None:
        self._hooks.remove()

    def remove(self) -> None:
        super().remove()
        self._attention_patcher.restore()

    def has_counted_attention(self, stats: CallStats) -> bool:
        return True

    def warning(self, stats: CallStats, reason: str | None) -> tuple[str, str] | None:
        if (whole_blocks := stats.describe_whole_blocks()) is not None:
            return "whole blocks", f"{whole_blocks} ({stats.shares()})"
        return super().warning(stats, reason)

    @eager
    def _gather_output(self, scope: FollowScope, invocation: Invocation, result: Any) -> Any:
        result = scope.gather_output(result)
        invocation.kept.gather(lambda x: x if is_cache(x) else scope.gather_all(x, "a tensor that it keeps"))
        fields: dict[str, object] = {"the transfers made": scope.call.stats.collectives_checksum}
        require_agreement(self.mesh.groups.sequence, "a followed model", lambda: (fields, ()), SAME_BRANCHES)
        return result

    @contextlib.contextmanager
    def _context(self, scope: Any, modules: list[nn.Module]) -> Iterator[None]:
        with super()._context(scope, modules), MeshShim(scope).installed():
            yield
