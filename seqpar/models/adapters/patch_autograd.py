"""Show checkpoints, `autograd.Function`s and saved-tensor hooks to the current scope, as function modes do not.

The patches of torch are in place only while a wrapped model's call, or a recomputed part of one, is running on
some thread. On any other thread they change nothing.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ... import torch_private
from ...torch_private import patches
from ..scope import current_scope
from ..sharded import saving

_lock = threading.RLock()  # the garbage collector may end a block that a failed backward pass left open
_undo: list[Callable[[], None]] = []
_users = 0


@contextlib.contextmanager
def patched() -> Iterator[None]:
    """Keep the patches in place inside this block. The last block to end, on any thread, restores torch."""
    global _users
    try:
        with _lock:
            _users += 1
            if _users == 1:
                _undo.append(patches.patch_checkpoints(_adapt_checkpoint))
                _undo.append(patches.patch_autograd_functions(_apply_function))
                _undo.append(patches.patch_saved_tensor_hooks(_adapt_saved_tensor_hooks))
        yield
    finally:
        with _lock:
            _users -= 1
            while _undo and not _users:
                _undo.pop()()


def _adapt_checkpoint(recompute: Callable[..., Any]) -> tuple[Callable[..., Any], bool]:
    """If the ranks' hooks differ, they save different tensors, so a recomputation must not stop early."""
    scope = current_scope()
    if scope is None or torch_private.is_tracing():
        return recompute, True
    return scope.for_recomputation(recompute), not scope.call.hooks_differ


def _adapt_saved_tensor_hooks(hooks: patches.SavedTensorHooks) -> patches.SavedTensorHooks:
    scope = current_scope()
    return saving.for_shards(hooks) if scope is not None and scope.follows and not torch_private.is_tracing() else hooks


def _apply_function(cls: type, apply: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    scope = current_scope()
    if scope is None or torch_private.is_tracing():
        return apply(*args, **kwargs)
    if cls is torch.utils.checkpoint.CheckpointFunction:
        return apply(scope.for_recomputation(args[0]), *args[1:], **kwargs)
    return scope.apply(cls, apply, args, kwargs)
