"""The private names of torch that seqpar relies on. `tests/test_private_names.py` fails when a release moves one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import is_fake, unset_fake_temporarily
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
