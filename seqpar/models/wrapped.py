"""The life of one wrapped model: its sites, and what happens around each of its calls."""

import contextlib
import inspect
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from seqpar_kernels.errors import UsageError
from seqpar_kernels.selection import requested

from .. import shards
from ..comm import Comm
from ..comm.agreement import Report, agree
from ..mesh import Mesh
from ..torch_private import after_backward, eager, is_compiled, pytree
from . import diffusers_glue, fingerprint, swap
from .gradients import GradientAverager
from .guidance import Guidance
from .intercept import Intercept
from .plan import Plan
from .plans import plan_for
from .sites import Current, bind, fits
from .streams import Call, NeedsWholeTokens

log = logging.getLogger("seqpar")

SAME_INPUTS = (
    "Every rank must hold the same weights and pass the same whole tensors: seed the model and the noise alike"
)


class WrappedModel:
    def __init__(
        self, model: nn.Module, mesh: Mesh, plan: Plan | None, backend: str, wire: str | None, guidance: Guidance | None
    ) -> None:
        self.model, self.mesh, self.backend, self.wire, self.guidance = model, mesh, backend, wire, guidance
        self._own_plan, self._built_in_plan = plan, plan_for(model)
        self.enabled, self._running = True, False
        self.last_mode: str | None = None  # "whole-stack" or "attention-only"
        self._name = type(model).__name__
        self._parameters = list(inspect.signature(type(model).forward).parameters)[1:]
        self._current, self._gradients = Current(), GradientAverager(mesh)
        self._attached: dict[str, nn.Module] = {}
        self._said: set[str] = set()
        self._bind()
        if self.plan is None and wire:
            raise UsageError(f"wire={wire!r} applies to whole-stack plans, and {self._name} has none")

    def _bind(self) -> None:
        built_in = self._built_in_plan
        self.plan = self._own_plan or (built_in if built_in and fits(self.model, built_in) else None)
        self._sites = bind(self.model, self.plan, self._current, strict=self._own_plan is not None)
        self._structure = dict(self.model.named_modules())
        self._weights_checked = False

    def attach(self) -> None:
        self._attached = {path: self.model.get_submodule(path) for path in self._sites}
        for path, module in self._attached.items():
            swap.attach(module, self._sites[path] if path else self, forward_too=not path)  # PEFT calls forward()
            diffusers_glue.introduce(module)
        if self.plan is None:
            self._say("its modules are not where its plan expects them" if self._built_in_plan else "it has no plan")

    def detach(self) -> None:
        for module in self._attached.values():
            swap.detach(module)
        self._gradients.remove()

    def __call__(
        self, model: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._running or not self.enabled:  # `__call__` has come through here, and now `forward` does
            return forward(*args, **kwargs)
        return self._dispatch(forward, args, kwargs)

    @eager(recursive=False)
    def _dispatch(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        modules = self._refresh()

        def check(comm: Comm) -> None:
            self._check(comm, modules, args, kwargs)

        def run(*args: Any, **kwargs: Any) -> Any:
            # If the whole model is checkpointed, this runs inside the backward pass of an earlier call.
            self._running, outer = True, self._current.call
            try:
                return self._run(modules, forward, args, kwargs)
            finally:
                self._running, self._current.call = False, outer

        if self.guidance is not None:
            return self.guidance.call(self.model, check, run, args, kwargs)
        check(self.mesh.groups.sequence)
        return run(*args, **kwargs)

    @eager
    def _refresh(self) -> list[nn.Module]:
        """LoRA, quantisation and checkpoint wrappers add or replace modules; bind the plan again if they have."""
        modules = dict(self.model.named_modules())
        if modules != self._structure:
            for module in list(self._attached.values())[1:]:
                swap.detach(module)
            self._bind()
            self.attach()
        return list(modules.values())

    @eager
    def _check(self, comm: Comm, modules: list[nn.Module], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The call's one exchange."""

        def report() -> Report:
            hooks = diffusers_glue.hooks_of(modules)
            fields: dict[str, object] = {
                "the mesh": (self.mesh.ulysses, self.mesh.ring),
                "the plan": self.plan,
                "backend": requested(self.backend),
                "wire": self.wire,
                "grad mode": torch.is_grad_enabled(),
                "training": self.model.training,
                "diffusers' hooks": sorted({diffusers_glue.family(hook) for hook in hooks}),
            }
            # Group offloading to disk leaves the parameters uninitialised between calls.
            if not self._weights_checked and not any(
                diffusers_glue.family(hook) == "group_offloading" for hook in hooks
            ):
                fields["the weights' checksum"] = fingerprint.of_weights(self.model)
            return fields | fingerprint.of_inputs(args, kwargs), ()

        if comm.size > 1:
            agree(comm, f"the call of {self._name}", report, SAME_INPUTS)
            self._weights_checked = True

    def _run(
        self, modules: list[nn.Module], forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        obstacle = diffusers_glue.needs_whole_tokens(diffusers_glue.hooks_of(modules))
        if self.plan is not None:
            reason = obstacle or self._excluding_argument(self.plan, args, kwargs)
            if reason is None:
                try:
                    return self._run_sharded(modules, forward, args, kwargs)
                except NeedsWholeTokens as error:
                    reason = str(error)
            self._say(reason)
        return self._run_whole(modules, forward, args, kwargs)

    def _run_sharded(
        self, modules: list[nn.Module], forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        call, comm = Call(self.mesh, self.backend, self.wire, sharded=True), self.mesh.groups.sequence
        if torch.is_grad_enabled() and comm.size > 1:
            self._gradients.watch(self.model)
            args, kwargs = pytree.tree_map_only(
                Tensor, lambda x: shards.replicated(x, comm, 1 / comm.size), (args, kwargs)
            )
        with self._during(call, modules), diffusers_glue.vote_as_one(diffusers_glue.hooks_of(modules), comm):
            result = self._sites[""](self.model, forward, args, kwargs)
        self.last_mode = "whole-stack"
        return self._resume_in_backward(result, call, modules)

    def _run_whole(
        self, modules: list[nn.Module], forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        call = Call(self.mesh, self.backend, None, sharded=False)
        if self.plan is not None:  # its Keys sites intercept
            with self._during(call, modules):
                result = forward(*args, **kwargs)
        else:
            call.intercepting = True
            with self._during(call, modules), Intercept(call, None) as mode:
                result = forward(*args, **kwargs)
            call.intercepting = False
            if self.last_mode is None and not mode.reached and not any(map(is_compiled, modules)):
                raise UsageError(
                    f"{self._name} cannot be split: it never called scaled_dot_product_attention. "
                    "For a transformers model, load it with attn_implementation='sdpa'"
                )
        self.last_mode = "attention-only"
        return self._resume_in_backward(result, call, modules)

    @contextlib.contextmanager
    def _during(self, call: Call, modules: list[nn.Module]) -> Iterator[None]:
        with diffusers_glue.native_attention(modules) as theirs:
            call.backend = theirs if call.backend == "auto" else call.backend
            self._current.call = call
            try:
                yield
            finally:
                self._current.call = None

    def _resume_in_backward(self, result: Any, call: Call, modules: list[nn.Module]) -> Any:
        """Checkpointed blocks run again in the backward pass, and must find this call's lengths, not a later one's."""

        def resume(_: Tensor) -> None:
            scope = contextlib.ExitStack()
            # The engine holds the callback, and with it the scope: if the pass fails, dropping them ends it too.
            scope.enter_context(self._during(call, modules))
            after_backward(scope.close)

        for leaf in pytree.tree_leaves(result) if torch.is_grad_enabled() else ():
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                leaf.register_hook(resume)
        return result

    def _excluding_argument(self, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        given = dict(zip(self._parameters, args)) | kwargs
        for name in plan.unless:
            value = given.get(name)
            if isinstance(value, dict):  # diffusers passes the LoRA scale among the attention's keyword arguments
                value = next((x for key, x in value.items() if key != "scale" and x is not None), None)
            if value is not None:
                return f"its plan does not cover `{name}`"
        return None

    def _say(self, reason: str) -> None:
        if reason not in self._said and self.mesh.rank == 0:
            cost = "all else repeated on each rank" + (f" and wire={self.wire!r} not applied" if self.wire else "")
            log.warning("seqpar: %s runs attention-only, with %s: %s", self._name, cost, reason)
        self._said.add(reason)
