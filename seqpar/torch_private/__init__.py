"""The private names of torch that seqpar relies on, in one place. `patches.py` has those that it replaces.

If a release of torch moves one, `import seqpar` still works: the function that needs the name raises an error that says
which name and which feature. `tests/test_private_names.py` checks that each name still does what we need.
"""

import contextlib
import pkgutil
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

Function = TypeVar("Function", bound=Callable[..., Any])

_WRAPPING, _FOLLOWING, _TRAINING = "seqpar.parallelize", "following a model's tokens", "training a wrapped model"
_COMPILING, _RANK_CHECKS = "torch.compile with seqpar", "comparing the ranks' arguments"


class _Missing:
    """Takes the place of a name that this release of torch lacks, and raises when it is used."""

    def __init__(self, name: str, feature: str) -> None:
        self._name, self._feature = name.replace(":", "."), feature

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"{self._feature} needs {self._name}, which torch {torch.__version__} does not have. "
            "Upgrade seqpar, or install a release of torch that it supports"
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # introspection, such as inspect's and copy's
            raise AttributeError(name)
        self()


def _find(name: str, feature: str) -> Any:
    """Return the object named as "module:attribute", or a `_Missing` in its place."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return _Missing(name, feature)


def _needs(feature: str, *names: str) -> Callable[[Function], Function]:
    """Replace a function with a `_Missing` if torch lacks one of these names. It adds no cost to a call."""

    def decorate(function: Any) -> Any:
        found = (_find(name, feature) for name in names)
        return next((x for x in found if isinstance(x, _Missing)), function)

    return decorate


pytree = _find("torch.utils._pytree:", _WRAPPING)
TorchDispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode", "counting operators")
is_fake = _find("torch._subclasses.fake_tensor:is_fake", "attention over several ranks")
FakeTensorMode = _find("torch._subclasses.fake_tensor:FakeTensorMode", "a dry run of a pipeline")
FakeTensor = _find("torch._subclasses.fake_tensor:FakeTensor", "a dry run of a pipeline")
unset_fake_temporarily = _find("torch._subclasses.fake_tensor:unset_fake_temporarily", _RANK_CHECKS)
no_torch_function = _find("torch._C:_disabled_torch_function_impl", _FOLLOWING)

# The functions themselves, whatever has since been assigned to their public names. ZeRO-3 replaces `linear`.
linear = _find("torch._C:_nn.linear", _WRAPPING)
scaled_dot_product_attention = _find("torch._C:_nn.scaled_dot_product_attention", _WRAPPING)

OPERATOR_TYPES = frozenset(_find(f"torch._ops:{name}", _WRAPPING) for name in ("OpOverload", "OpOverloadPacket"))

_disable_dynamo = _find("torch:_disable_dynamo", _WRAPPING)


def eager(function: Any = None, recursive: bool = True) -> Any:
    """A decorator that keeps Dynamo out of a function, and unless `recursive=False`, out of all that it calls.

    `torch.compiler.disable` does the same, but would import Dynamo, and with it Triton, along with seqpar.
    """
    if function is None:
        return lambda function: eager(function, recursive)
    return _disable_dynamo if isinstance(_disable_dynamo, _Missing) else _disable_dynamo(function, recursive)


@_needs(_TRAINING, "torch.nn.parallel:DistributedDataParallel._get_active_ddp_module")
def active_ddp() -> DistributedDataParallel | None:
    """Return the DDP wrapper whose forward pass is running, if any."""
    return DistributedDataParallel._get_active_ddp_module()


def averaged_by_ddp(ddp: Any) -> list[Tensor]:
    """Return the parameters whose gradients this DDP wrapper is known to average exactly."""
    trained = list({id(p): p for p in ddp._module_parameters if p.requires_grad}.values())
    # Its reducer holds those that were trainable when it was made, and a communication hook may do anything.
    unchanged = ddp.logger and len(trained) == ddp.logger._get_ddp_logging_data().ints_map["num_parameter_tensors"]
    return trained if unchanged and not ddp._comm_hooks else []


def is_in_fsdp1(x: Tensor) -> bool:
    """Return whether this is a flat parameter of FullyShardedDataParallel, or one of the parameters inside one."""
    return is_flat_parameter(x) or getattr(x, "_fsdp_flattened", False)


def is_flat_parameter(x: Tensor) -> bool:
    return getattr(x, "_is_flat_param", False)


def fsdp1_unit(module: Any) -> tuple[Tensor, Any] | None:
    """Return a FullyShardedDataParallel module's flat parameter, and the group that averages it exactly, if any."""
    if "_fsdp_wrapped_module" not in module._modules or module._flat_param is None:
        return None
    return module._flat_param, None if module._comm_hook else module.process_group


@_needs(_TRAINING, "torch.autograd:_is_checkpoint_valid")
def is_accumulating() -> bool:
    """Return whether the pass in progress is a plain `backward()`, and not `autograd.grad` or one with `inputs=`."""
    return torch.autograd._is_checkpoint_valid()


