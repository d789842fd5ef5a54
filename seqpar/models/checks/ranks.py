"""What the ranks settle before each call of a model: what must be alike, and what all must know of any one."""

import collections
import json
import math
import operator
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ... import torch_private
from ...comm import Comm
from ...comm.agreement import Report, agree, share
from .. import fingerprint
from ..adapters import diffusers_compat
from ..modules import ModuleIndex
from . import devices, rng

_SAMPLED_TENSORS = 128

SAME_INPUTS = (
    "Every rank must hold the same weights and pass the same whole tensors: seed the model and the noise alike, "
    "and shard a dataloader by mesh.dp_rank, not over all ranks as accelerate's prepare() does"
)


class RankState(NamedTuple):
    """What one rank finds of its model. The ranks may differ in this."""

    non_stock_reason: str | None  # how it is not stock
    hooks: dict[str, int]  # what hooks see, by module
    global_hooks: bool


class AgreedState(NamedTuple):
    non_stock_reason: str | None
    hooks: dict[str, int]
    global_hooks: bool
    hooks_differ: bool = False
    generators_differ: bool = False


class WeightSampler:
    """Reading every weight in every call would cost too much. Samples, and torch's count of writes, say when to."""

    def __init__(self) -> None:
        self._versions: list[tuple[int, int | None]] = []
        self._calls: collections.Counter[int] = collections.Counter()  # by group: not all ranks make every call

    def sample_checksum(self, tensors: list[Tensor], comm: Comm) -> int:
        before, self._versions = self._versions, [(id(p), torch_private.version(p)) for p in tensors]
        changed = bytes(map(operator.ne, before, self._versions))
        # Only a write through `.data` goes uncounted. After the first call, a large model's tensors take turns.
        calls, turns = self._calls[comm.key], math.ceil(len(tensors) / _SAMPLED_TENSORS)
        self._calls[comm.key] += 1
        sampled = tensors[calls % turns :: turns] if calls and tensors and not any(changed) else tensors
        return zlib.crc32(changed + fingerprint.sample_checksum(sampled).encode())


def _resident(modules: ModuleIndex) -> list[Tensor]:
    """Between calls, weights that are streamed in may hold anything."""
    streamed = tuple(f"{path}." if path else "" for path, module in modules.customized.items() if _is_streamed(module))
    return [p for path, own in modules.parameters.items() if not f"{path}.".startswith(streamed) for p in own]


def _is_streamed(module: nn.Module) -> bool:
    ours = any(getattr(hook, "tokenwise", False) for hook in torch_private.hooks_of(module)[0].values())
    return ours or any(
        diffusers_compat.hook_kind(hook) == "group_offloading" for hook in diffusers_compat.hooks_of([module])
    )


def check_ranks_agree(
    comm: Comm,
    name: str,
    survey: Callable[[], tuple[dict[str, object], RankState]],
    weights: WeightSampler,
    modules: ModuleIndex,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> AgreedState:
    """`survey` gives the fields that must be alike, and this rank's view. It may raise `UsageError`."""
    if comm.size == 1:
        return AgreedState(*survey()[1])
    call, tensors = f"the call of {name}", _resident(modules)
    own: list[Any] = []

    def report() -> Report:
        devices.check_own_gpu(name, comm.device, modules, (args, kwargs))
        fields, view = survey()
        state = rng.checksum(comm.device)
        own.extend([*view, state])
        # A stock model draws no random numbers, and most programs that run one seed no global generator.
        summary = json.dumps([view, view.non_stock_reason and state])
        return fields | fingerprint.describe_inputs(args, kwargs), (
            zlib.crc32(summary.encode()),
            weights.sample_checksum(tensors, comm),
        )

    views, weight_checksums = map(set, zip(*agree(comm, call, report, SAME_INPUTS)))
    if len(weight_checksums) > 1:
        agree(comm, call, lambda: ({"the weights' checksum": fingerprint.full_checksum(tensors)}, ()), SAME_INPUTS)
    if len(views) == 1:
        return AgreedState(*own[:3])
    reasons, hooks, global_hooks, states = zip(*share(comm, own))
    union = {path: max(found.get(path, 0) for found in hooks) for path in sorted(set().union(*hooks))}
    differ = (any(x != found[0] for x in found) for found in (hooks, states))
    return AgreedState(next(filter(None, reasons), None), union, any(global_hooks), *differ)
