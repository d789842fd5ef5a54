"""What seqpar knows about diffusers' attention backends and hooks. It imports diffusers only for a diffusers model."""

import collections
import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from seqpar_kernels.errors import UsageError

from ... import diffusers_private
from ...comm import Comm
from .. import origins

# Our backend for each prefix of diffusers' names. The first match counts. diffusers' other backends are exact kernels,
# which `auto` replaces.
_BACKENDS = {
    "flash_4": "fa4",
    "_flash_3_hub": "fa3_hub",
    "_flash_3_varlen_hub": "fa3_hub",
    "_flash": "fa3",
    "flash_hub": "auto",
    "flash_varlen_hub": "auto",
    "flash": "fa2",
    "_native_cudnn": "cudnn",
    "_native_math": "reference",
    "_native": "sdpa",
}

# The modules of diffusers.hooks whose hooks treat tokens independently, and decide from values that all ranks share.
# first_block_cache qualifies only inside `global_cache_decision`.
_TOKENWISE = {
    "faster_cache",
    "first_block_cache",
    "group_offloading",
    "layerwise_casting",
    "mag_cache",
    "pyramid_attention_broadcast",
    "taylorseer_cache",
}


def stock_name(module: object, method: str = "forward") -> str | None:
    """Return the name of the diffusers class that defines this object's `method`, or None if it is not diffusers'."""
    owners = (cls for cls in type(module).__mro__ if method in vars(cls) and "_seqpar_original" not in vars(cls))
    owner = next(owners, object)
    return owner.__name__ if owner.__module__.startswith("diffusers.") else None


def hooks_of(modules: Iterable[nn.Module]) -> list[Any]:
    """Return the diffusers `ModelHook`s that are registered on these modules."""
    registries = map(diffusers_private.hook_registry, modules)
    return [hook for registry in registries if registry is not None for hook in registry.hooks.values()]


def hook_kind(hook: object) -> str:
    """Return the name of the module in `diffusers.hooks` that defines this hook, such as "group_offloading"."""
    return type(hook).__module__.removeprefix("diffusers.hooks.")


def refuse_context_parallel(hooks: list[Any]) -> None:
    if any(hook_kind(hook) == "context_parallel" for hook in hooks):
        raise UsageError("the model already has diffusers' context parallelism; use that or seqpar, not both")


def users_hook_slots(modules: Iterable[nn.Module]) -> list[tuple[dict[Any, Any], Any]]:
    """Return a dict and a key for each `pre_forward` and `post_forward` of a user's own `ModelHook`."""
    references = [vars(reference) for module in modules for reference in diffusers_private.hook_references(module)]
    slots = [(reference, name) for reference in references for name in ("pre_forward", "post_forward")]
    return [(reference, name) for reference, name in slots if not origins.is_library(reference[name], ("diffusers",))]


def needs_whole_tokens(hooks: list[Any]) -> str | None:
    """Return the reason why one of these hooks must see all tokens, or None if none must."""
    for hook in hooks:
        if hook_kind(hook) not in _TOKENWISE or getattr(getattr(hook, "config", None), "calibrate", False):
            return f"its {type(hook).__name__} may look across tokens"
    return None


class BlockRegistration:
    """Tells diffusers' step caches about a class that `swap` has made, since they look a block up by its exact class.

    The entry leaves diffusers' registry when the last registration of that class is removed.
    """

    _counts: ClassVar[collections.Counter[type]] = collections.Counter()

    def __init__(self, cls: type) -> None:
        self._cls = cls
        self._counts[cls] += 1
        original = vars(cls).get("_seqpar_original")
        if original is not None and original.__module__.startswith("diffusers."):
            diffusers_private.describe_block_as(cls, original)

    def __deepcopy__(self, memo: dict[int, Any]) -> "BlockRegistration":
        return BlockRegistration(self._cls)

    def remove(self) -> None:
        self._counts[self._cls] -= 1
        if not self._counts[self._cls] and "_seqpar_original" in vars(self._cls):
            diffusers_private.forget_block(self._cls)


def _backends(modules: Iterable[nn.Module]) -> Iterator[tuple[Any, str]]:
    """Yield each processor that is set to a backend other than SDPA, with that backend's name."""
    for processor in dict.fromkeys(vars(module).get("processor") for module in modules):
        if (name := diffusers_private.attention_backend(processor)) != "native":
            yield processor, name


def chosen_backend(modules: Iterable[nn.Module]) -> str:
    """Return our name for the attention backend that the user chose in diffusers."""
    return next((_our_backend_name(name) for _, name in _backends(modules)), "auto")


def native_attention(modules: list[nn.Module]) -> contextlib.AbstractContextManager[None]:
    """Route diffusers' attention through SDPA, where we intercept it."""
    return diffusers_private.with_native_backend([processor for processor, _ in _backends(modules)])


def _our_backend_name(name: str) -> str:
    if "sage" in name:
        return "sage"
    return next((ours for start, ours in _BACKENDS.items() if name.startswith(start)), "auto")


@contextlib.contextmanager
def global_cache_decision(hooks: list[Any], comm: Comm) -> Iterator[None]:
    """Make diffusers' first-block cache decide from the tokens of all ranks, as it would on one device."""
    with contextlib.ExitStack() as stack:
        for hook in filter(diffusers_private.is_first_block_cache, hooks):
            should_compute = torch.compiler.disable(functools.partial(_should_compute, hook, comm))
            stack.enter_context(diffusers_private.deciding_with(hook, should_compute))
        yield


def _should_compute(hook: Any, comm: Comm, residual: Tensor) -> bool:
    before = hook.state_manager.get_state().head_block_residual
    if before is None:
        return True
    sums = torch.stack([x.detach().abs().sum(dtype=torch.float32) for x in (residual - before, before)])
    change, size = comm.gather(sums[None], 0, [1] * comm.size).sum(0)  # summed in one order on every rank
    return (change / size).item() > hook.threshold