@_needs(_TRAINING, "torch.autograd:Variable._execution_engine.queue_callback")
def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when the backward pass in progress ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def allow_side_effects(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function(*args)` while Dynamo traces, with its checks on side effects inside a checkpoint switched off."""
    # `_needs` would import Dynamo along with seqpar.
    if not hasattr(torch._dynamo.utils, "_disable_side_effect_safety_checks_for_current_subtracer"):
        _Missing("torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer", _COMPILING)()
    return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *args)


@_needs(_WRAPPING, "torch.nn:Module._compiled_call_impl")
def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def is_traced_checkpoint(function: Any) -> bool:
    """Return whether this is what Dynamo shows a function mode in place of `torch.utils.checkpoint.checkpoint`."""
    return function is torch.ops.higher_order.tag_activation_checkpoint


def is_higher_order_op(function: Any) -> bool:
    """Return whether this is the operator behind `torch.cond`, `while_loop` or FlexAttention."""
    known = torch.ops.higher_order
    return function is known.cond or function is known.while_loop or function is known.flex_attention


def uncompiled(function: Any) -> Any:
    """The function that `torch.compile` was given, or else `function` itself."""
    return getattr(function, "_torchdynamo_orig_callable", function)


@_needs("counting transfers", "torch.distributed.distributed_c10d:_resolve_process_group")
def group_named(name: Any) -> Any:
    """The process group that a functional collective names."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)


@_needs(
    _FOLLOWING,
    "torch:Tensor._make_wrapper_subclass",
    "torch._C:_set_throw_on_mutable_data_ptr",
    "torch._C:_disabled_torch_function_impl",
)
def wrapper(cls: Any, shape: Any, stride: Any, offset: int, dtype: torch.dtype, device: torch.device) -> Any:
    """Create an instance of a tensor subclass that has no memory. C++ code that asks for its address raises."""
    self = Tensor._make_wrapper_subclass(cls, shape, stride, offset, dtype=dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(self)
    return self


@_needs(_FOLLOWING, "torch._C:_DisableTorchDispatch", "torch._C:_AutoDispatchBelowADInplaceOrView")
def set_shape_and_strides(x: Tensor, shape: Any, stride: Any, offset: int) -> None:
    """Change in place the shape, strides and offset that a tensor made by `wrapper` reports."""
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        torch.ops.aten.as_strided_(x, shape, stride, offset)


@_needs(_WRAPPING, "torch:Tensor._version")
def version(x: Tensor) -> int | None:
    """Return how many times `x` has been written in place, or None for an inference tensor, which has no counter."""
    return None if x.is_inference() else x._version


@_needs(_FOLLOWING, "torch._C:_storage_Use_Count", "torch:Tensor._use_count")
def has_no_other_alias(x: Any, view: Any) -> bool:
    """Return whether only `x` and this view of it (or None) use its memory, and `swap_tensors` will take them."""
    tensors = [x] if view is None else [x, view]
    lone = torch.empty(1, device="cpu")
    users, of_lone = (torch._C._storage_Use_Count(each.untyped_storage()._cdata) for each in (x, lone))
    held_by_view = view is not None and view._base is x  # an inference tensor's view does not keep its base
    is_held = x._use_count() > 1 + held_by_view or (view is not None and view._use_count() > 1)
    return users - of_lone == len(tensors) - 1 and not is_held and not any(map(weakref.getweakrefs, tensors))


@_needs(_TRAINING, "torch:Tensor._base")
def base_of(x: Tensor) -> Tensor:
    """Return the tensor that `x` is a view of, or `x` itself."""
    return x if x._base is None else x._base


@_needs(
    "following or fuse_norms",
    "torch._subclasses.fake_tensor:FakeTensor",
    "torch._subclasses.functional_tensor:FunctionalTensor",
)
def is_tracing_subclass(kind: type) -> bool:
    """Return whether this is a subclass that tracing uses in place of a plain tensor."""
    subclasses = torch._subclasses
    return issubclass(kind, subclasses.fake_tensor.FakeTensor | subclasses.functional_tensor.FunctionalTensor)


def arguments_of(operator: Any) -> list[Any]:
    return operator._schema.arguments


@_needs(_FOLLOWING, "torch._ops:OpOverload._can_decompose", "torch._C:DispatchKey")
def is_composite(operator: Any) -> bool:
    """Return whether the operator decomposes into others, and has no CUDA kernel of its own."""
    return operator._can_decompose() and not operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CUDA)


def keep_in_order(operator: Any) -> Any:
    """Stop the compiler from reordering, repeating or dropping calls of this custom operator, and return it."""
    ordered = _find("torch._library.effects:EffectType.ORDERED", "compiling a followed model")
    if isinstance(ordered, _Missing):
        return ordered
    operator.register_effect(ordered)
    return operator


@_needs(_WRAPPING, "torch._ops:OpOverload", "torch._ops:OpOverloadPacket")
def is_custom_op(function: Any) -> bool:
    if isinstance(function, torch._ops.OpOverload):
        return function.namespace != "aten"
    return isinstance(function, torch._ops.OpOverloadPacket) and not function._qualified_op_name.startswith("aten::")


def operator_name(operator: Any) -> str:
    """Return "namespace.name" for an operator, one of its overloads, or what `torch.library.custom_op` returns."""
    return ".".join(str(getattr(operator, "_opoverload", operator)).split(".")[:2])


@_needs(_FOLLOWING, "torch._library.custom_ops:OPDEFS")
def python_body(operator: Any, device_type: str) -> Callable[..., Any] | None:
    """Return the function that was given to `torch.library.custom_op`, if that is what runs on this kind of device."""
    found: Any = torch._library.custom_ops.OPDEFS.get(operator_name(operator).replace(".", "::"))
    return found._init_fn if found is not None and set(found._backend_fns) in ({None}, {device_type}) else None


@_needs("gathering shards", "torch._guards:TracingContext.try_get")
def is_tracing() -> bool:
    """Return whether torch.compile is running this code on tensors without data."""
    return torch._guards.TracingContext.try_get() is not None


@_needs(_FOLLOWING, "torch._C:_get_dispatch_mode", "torch._C:_TorchDispatchModeKey.FUNCTIONAL")
def is_tracing_again() -> bool:
    """Return whether AOTAutograd is tracing a graph that Dynamo has already traced."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is not None


@_needs(_COMPILING, "torch.compiler:_is_compiling_flag")
@contextlib.contextmanager
def flagged_as_compiling() -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` true. Before torch 2.13, it is false wherever Dynamo does not trace."""
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


@_needs(_WRAPPING, "torch.utils._python_dispatch:_disable_current_modes")
@contextlib.contextmanager
def outside_modes() -> Iterator[None]:
    """Hide the block's operators from tracing, fake tensors and any other dispatch mode."""
    with torch.utils._python_dispatch._disable_current_modes():
        yield


@_needs(_FOLLOWING, "torch._C:_current_graph_task_id")
def in_backward() -> bool:
    return backward_pass_id() != -1


@_needs(_TRAINING, "torch._C:_current_graph_task_id")
def backward_pass_id() -> int:
    """Return a number that identifies the backward pass in progress, or -1 outside one."""
    return torch._C._current_graph_task_id()


@_needs(_WRAPPING, "torch.autograd.forward_ad:_current_level", "torch._C:_are_functorch_transforms_active")
def is_transformed() -> bool:
    """Return whether forward-mode differentiation, or one of torch.func's transforms, is active."""
    return torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def hooks_of(module: nn.Module) -> tuple[dict[int, Any], ...]:
    """Return the module's own dicts of forward pre-hooks, forward hooks, backward pre-hooks and backward hooks."""
    return module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks


def fix_hook_order(module: nn.Module) -> None:
    """Call this after `prepend=True`, because torch 2.11's compiler runs hooks in the order of their registration."""
    for hooks in hooks_of(module):
        for key in list(hooks):
            hooks[key] = hooks.pop(key)


@_needs(
    _WRAPPING,
    "torch.nn.modules.module:_global_forward_pre_hooks",
    "torch.nn.modules.module:_global_forward_hooks",
    "torch.nn.modules.module:_global_backward_pre_hooks",
    "torch.nn.modules.module:_global_backward_hooks",
)
def global_hooks() -> tuple[dict[int, Any], ...]:
    """Return the dicts of hooks that run for every module, in the order of `hooks_of`."""
    m = nn.modules.module
    return m._global_forward_pre_hooks, m._global_forward_hooks, m._global_backward_pre_hooks, m._global_backward_hooks


def own_parameters(module: nn.Module) -> list[Tensor]:
    return [x for x in module._parameters.values() if x is not None]


def own_buffers(module: nn.Module) -> list[Tensor]:
    """Return those that its state dict holds."""
    transient = module._non_persistent_buffers_set
    return [x for name, x in module._buffers.items() if x is not None and name not in transient]


@_needs(_TRAINING, "torch:Tensor._backward_hooks", "torch:Tensor._post_accumulate_grad_hooks")
def count_gradient_hooks(x: Tensor, counts: Callable[[Any], bool] = callable) -> int:
    """Return how many hooks see the gradient of `x`, among those for which `counts` is true."""
    kinds = x._backward_hooks, x._post_accumulate_grad_hooks
    return sum(counts(hook) for hooks in kinds for hook in (hooks or {}).values())


@_needs(_TRAINING, "torch:Tensor._backward_hooks")
def hook_first(x: Tensor, hook: Callable[..., Any]) -> Any:
    """Register a gradient hook on `x` that runs before the hooks that it already has."""
    handle = x.register_hook(hook)
    hooks: Any = x._backward_hooks
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)
    return handle


@contextlib.contextmanager
def uncounted_group(salt: int) -> Iterator[None]:
    """Keep a process group that only its members make out of the count from which torch names groups.

    From torch 2.14 it is counted, so the other ranks fall behind, and the next group that all of them make hangs.
    There the count also tells groups with the same members apart, which `salt` does meanwhile.
    """
    world = torch.distributed.distributed_c10d._world
    count = world.group_count
    world.group_count = salt
    try:
        yield
    finally:
        world.group_count = count
