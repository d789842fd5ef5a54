"""The handle that `parallelize` returns, and the way from a wrapped model back to it."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from seqpar_kernels import contract
from seqpar_kernels.errors import UsageError

from .. import diffusers_private
from ..comm.agreement import all_gather_json
from ..mesh import Mesh
from . import verify
from .adapters import swap
from .extensions import Component, SparseAttention
from .guidance import CfgParallel
from .scope import current_scope
from .wrapped import WrappedModel

_OWNER = "_seqpar_owner"


@dataclass
class _Owner:
    """Is kept on each wrapped module, and leads from it to its handle."""

    mesh: Mesh
    components: list[Component]  # those of this module
    handle: "Handle | None"  # a deep copy has none until `handle_of` makes one

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Owner":
        components = copy.deepcopy(self.components, memo)
        for component in components:
            component.enabled = True  # the original may be paused
        return _Owner(self.mesh, components, None)


class Handle:
    """Returned by `parallelize`. Use it to inspect, verify or undo the parallelization."""

    def __init__(
        self,
        target: Any,
        mesh: Mesh,
        components: list[Component],
        guidance: CfgParallel | None,
        sparse: SparseAttention | None = None,
    ) -> None:
        self._sparse = sparse
        self._target, self._mesh, self._components, self._guidance = target, mesh, components, guidance
        for module in dict.fromkeys(component.model for component in components):
            vars(module)[_OWNER] = _Owner(mesh, [x for x in components if x.model is module], self)

    def remove(self) -> None:
        """Restore the model to exactly what it was before `parallelize`. A second call does nothing."""
        for component in self._components:
            component.detach()
            vars(component.model).pop(_OWNER, None)
        if self._guidance is not None:
            swap.detach(self._target)
        self._components, self._guidance = [], None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Run the model on this rank alone inside the block, as for validation. The other ranks need not enter it.

        The result also works as a decorator.
        """
        if current_scope() is not None:
            raise UsageError("paused: a wrapped model is running. Enter the block outside its call")
        before = [(component, component.enabled) for component in self._components]
        for component, _ in before:
            component.enabled = False
        self._mesh.pauses += 1
        try:
            yield
        finally:
            self._mesh.pauses -= 1
            for component, was_enabled in before:
                component.enabled = was_enabled and component in self._components

    def explain(self) -> str:
        """Print and return how each model's last call ran: the share of its work on shards, and where it gathered."""
        if not self._components:
            raise UsageError("explain: this handle has been removed")
        models = [component for component in self._components if isinstance(component, WrappedModel)]
        text = "\n".join(component.explain() for component in models or self._components)
        if self._sparse is not None:
            text += f"\n{self.sparse_loss() or 'sparse attention has not yet applied'}"
        if models and (error := models[0].settings.error_meter.result()) is not None:  # the models share one meter
            text += f"\n{error}"
        print(text, flush=True)
        return text

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function` in a form that runs as one call of the model, for code that drives the layers itself.

        It takes and returns full tensors, and its tokens are followed, through any other module that it runs too.
        After `remove`, it just calls `function`.
        """
        models = [component for component in self._components if isinstance(component, WrappedModel)]
        if not callable(function) or isinstance(function, nn.Module):
            raise UsageError(f"wrap takes a function, got {contract.describe_value(function)}")
        if not models:
            raise UsageError("wrap: this handle has been removed, or holds only a VAE")
        if models[0].settings.plan is not None or self._sparse is not None or self._guidance is not None:
            raise UsageError("wrap excludes plan, sparse and cfg=2, which rely on calls of the model's own forward")

        @functools.wraps(function)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if not self._components:
                return function(*args, **kwargs)
            given = [*args, *kwargs.values()]
            model = next((x for x in models if any(x.model is value for value in given)), models[0])
            return model.call_function(function, args, kwargs)

        return wrapped

    def sparse_loss(self, reset: bool = False) -> Any:
        """Return the measured error of sparse attention on this rank, or None if no call has been sparse yet.

        The result has the fields `mass_kept`, `relative_error` and `samples`. `reset` starts a new measurement.
        """
        return self._sparse.loss(reset) if self._sparse else None

    def verify(self, *args: Any, **kwargs: Any) -> verify.VerifyReport:
        """Run this call over the mesh, run it again on each device alone, and compare the results.

        For a pipeline, each call of a model is compared on the same inputs, and then the final result is compared. TF32
        is off meanwhile. Every rank gets the same report.
        """
        if not self._components:
            raise UsageError("verify: this handle has been removed")
        if not all(component.enabled for component in self._components):
            raise UsageError("verify runs on every rank, so call it outside handle.paused()")
        dtypes = {parameter.dtype for component in self._components for parameter in component.model.parameters()}
        if torch.is_autocast_enabled(self._mesh.device.type):
            dtypes.add(torch.get_autocast_dtype(self._mesh.device.type))
        results, replay = [], verify.Replay(dtypes)
        models = [component for component in self._components if isinstance(component, WrappedModel)]
        try:
            for model in models:
                model.replay = None if isinstance(self._target, nn.Module) else replay
            for parallel in (True, False):
                for component in self._components:
                    component.enabled = parallel
                    if (hooks := diffusers_private.hook_registry(component.model)) is not None:
                        hooks.reset_stateful_hooks()  # step caches
                with torch.no_grad(), verify.without_tf32(), verify.same_noise((args, kwargs), self._mesh.device):
                    results.append(self._target(*args, **kwargs))
        finally:
            for component in self._components:
                component.enabled = True
            for model in models:
                model.replay = None
        report = verify.worst([verify.compare(results[0], results[1], dtypes), *replay.reports()])
        reports = all_gather_json(self._mesh.groups.replica, [report.ok, report.max_abs_error])
        return verify.worst(verify.VerifyReport(*fields) for fields in reports)


def handle_of(model: Any) -> Handle:
    """Return the handle of a wrapped model or pipeline, or of a module that holds one, as DDP does.

    A deep copy, such as an EMA model, is wrapped too. It gets a handle of its own, which does not affect the original.
    """
    name = type(model).__name__
    parts = [model] if isinstance(model, nn.Module) else (getattr(model, "components", None) or {}).values()
    modules = dict.fromkeys(module for part in parts if isinstance(part, nn.Module) for module in part.modules())
    owners: list[_Owner] = [vars(module)[_OWNER] for module in modules if _OWNER in vars(module)]
    if not owners:
        raise UsageError(f"handle_of: this {name} is not parallelized, and holds no model that is")
    if len({(owner.handle, owner.mesh) for owner in owners}) > 1:
        raise UsageError(f"handle_of: this {name} holds models that have different handles. Pass one of those models")
    if owners[0].handle is not None:
        return owners[0].handle
    components = [component for owner in owners for component in owner.components]
    sparse = next((x.settings.sparse for x in components if isinstance(x, WrappedModel)), None)
    if isinstance(model, nn.Module):
        return Handle(components[0].model if len(owners) == 1 else model, owners[0].mesh, components, None, sparse)
    guidance = next((x.guidance for x in components if isinstance(x, WrappedModel) and swap.is_attached(model)), None)
    return Handle(model, owners[0].mesh, components, guidance, sparse)
