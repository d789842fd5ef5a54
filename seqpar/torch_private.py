"""The private names of torch that seqpar relies on. `tests/test_private_names.py` fails when a release moves one."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, is_fake, unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["TorchDispatchMode", "is_fake", "pytree", "unset_fake_temporarily"]

# torch.compiler.disable would import Dynamo, and with it Triton, along with seqpar.
eager = torch._disable_dynamo

# The function itself, whatever has since been assigned to its public name.
scaled_dot_product_attention = torch._C._nn.scaled_dot_product_attention

OPERATOR_TYPES = frozenset((torch._ops.OpOverload, torch._ops.OpOverloadPacket))

no_torch_function = torch._C._disabled_torch_function_impl


def active_ddp() -> DistributedDataParallel | None:
    """The DDP wrapper whose forward pass is running."""
    return DistributedDataParallel._get_active_ddp_module()


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when the backward pass in progress ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def allow_side_effects(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)` while Dynamo traces, with its checks on side effects inside a checkpoint switched off."""
    return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *args)


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def is_traced_checkpoint(function: Any) -> bool:
    """Whether this is what Dynamo shows a mode in place of `torch.utils.checkpoint.checkpoint`."""
    return function is torch.ops.higher_order.tag_activation_checkpoint


def takes_functions(function: Any) -> bool:
    """Whether this is one of the operators behind `torch.cond`, `while_loop` and FlexAttention."""
    known = torch.ops.higher_order
    return function is known.cond or function is known.while_loop or function is known.flex_attention


def uncompiled(function: Any) -> Any:
    """The function that `torch.compile` was given, or else `function` itself."""
    return getattr(function, "_torchdynamo_orig_callable", function)


def group_named(name: Any) -> Any:
    """The process group that a functional collective names."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def wrapper(cls: Any, shape: Any, stride: Any, offset: int, dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a tensor subclass that has no memory. C++ that asks for its address raises."""
    self = Tensor._make_wrapper_subclass(cls, shape, stride, offset, dtype=dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(self)
    return self


def set_geometry(x: Tensor, shape: Any, stride: Any, offset: int) -> None:
    """Change what such a wrapper shows."""
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        torch.ops.aten.as_strided_(x, shape, stride, offset)


def version(x: Tensor) -> int | None:
    """How often it has been written; inference mode does not count."""
    return None if x.is_inference() else x._version


def base_of(x: Tensor) -> Tensor:
    return x if x._base is None else x._base


def stands_for_plain(kind: type) -> bool:
    """Whether this subclass is what tracing puts in a plain tensor's place."""
    return issubclass(kind, FakeTensor | FunctionalTensor)


def arguments_of(operator: Any) -> list[Any]:
    return operator._schema.arguments


def is_composite(operator: Any) -> bool:
    """Whether it is only other operators, with no kernel of its own for a GPU."""
    return operator._can_decompose() and not operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CUDA)


def keep_in_order(operator: Any) -> None:
    """The compiler may neither reorder, repeat nor drop the calls of this custom operator."""
    operator.register_effect(torch._library.effects.EffectType.ORDERED)


def is_custom_op(function: Any) -> bool:
    if isinstance(function, torch._ops.OpOverload):
        return function.namespace != "aten"
    return isinstance(function, torch._ops.OpOverloadPacket) and not function._qualified_op_name.startswith("aten::")


def is_tracing() -> bool:
    """Whether torch.compile is running this code on tensors without data."""
    return torch._guards.TracingContext.try_get() is not None


def is_tracing_again() -> bool:
    """Whether it is, and for a graph that Dynamo has already been through."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is not None


@contextlib.contextmanager
def flagged_as_compiling() -> Iterator[None]:
    """Before torch 2.13, `torch.compiler.is_compiling()` is false in code that Dynamo does not itself read."""
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


@contextlib.contextmanager
def outside_modes() -> Iterator[None]:
    """Unseen by tracing, fake tensors and profiling modes."""
    with _disable_current_modes():
        yield


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_transformed() -> bool:
    """Under forward-mode differentiation, or one of torch.func's transforms."""
    return torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def hooks_of(module: nn.Module) -> tuple[dict[int, Any], ...]:
    """Those before and after the forward pass, then those of the backward pass. The dicts are the module's own."""
    return module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks


def settle_hook_order(module: nn.Module) -> None:
    """Call after `prepend=True`. Torch 2.11's compiler finds hooks by the order of adding, not of running."""
    for hooks in hooks_of(module):
        for key in list(hooks):
            hooks[key] = hooks.pop(key)


def global_hooks() -> tuple[dict[int, Any], ...]:
    m = nn.modules.module
    return m._global_forward_pre_hooks, m._global_forward_hooks, m._global_backward_pre_hooks, m._global_backward_hooks


def own_parameters(module: nn.Module) -> list[Tensor]:
    return [x for x in module._parameters.values() if x is not None]


def count_gradient_hooks(x: Tensor) -> int:
    return len(x._backward_hooks or ())


def hook_first(x: Tensor, hook: Callable[..., Any]) -> Any:
    """`x.register_hook(hook)`, but ahead of the hooks that it has."""
    handle = x.register_hook(hook)
    hooks: Any = x._backward_hooks
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)
    return handle


def watch_checkpoints(adapt: Callable[[Callable[..., Any]], tuple[Callable[..., Any], bool]]) -> None:
    """From now on, `adapt(recompute)` gives what a non-reentrant checkpoint runs, and whether that may stop early."""
    frame: Any = torch.utils.checkpoint._CheckpointFrame
    original = frame.__init__

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        self.recompute_fn, may_stop = adapt(self.recompute_fn)
        self.early_stop = self.early_stop and may_stop

    frame.__init__ = init


def watch_autograd_functions(around: Callable[..., Any]) -> None:
    """From now on, `around(cls, apply, args, kwargs)` runs for each `autograd.Function`'s `apply`."""
    base: Any = torch.autograd.function._SingleLevelFunction  # beneath `apply` methods that are already bound

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return around(cls, super(base, cls).apply, args, kwargs)

    base.apply = classmethod(apply)
