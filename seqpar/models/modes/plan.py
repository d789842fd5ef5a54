"""Running by a plan: it says in advance where tokens are cut and joined, and which modules attend over shards."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from seqpar_kernels.errors import UsageError

from ... import shards
from ...mesh import Mesh
from ...torch_private import eager, pytree
from ..adapters import diffusers_compat
from ..checks import rng
from ..plan import Plan, stream_names
from ..replicated_attention import attend_locally
from ..scope import CallScope, CurrentCall
from ..sdpa_call import SDPA, SdpaCall
from ..stats import ATTENTION, CallStats
from .base import Invocation, Mode, Settings
from .gradients import GradientAverager
from .intercept import SdpaScope
from .streams import AttentionVisit, PlanDoesNotApply, PlannedCall
from .submodules import SubmoduleWrappers, bind


class PlanMode(Mode):
    """Runs the user's plan, or else the built-in plan of a stock model. Tensors between cuts and joins are shards."""

    name = "whole-stack"
    shards_gradients = True

    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        settings: Settings,
        current: CurrentCall,
        gradients: GradientAverager,
        plan: Plan,
    ) -> None:
        super().__init__(model, mesh, settings, current, gradients)
        self._is_users_plan = settings.plan is not None
        self._wrappers = SubmoduleWrappers(model, plan, current, strict=self._is_users_plan)
        if self._is_users_plan:
            bind(model, plan, current, strict=True)  # a plan that does not fit the model raises now

    def prepare(self, invocation: Invocation, stack: contextlib.ExitStack) -> CallScope:
        comm, modules = self.mesh.groups.sequence, invocation.modules
        self._wrappers.attach(modules.all)
        scope = PlanScope(self._new_call(PlannedCall, invocation, self.settings.wire, by_plan=True))
        scope.watches_autograd = torch.is_grad_enabled()  # only to tie each checkpoint to this call's lengths
        if torch.is_grad_enabled() and comm.size > 1:
            invocation.args, invocation.kwargs = pytree.tree_map_only(
                Tensor, lambda x: shards.replicated(x, comm, 1 / comm.size), (invocation.args, invocation.kwargs)
            )
        hooks = diffusers_compat.hooks_of(modules.customized.values())
        stack.enter_context(diffusers_compat.global_cache_decision(hooks, comm))
        # Under a user's plan, each rank draws torch's numbers for its own shard.
        self._share_rng(invocation, stack, with_torch=not self._is_users_plan)
        if self._is_users_plan and comm.size > 1:
            stack.enter_context(rng.reseed_if_used(comm))
        return scope

    @eager(recursive=False)
    def run(self, scope: Any, invocation: Invocation) -> Any:
        return self._wrappers.by_path[""](self.model, invocation.forward, invocation.args, invocation.kwargs)

    def before_backward(self, scope: CallScope) -> None:
        super().before_backward(scope)
        self._keep_context_in_backward(scope)

    def deactivate(self) -> None:
        self._wrappers.detach()

    def warning(self, stats: CallStats, reason: str | None) -> tuple[str, str] | None:
        """A built-in plan never warns. It shards all but the prompt's work, which dominates only in a tiny video."""
        return super().warning(stats, reason) if self._is_users_plan else None


class PlanScope(SdpaScope):
    """Sends the attention of the modules that the plan lists to the schedulers. Any other attention is local."""

    call: PlannedCall

    def _note_linear(self) -> None:
        if self.call.visit is not None:
            self.call.visit.projected = True

    def _is_shard(self, x: Tensor) -> bool:
        return self.call.is_shard(x.shape[:-1])

    def _attend(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        call = self.call
        if call.visit is None and (args[4] if len(args) > 4 else kwargs.get("dropout_p")):
            return SDPA(*args, **kwargs)
        sdpa = SdpaCall.of(*args, **kwargs)
        if not torch.compiler.is_compiling():
            self._count((ATTENTION, sdpa.work() * (call.mesh.size if call.visit else 1)), sdpa.q)
            if call.visit is not None:
                call.record_ulysses(sdpa, of_shards=True)
        return attend_locally(sdpa, call.backend) if call.visit is None else self._attend_shards(sdpa, call.visit)

    def _attend_shards(self, sdpa: SdpaCall, visit: AttentionVisit) -> Tensor:
        call, keys, streams = self.call, visit.keys, stream_names(visit.keys.stream)
        if visit.attended and streams:
            raise PlanDoesNotApply(f"{keys.module} attends more than once, and the plan does not say to what")
        visit.attended = True
        if sdpa.q.ndim != 4:
            raise PlanDoesNotApply(f"{keys.module} does not attend over (batch, heads, tokens, head_dim)")
        lengths = call.lengths_of(streams, keys.module) if streams else None
        if lengths is not None and not sdpa.q.shape[2] == sdpa.k.shape[2] == lengths[call.mesh.rank]:
            raise UsageError(
                f"{keys.module} cannot be split exactly: it attends {sdpa.q.shape[2]} queries to {sdpa.k.shape[2]} "
                f"keys, but this rank's shard has {lengths[call.mesh.rank]} tokens. Pass a plan that describes it"
            )
        if sdpa.causal and len(streams) != 1:
            raise PlanDoesNotApply(f"{keys.module} is causal over several streams")
        key_mask = None
        if sdpa.mask is not None:
            # On a rank with one token, a mask over pairs of tokens looks like a key mask.
            certain = keys.pair_mask or (lengths is not None and min(lengths) > 1)
            key_mask = sdpa.key_mask(keys.pair_mask) if certain else None
            if key_mask is None:
                raise PlanDoesNotApply(f"{keys.module} has a mask that is more than a bool for each key")
        out = call.attend_shards(sdpa, key_mask, lengths)
        return out * key_mask[:, None, :, None] if keys.pair_mask and key_mask is not None else out
