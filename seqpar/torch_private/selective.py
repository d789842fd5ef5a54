"""Selective checkpointing, which records the operators of a forward pass, and skips the saved ones when it recomputes.

It matches the two passes by counting each operator's calls, and a skipped operator does not write to its arguments. So
it must see neither a transfer, which fills a buffer in place, nor work that is done only in the first of the passes.
"""

import functools
from typing import Any

import torch
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from . import Function, _find, is_tracing

_FEATURE = "selective checkpointing"
_count_modes = _find("torch._C:_len_torch_dispatch_stack", _FEATURE)
_current_modes = _find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack", _FEATURE)
_pop_mode = _find("torch.utils._python_dispatch:_pop_mode", _FEATURE)
_push_mode = _find("torch.utils._python_dispatch:_push_mode", _FEATURE)


@functools.cache
def _mode_classes() -> tuple[type, ...]:
    return tuple(map(type, create_selective_checkpoint_contexts([])))


def is_policy_watching() -> bool:
    """Return whether eager code is running inside a selective checkpoint. In compiled code the policy only labels."""
    if torch.compiler.is_compiling() or not _count_modes() or is_tracing():
        return False
    return any(isinstance(mode, _mode_classes()) for mode in _current_modes())


def hidden_from_policy(function: Function) -> Function:
    """A decorator that hides a function's operators from selective checkpoints, so that they always run.

    Any other dispatch mode, such as a profiler's, still sees them.
    """

    @functools.wraps(function)
    def hidden(*args: Any, **kwargs: Any) -> Any:
        if not is_policy_watching():
            return function(*args, **kwargs)
        modes = _current_modes()
        _replace_modes([mode for mode in modes if not isinstance(mode, _mode_classes())])
        try:
            return function(*args, **kwargs)
        finally:
            _replace_modes(modes)

    return hidden  # type: ignore[return-value]


def _replace_modes(modes: list[Any]) -> None:
    while _count_modes():
        _pop_mode()
    for mode in modes:
        _push_mode(mode)
