"""The life of one wrapped model: how each of its calls runs, and what happens around it."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from seqpar_kernels.errors import UsageError
from seqpar_kernels.selection import requested

from .. import shards, torch_private
from ..comm import Comm
from ..comm.agreement import agree
from ..families.wan.sparse import Sparsifier
from ..mesh import Mesh
from ..torch_private import after_backward, eager, is_compiled, pytree
from . import consensus, diffusers_glue, generators, plans, running, swap
from .follow import foreign, hooks, transfers
from .follow.containers import tensors_in
from .follow.follower import Follower
from .gradients import GradientAverager
from .guidance import Guidance
from .intercept import Intercept
from .ledger import ATTENTION, Ledger
from .modules import Modules
from .plan import Plan
from .sites import Current, Site, bind
from .stock import Inspector
from .streams import Call, NeedsWholeTokens
from .verify import Replay

log = logging.getLogger("seqpar")

PLANNED, FOLLOWED, ATTENTION_ONLY = "whole-stack", "followed", "attention-only"
_PLACES_NAMED = 3  # in a warning

Forward = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    """`parallelize`'s arguments."""

    plan: Plan | None
    follow: bool | None
    backend: str
    wire: str | None
    sparse: Sparsifier | None = None


class WrappedModel:
    def __init__(self, model: nn.Module, mesh: Mesh, settings: Settings, guidance: Guidance | None) -> None:
        self.model, self.mesh, self.settings, self.guidance = model, mesh, settings, guidance
        self.enabled, self._running = True, False
        self.replay: Replay | None = None  # set while `verify` runs a pipeline
        self.last_mode: str | None = None
        self._last_reason: str | None = None
        self._ledger: Ledger | None = None
        self._name = type(model).__name__
        self._built_in = plans.built_in_for(model) if settings.plan is None and settings.follow is None else None
        self._has_plan = plans.built_in_for(model) is not None
        self._current, self._gradients = Current(), GradientAverager(mesh)
        self._inspector, self._weights = Inspector(model), consensus.Weights()
        self._hooks, self._foreign = hooks.Hooks(self._current), foreign.Finder()
        self._said: set[str] = set()
        self._sites: dict[str, Site] = {}
        self._attached: list[nn.Module] = []
        self._bound: tuple[dict[str, nn.Module], Plan | None, bool] | None = None
        if settings.plan is not None:
            bind(model, settings.plan, self._current, strict=True)  # so that a plan that does not fit raises now

    def attach(self) -> None:
        running.install()
        swap.attach(self.model, self, forward_too=True)  # PEFT calls forward()

    def detach(self) -> None:
        self._bind({}, None, sites=False)
        swap.detach(self.model)
        self._hooks.remove()
        self._gradients.remove()

    def explain(self) -> str:
        if self._ledger is None:
            return f"{self._name} has not been called"
        way = "whole-stack, by its plan" if self.last_mode == PLANNED else self.last_mode
        lines = [f"{self._name} ran {way} on {self.mesh.size} ranks" + (f": {r}" if (r := self._last_reason) else "")]
        if self._is_uncounted(self._ledger):
            lines.append("  its attention was compiled or cached, and such work is counted only when following")
        else:
            lines.append(f"  {self._ledger.shares()}")
        if self._ledger.traced:
            lines.append("  compiled code counts once for each graph, as it was when compiled")
        return "\n".join(lines + [f"  gathered at {place}" for place in self._ledger.places()])

    def _is_uncounted(self, ledger: Ledger) -> bool:
        return self.last_mode != FOLLOWED and ledger.share(ATTENTION) is None

    def __call__(self, model: nn.Module, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        if self.replay is not None and not self.replay.in_call:
            return self.replay.run(lambda: self(model, forward, args, kwargs), on_mesh=self.enabled)
        if self._running or not self.enabled:  # `__call__` has come through here, and now `forward` does
            return forward(*args, **kwargs)
        return self._dispatch(forward, args, kwargs)

    @eager(recursive=False)
    def _dispatch(self, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        if isinstance(outer := running.current(), Follower) and not outer.paused:  # another wrapped model calls this
            return outer.shielded(self._dispatch, (forward, args, kwargs), {}, self._name)
        modules = self._modules()

        def check(comm: Comm) -> consensus.Agreed:
            return self._check(comm, modules, args, kwargs)

        @eager(recursive=False)
        def run(agreed: consensus.Agreed, args: Args, kwargs: Kwargs) -> Any:
            self._running = True
            try:
                return self._run(modules, agreed, forward, args, kwargs)
            finally:
                self._running = False

        if self.guidance is not None:
            return self.guidance.call(self.model, check, run, args, kwargs)
        return run(check(self.mesh.groups.sequence), args, kwargs)

    @eager
    def _modules(self) -> Modules:
        return Modules(self.model)

    @eager
    def _check(self, comm: Comm, modules: Modules, args: Args, kwargs: Kwargs) -> consensus.Agreed:
        """The call's one exchange, unless the ranks differ in something that they may differ in."""
        settings = self.settings

        def survey() -> tuple[dict[str, object], consensus.View]:
            if torch_private.is_transformed():
                raise UsageError(f"{self._name} is parallelized, so jvp, vmap and torch.func's other transforms fail")
            theirs = diffusers_glue.hooks_of(modules.special.values())
            diffusers_glue.refuse_context_parallel(theirs)
            fields: dict[str, object] = {
                "the mesh": (self.mesh.ulysses, self.mesh.ring),
                "the plan": settings.plan,
                "follow": settings.follow,
                "backend": requested(settings.backend),
                "wire": settings.wire,
                "sparse": settings.sparse and settings.sparse.settings,
                "grad mode": torch.is_grad_enabled(),
                "training": self.model.training,
                "diffusers' hooks": sorted({diffusers_glue.family(hook) for hook in theirs}),
            }
            matters = self._built_in is not None or self.guidance is not None
            departure = self._inspector.departure(modules) if matters else "it has no built-in plan"
            return fields, consensus.View(departure, hooks.seen_by_hooks(modules.special), hooks.any_global())

        return consensus.reach(comm, self._name, survey, self._weights, modules, args, kwargs)

    @eager(recursive=False)
    def _run(self, modules: Modules, agreed: consensus.Agreed, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        mode, reason = self._choose(modules, agreed, args, kwargs)
        if mode == PLANNED:
            try:
                return self._run_as(mode, reason, modules, agreed, forward, args, kwargs)
            except NeedsWholeTokens as error:
                if self.settings.plan is None:
                    raise UsageError(f"{self._name}'s plan does not hold: {error}. Pass follow=True") from None
                mode, reason = ATTENTION_ONLY, str(error)
        return self._run_as(mode, reason, modules, agreed, forward, args, kwargs)

    @eager
    def _choose(self, modules: Modules, agreed: consensus.Agreed, args: Args, kwargs: Kwargs) -> tuple[str, str | None]:
        """How to run, and why not by a plan. All ranks decide alike."""
        given, plan = plans.by_name(self.model, args, kwargs), self.settings.plan
        if plan is not None:
            obstacle = diffusers_glue.needs_whole_tokens(diffusers_glue.hooks_of(modules.special.values()))
            reason = obstacle or plans.excluded(plan, given)
            return (ATTENTION_ONLY if reason else PLANNED), reason
        if self.settings.follow is False:
            return ATTENTION_ONLY, "follow=False"
        reason = self._built_in and (agreed.departure or self._built_in.objection(self.model, given, self.mesh.size))
        if self._built_in and not reason:
            return PLANNED, None
        if agreed.global_hooks:
            return ATTENTION_ONLY, "every module has a hook, which must see whole tensors"
        return FOLLOWED, reason or None

    @eager(recursive=False)
    def _run_as(
        self,
        mode: str,
        reason: str | None,
        modules: Modules,
        agreed: consensus.Agreed,
        forward: Forward,
        args: Args,
        kwargs: Kwargs,
    ) -> Any:
        with contextlib.ExitStack() as stack:
            scope, args, kwargs = self._begin(stack, mode, modules, agreed, args, kwargs)
            result = self._sites[""](self.model, forward, args, kwargs) if mode == PLANNED else forward(*args, **kwargs)
            if isinstance(scope, Follower):
                result = self._gather_output(scope, result)
        return self._end(scope, mode, reason, modules, result)

    @eager
    def _begin(
        self,
        stack: contextlib.ExitStack,
        mode: str,
        modules: Modules,
        agreed: consensus.Agreed,
        args: Args,
        kwargs: Kwargs,
    ) -> tuple[running.Scope, Args, Kwargs]:
        settings, comm = self.settings, self.mesh.groups.sequence
        built_in = self._built_in.plan if self._built_in and mode == PLANNED else None
        self._bind(modules.all, settings.plan or built_in, sites=mode != FOLLOWED)
        self._hooks.arrange(modules, agreed.hooks) if mode == FOLLOWED else self._hooks.remove()

        traced = self._ledger.traced if self._ledger and self.last_mode == mode else None
        ledger = Ledger(modules.all, traced)
        backend = (
            diffusers_glue.chosen_backend(modules.special.values()) if settings.backend == "auto" else settings.backend
        )
        wire = None if mode == ATTENTION_ONLY else settings.wire
        call = Call(self.mesh, backend, wire, mode == PLANNED, ledger, self._has_plan, agreed.hooks_differ)
        if settings.sparse is not None:
            call.sparse = settings.sparse
            call.sparse.begin(self.model, plans.by_name(self.model, args, kwargs), by_plan=mode == PLANNED)
        call.scope = scope = Follower(call) if mode == FOLLOWED else Intercept(call)
        call.surroundings = functools.partial(self._during, call, list(modules.special.values()))

        if torch.is_grad_enabled() and comm.size > 1:
            self._gradients.watch(modules.all, on_shards=mode == PLANNED)
            if mode == PLANNED:
                args, kwargs = pytree.tree_map_only(
                    Tensor, lambda x: shards.replicated(x, comm, 1 / comm.size), (args, kwargs)
                )
        if mode == PLANNED:
            stack.enter_context(diffusers_glue.vote_as_one(diffusers_glue.hooks_of(modules.special.values()), comm))
            if settings.plan is not None and comm.size > 1:
                stack.enter_context(generators.rejoined(comm))
        elif agreed.generators_differ:
            stack.enter_context(generators.shared(comm))
        if mode == FOLLOWED:
            self._foreign.bind_stand_ins(modules.all.values())
        stack.enter_context(scope.active())
        return scope, args, kwargs

    def _bind(self, modules: dict[str, nn.Module], plan: Plan | None, sites: bool) -> None:
        """LoRA, quantisation and checkpoint wrappers add or replace modules, and the way to run may change."""
        if self._bound == (modules, plan, sites):
            return
        for module in self._attached:
            swap.detach(module)
        self._attached, self._bound = [], None
        self._sites = bind(self.model, plan, self._current, strict=self.settings.plan is not None) if sites else {}
        for path in filter(None, self._sites):
            self._attached.append(modules[path])
            swap.attach(modules[path], self._sites[path])
            diffusers_glue.introduce(modules[path])
        self._bound = modules, plan, sites

    @contextlib.contextmanager
    def _during(self, call: Call, modules: list[nn.Module]) -> Iterator[None]:
        # If the whole model is checkpointed, this runs inside the backward pass of an earlier call.
        outer, self._current.call = self._current.call, call
        try:
            with diffusers_glue.native_attention(modules):
                yield
        finally:
            self._current.call = outer

    @eager
    def _gather_output(self, follower: Follower, result: Any) -> Any:
        comm, ledger = self.mesh.groups.sequence, follower.call.ledger
        result = follower.whole(result, "its output")
        agree(comm, "a followed model", lambda: ({"the transfers made": ledger.trail}, ()), transfers.SAME_BRANCHES)
        return result

    @eager
    def _end(self, scope: running.Scope, mode: str, reason: str | None, modules: Modules, result: Any) -> Any:
        def compiled() -> bool:
            return any(map(is_compiled, modules.all.values()))

        ledger = scope.call.ledger
        never_attended = isinstance(scope, Intercept) and mode == ATTENTION_ONLY and not scope.reached
        if never_attended and self.settings.follow is False and self.last_mode is None and not compiled():
            raise UsageError(
                f"{self._name} cannot be split: it never called scaled_dot_product_attention. "
                "For a transformers model, load it with attn_implementation='sdpa'"
            )
        self.last_mode, self._last_reason, self._ledger = mode, reason, ledger
        if mode == ATTENTION_ONLY:
            unused = f" and wire={self.settings.wire!r} not applied" if self.settings.wire else ""
            self._say(f"{reason}", f"runs attention-only, with all else repeated on each rank{unused}: {reason}")
        elif ledger.falls_short() and not self._is_uncounted(ledger) and not self._shards_all_it_can(mode):
            places = ledger.places()
            more = f"; and at {len(places) - _PLACES_NAMED} more" if len(places) > _PLACES_NAMED else ""
            where = f". It gathered at {'; '.join(places[:_PLACES_NAMED])}{more}" if places else ""
            self._say(mode, f"spread under 80% of its work ({ledger.shares()}){where}")
        if self.settings.sparse is not None:
            self.settings.sparse.end()
        if torch.is_grad_enabled():
            self._watch_backward(result, scope.call, mode)
        return result

    def _shards_all_it_can(self, mode: str) -> bool:
        """A built-in plan leaves only the prompt's work whole. In a very small video, that can be the greater part."""
        return mode == PLANNED and self.settings.plan is None

    def _watch_backward(self, result: Any, call: Call, mode: str) -> None:
        def begin(_: Any) -> None:
            if torch.is_grad_enabled():
                raise UsageError(
                    f"{self._name} is parallelized, so its gradients cannot be differentiated again, "
                    "as create_graph=True and jvp ask"
                )
            if mode != FOLLOWED:
                # A checkpoint that is not torch's runs blocks again, which must find this call's lengths.
                scope = contextlib.ExitStack()
                # The engine holds the callback, and with it the scope: if the pass fails, dropping them ends it too.
                scope.enter_context(call.surroundings())
                after_backward(scope.close)

        for output in tensors_in(result):
            # Editing a view in place takes its own node out of the graph, but not its base's.
            if (node := torch_private.base_of(output).grad_fn) is not None:
                node.register_prehook(begin)

    def _say(self, key: str, message: str) -> None:
        if key not in self._said and self.mesh.rank == 0:
            log.warning("seqpar: %s %s", self._name, message)
        self._said.add(key)
