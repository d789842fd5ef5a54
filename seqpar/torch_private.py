"""The private names of torch that seqpar relies on. `tests/test_private_names.py` fails when a release moves one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, is_fake, unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "is_fake", "pytree", "unset_fake_temporarily"]

# torch.compiler.disable would import Dynamo, and with it Triton, along with seqpar.
eager = torch._disable_dynamo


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


def group_named(name: Any) -> Any:
    """The process group that a functional collective names."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def stands_for_plain(kind: type) -> bool:
    """Whether this subclass is what tracing puts in a plain tensor's place."""
    return issubclass(kind, FakeTensor | FunctionalTensor)


def hooks_of(module: nn.Module) -> tuple[dict[int, Any], ...]:
    """Those before and after the forward pass, then those of the backward pass. The dicts are the module's own."""
    return module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks


def global_hooks() -> tuple[dict[int, Any], ...]:
    m = nn.modules.module
    return m._global_forward_pre_hooks, m._global_forward_hooks, m._global_backward_pre_hooks, m._global_backward_hooks


def own_parameters(module: nn.Module) -> list[Tensor]:
    return [x for x in module._parameters.values() if x is not None]
