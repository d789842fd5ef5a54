"""What the three modes have in common: the steps of one call of a wrapped model."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn

from seqpar_kernels.errors import UsageError

from ... import torch_private
from ...mesh import Mesh
from ...schedulers.error_meter import ErrorMeter
from ...torch_private import eager
from ..adapters import diffusers_compat, patch_autograd
from ..call import ModelCall
from ..checks import rng
from ..checks.ranks import AgreedState
from ..extensions import SparseAttention
from ..fingerprint import leaves
from ..modules import ModuleIndex
from ..plan import Plan
from ..scope import CallScope, CurrentCall
from ..sharded.mean_gradients import average_gradient
from ..stats import ATTENTION, WARNING_THRESHOLD, CallStats, Work
from . import builtin_plans
from .gradients import GradientAverager
from .kept import KeptTensors

Forward = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
CallType = TypeVar("CallType", bound=ModelCall)

_GATHERS_IN_WARNING = 3


@dataclass(frozen=True)
class Settings:
    """The arguments of `parallelize` that apply to every call of a model."""

    plan: Plan | None
    follow: bool | None
    backend: str
    wire: str | None
    sparse: SparseAttention | None = None
    check_weights: bool = True
    error_meter: ErrorMeter = field(default_factory=ErrorMeter, compare=False)  # for 8-bit attention


@dataclass
class Invocation:
    """One call of a model, once the ranks have agreed on it. A mode may replace `args` and `kwargs`."""

    forward: Forward
    args: Args
    kwargs: Kwargs
    modules: ModuleIndex
    agreed: AgreedState
    is_function: bool = False  # whether `forward` is a function from `Handle.wrap`, and not the model's own
    traced_work: Work | None = None  # the work that earlier calls in this mode counted in compiled code
    kept: KeptTensors = field(default_factory=KeptTensors)


class Mode(ABC):
    """One way to spread a model over the mesh. A call goes through `prepare`, `run` and `finish`.

    Only the model's own code may be compiled. So a method that `execute` calls is either marked `@eager`, or
    `@eager(recursive=False)` if it goes on to call the model.
    """

    name: ClassVar[str]
    shards_gradients: ClassVar[bool] = False  # whether a parameter's gradient covers only this rank's tokens

    def __init__(
        self, model: nn.Module, mesh: Mesh, settings: Settings, current: CurrentCall, gradients: GradientAverager
    ) -> None:
        self.model, self.mesh, self.settings = model, mesh, settings
        self._current, self._gradients = current, gradients
        self._has_builtin_plan = builtin_plans.built_in_for(model) is not None

    @eager(recursive=False)
    def execute(self, invocation: Invocation) -> tuple[Any, CallStats]:
        with contextlib.ExitStack() as stack:
            scope = self._enter(invocation, stack)
            result = self.run(scope, invocation)
        self.finish(scope, invocation, result)
        return result, scope.call.stats

    @abstractmethod
    def prepare(self, invocation: Invocation, stack: contextlib.ExitStack) -> CallScope:
        """Make the model ready and return the call's scope. What is entered on `stack` lasts until `run` returns."""

    @eager(recursive=False)
    def run(self, scope: Any, invocation: Invocation) -> Any:
        """Call the model inside its scope, and return full tensors."""
        return invocation.forward(*invocation.args, **invocation.kwargs)

    @eager
    def finish(self, scope: Any, invocation: Invocation, result: Any) -> None:
        """Close the call, and get ready for its backward pass."""
        scope.call.stats.forward.close()
        if self.settings.sparse is not None:
            self.settings.sparse.end()
        if torch.is_grad_enabled():
            for output in self._outputs(invocation, result):
                # Editing a view in place takes its own node out of the graph, but not its base's.
                if (node := torch_private.base_of(output).grad_fn or output.grad_fn) is not None:
                    node.register_prehook(lambda _: self.before_backward(scope))
                    if not self.shards_gradients:  # a plan's joins average, and an output without one is a shard
                        average_gradient(output, self.mesh.groups.sequence.key)

    def _outputs(self, invocation: Invocation, result: Any) -> list[torch.Tensor]:
        """Return the tensors from which a loss may be computed after the call."""
        outputs = [x for _, x in leaves(result) if isinstance(x, torch.Tensor)]
        # What a hook on only some ranks has stored must not make those ranks communicate.
        return outputs if invocation.agreed.hooks_differ else outputs + invocation.kept.new_tensors()

    def before_backward(self, scope: CallScope) -> None:
        """Called when a backward pass reaches the model's output."""
        if torch.is_grad_enabled():
            raise UsageError(
                f"{type(self.model).__name__} is parallelized, so its gradients cannot be differentiated again, "
                "as create_graph=True and jvp require"
            )
        scope.call.stats.begin_backward()
        self._gradients.begin_backward()

    @abstractmethod
    def deactivate(self) -> None:
        """Undo the changes to the model that would disturb a call in another mode."""

    def remove(self) -> None:
        """Undo every change that this mode has made."""
        self.deactivate()

    def has_counted_attention(self, stats: CallStats) -> bool:
        """Return False if the attention ran where this mode cannot count it: in compiled code, or from a cache."""
        return stats.share(ATTENTION) is not None

    def warning(self, stats: CallStats, reason: str | None) -> tuple[str, str] | None:
        """Return a key and a message if the user should be told how the call ran. Each key is logged once."""
        if not (stats.is_below_threshold() and self.has_counted_attention(stats)):
            return None
        message = f"spread under {WARNING_THRESHOLD:.0%} of its work ({stats.shares()})"
        sites = stats.gather_sites()
        if sites:
            message += f". It gathered at {'; '.join(sites[:_GATHERS_IN_WARNING])}"
        if len(sites) > _GATHERS_IN_WARNING:
            message += f"; and at {len(sites) - _GATHERS_IN_WARNING} more"
        return self.name, message

    @eager
    def _enter(self, invocation: Invocation, stack: contextlib.ExitStack) -> CallScope:
        if torch.is_grad_enabled() and self.mesh.size > 1:
            self._gradients.watch(invocation.modules.all, on_shards=self.shards_gradients)
            if not self.shards_gradients:
                invocation.kept = KeptTensors(invocation.modules.all.values(), (invocation.args, invocation.kwargs))
        scope = self.prepare(invocation, stack)
        scope.context = functools.partial(self._context, scope, list(invocation.modules.customized.values()))
        stack.enter_context(self.settings.error_meter.measuring(self.mesh))
        stack.enter_context(scope.active())
        return scope

    def _new_call(self, cls: type[CallType], invocation: Invocation, wire: str | None, by_plan: bool) -> CallType:
        backend, sparse, modules = self.settings.backend, self.settings.sparse, invocation.modules
        if backend == "auto":
            backend = diffusers_compat.chosen_backend(modules.customized.values())
        if sparse is not None:
            given = builtin_plans.arguments_by_name(self.model, invocation.args, invocation.kwargs)
            sparse.begin(self.model, given, by_plan)
        stats = CallStats(modules.all, invocation.traced_work, self.mesh.count_bytes_sent)
        return cls(self.mesh, backend, wire, stats, sparse, self._has_builtin_plan, invocation.agreed.hooks_differ)

    def _share_rng(self, invocation: Invocation, stack: contextlib.ExitStack, with_torch: bool = True) -> None:
        """Make every rank draw what the first one does."""
        for states in (invocation.agreed.torch_states if with_torch else None, invocation.agreed.python_states):
            if states is not None:
                stack.enter_context(rng.using(states))

    @contextlib.contextmanager
    def _context(self, scope: CallScope, modules: list[nn.Module]) -> Iterator[None]:
        """Set up what must be in force whenever a part of the call runs or is recomputed."""
        patches = patch_autograd.patched() if scope.watches_autograd else contextlib.nullcontext()
        with self._current.set_to(scope), diffusers_compat.native_attention(modules), patches:
            yield

    def _keep_context_in_backward(self, scope: CallScope) -> None:
        """A checkpoint that is not torch's calls submodules again, and their wrappers must then find this scope."""
        stack = contextlib.ExitStack()
        stack.enter_context(scope.context())
        # The engine holds the callback, and with it the stack. If the pass fails, dropping them closes the stack too.
        torch_private.after_backward(stack.close)
