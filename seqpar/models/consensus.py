"""What the ranks settle before each call of a model: what must be alike, and what all must know of any one."""

import collections
import json
import math
import operator
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from .. import torch_private
from ..comm import Comm
from ..comm.agreement import Report, agree, share
from . import devices, diffusers_glue, fingerprint, generators
from .modules import Modules

_SAMPLED_TENSORS = 128

SAME_INPUTS = (
    "Every rank must hold the same weights and pass the same whole tensors: seed the model and the noise alike, "
    "and shard a dataloader by mesh.dp_rank, not over all ranks as accelerate's prepare() does"
)


class View(NamedTuple):
    """What one rank finds of its model. The ranks may differ in this."""

    departure: str | None  # how it is not stock
    hooks: dict[str, int]  # what hooks see, by module
    global_hooks: bool


class Agreed(NamedTuple):
    departure: str | None
    hooks: dict[str, int]
    global_hooks: bool
    hooks_differ: bool = False
    generators_differ: bool = False


class Weights:
    """Reading every weight in every call would cost too much. Samples, and torch's count of writes, say when to."""

    def __init__(self) -> None:
        self._marks: list[tuple[int, int | None]] = []
        self._calls: collections.Counter[int] = collections.Counter()  # by group: not all ranks make every call

    def glance(self, tensors: list[Tensor], comm: Comm) -> int:
        before, self._marks = self._marks, [(id(p), torch_private.version(p)) for p in tensors]
        changed = bytes(map(operator.ne, before, self._marks))
        # Only a write through `.data` goes uncounted. After the first call, a large model's tensors take turns.
        calls, turns = self._calls[comm.key], math.ceil(len(tensors) / _SAMPLED_TENSORS)
        self._calls[comm.key] += 1
        sampled = tensors[calls % turns :: turns] if calls and tensors and not any(changed) else tensors
        return zlib.crc32(changed + fingerprint.of_samples(sampled).encode())


def _resident(modules: Modules) -> list[Tensor]:
    """Between calls, weights that are streamed in may hold anything."""
    streamed = tuple(f"{path}." * bool(path) for path, module in modules.special.items() if _is_streamed(module))
    return [p for path, own in modules.parameters.items() if not f"{path}.".startswith(streamed) for p in own]


def _is_streamed(module: nn.Module) -> bool:
    ours = any(getattr(hook, "tokenwise", False) for hook in torch_private.hooks_of(module)[0].values())
    return ours or any(diffusers_glue.family(hook) == "group_offloading" for hook in diffusers_glue.hooks_of([module]))


def reach(
    comm: Comm,
    name: str,
    survey: Callable[[], tuple[dict[str, object], View]],
    weights: Weights,
    modules: Modules,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Agreed:
    """`survey` gives the fields that must be alike, and this rank's view. It may raise `UsageError`."""
    if comm.size == 1:
        return Agreed(*survey()[1])
    call, tensors = f"the call of {name}", _resident(modules)
    own: list[Any] = []

    def report() -> Report:
        devices.check_own_gpu(name, comm.device, modules, (args, kwargs))
        fields, view = survey()
        state = generators.checksum(comm.device)
        own.extend([*view, state])
        # A stock model draws no random numbers, and most programs that run one seed no global generator.
        summary = json.dumps([view, view.departure and state])
        return fields | fingerprint.of_inputs(args, kwargs), (
            zlib.crc32(summary.encode()),
            weights.glance(tensors, comm),
        )

    views, glances = map(set, zip(*agree(comm, call, report, SAME_INPUTS)))
    if len(glances) > 1:
        agree(comm, call, lambda: ({"the weights' checksum": fingerprint.of_all(tensors)}, ()), SAME_INPUTS)
    if len(views) == 1:
        return Agreed(*own[:3])
    departures, hooks, global_hooks, states = zip(*share(comm, own))
    union = {path: max(found.get(path, 0) for found in hooks) for path in sorted(set().union(*hooks))}
    differ = (any(x != found[0] for x in found) for found in (hooks, states))
    return Agreed(next(filter(None, departures), None), union, any(global_hooks), *differ)
