"""The exchange before each call of a model, in which the ranks check that their inputs, weights and settings match."""

import collections
import json
import math
import operator
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import diffusers_private, torch_private
from ...comm import Comm, generators
from ...comm.agreement import RankReport, all_gather_json, require_agreement
from ...torch_private.selective import hidden_from_policy
from .. import fingerprint, origins
from ..adapters import diffusers_compat
from ..modules import ModuleIndex
from . import devices, rng
from .inputs import InputChecksums

_SAMPLED_TENSORS = 128
_CODE_DTYPES = (torch.int8, torch.uint8, torch.int32, torch.float8_e4m3fn, torch.float8_e5m2)
_PYTHON_CHECKSUMS = 2**31  # that of Python's and NumPy's generators shares one int64 with a checksum of 32 bits

SAME_INPUTS = (
    "Every rank must hold the same weights and pass the same whole tensors: seed the model and the noise alike, "
    "or use mesh.broadcast(batch) and mesh.sync_rng(). Shard a dataloader by mesh.dp_rank, not over all ranks: "
    "with Accelerate, pass accelerator= to seqpar.init"
)


class RankState(NamedTuple):
    """What one rank finds in its own copy of the model. The ranks are allowed to differ in this."""

    non_stock_reason: str | None  # None if the model is stock
    hooks: dict[str, int]  # for each module that has a user's hook, `hooks.INPUTS` or `hooks.OUTPUT_TOO`
    global_hooks: bool
    may_draw: bool  # whether the call may draw random numbers


class AgreedState(NamedTuple):
    """The union of every rank's `RankState`, so that all ranks choose the same mode and gather in the same places."""

    non_stock_reason: str | None
    hooks: dict[str, int]
    global_hooks: bool
    hooks_differ: bool = False
    inputs: InputChecksums | None = None
    # The first rank's states of torch's generators, and of Python's and NumPy's, if the ranks differ in them.
    torch_states: rng.States | None = None
    python_states: rng.States | None = None


class WeightSampler:
    """Notices cheaply that the ranks' weights may differ, since reading every weight in every call costs too much."""

    def __init__(self) -> None:
        self._versions: list[tuple[int, int | None]] = []
        # counted for each group, because not all ranks make every call
        self._calls: collections.Counter[int] = collections.Counter()

    def sample_checksum(self, tensors: list[Tensor], comm: Comm) -> int:
        """Return a checksum of sampled values, and of which tensors' version counters changed since the last call."""
        before, self._versions = self._versions, [(id(p), torch_private.version(p)) for p in tensors]
        changed = bytes(map(operator.ne, before, self._versions))
        # Only a write through `.data` escapes the version counter. So after the first call, each call samples a
        # different subset of a large model's tensors.
        calls, turns = self._calls[comm.key], math.ceil(len(tensors) / _SAMPLED_TENSORS)
        self._calls[comm.key] += 1
        sampled = tensors[calls % turns :: turns] if calls and tensors and not any(changed) else tensors
        return zlib.crc32(changed + fingerprint.sample_checksum(sampled).encode())


def _resident(modules: ModuleIndex) -> list[Tensor]:
    """Return the tensors of the weights that every rank holds in full.

    Between calls, a weight that is streamed in may hold anything, and FSDP1 keeps a different part on each rank.
    """
    streamed = tuple(f"{path}." if path else "" for path, module in modules.customized.items() if _is_streamed(module))
    kept = [p for path, own in modules.parameters.items() if not f"{path}.".startswith(streamed) for p in own]
    for path, module in modules.all.items():
        buffers = torch_private.own_buffers(module)
        if any(map(_holds_codes, buffers)) and not f"{path}.".startswith(streamed):
            kept += buffers
    return [x for p in kept if not torch_private.is_in_fsdp1(p) for x in fingerprint.stored_tensors(p)]


def _holds_codes(buffer: Tensor) -> bool:
    """Some quantised layers keep their weights as buffers. Other buffers, such as running means, may differ."""
    return buffer.ndim == 2 and buffer.dtype in _CODE_DTYPES


def _replaced_forwards(modules: ModuleIndex) -> str:
    """Describe the layers whose `forward` the user's code has replaced, as a LoRA that runs beside the weights may."""
    paths = [path or "the model" for path, module in modules.customized.items() if _has_own_forward(module)]
    if len(paths) < 2:
        return paths[0] if paths else "none"
    return f"{paths[0]} and {len(paths) - 1} more (checksum {zlib.crc32(' '.join(paths).encode()):08x})"


def _has_own_forward(module: nn.Module) -> bool:
    """Offloading wraps a `forward` and does not replace it, and undoing a replacement leaves the class's own there."""
    forward = getattr(*diffusers_private.innermost_forward(module))
    of_the_class = origins.beneath_libraries(type(module).forward)
    return origins.beneath_libraries(forward) is not of_the_class and not origins.is_library(forward)


def _is_streamed(module: nn.Module) -> bool:
    ours = any(getattr(hook, "tokenwise", False) for hook in torch_private.hooks_of(module)[0].values())
    return ours or any(
        diffusers_compat.hook_kind(hook) == "group_offloading" for hook in diffusers_compat.hooks_of([module])
    )


@hidden_from_policy
def check_ranks_agree(
    comm: Comm,
    name: str,
    describe_rank: Callable[[], tuple[dict[str, object], RankState]],
    weights: WeightSampler | None,
    modules: ModuleIndex,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> AgreedState:
    """Raise on every rank unless all have the same inputs, weights and settings, and return their combined state.

    `describe_rank` returns the fields that must be equal, and this rank's state. It may raise `UsageError`.
    With no `weights`, those are not compared.
    """
    if comm.size == 1:
        return AgreedState(*describe_rank()[1][:3])
    call, named = f"the call of {name}", fingerprint.named_leaves(args, kwargs)
    passed = [x for x in named.values() if isinstance(x, nn.Module) and x not in modules.all.values()]
    indexes = [] if weights is None else [modules, *map(ModuleIndex, passed)]
    tensors = [p for index in indexes for p in _resident(index)]
    own: list[Any] = []
    inputs = InputChecksums([])

    def report() -> RankReport:
        nonlocal inputs
        devices.check_own_gpu(name, comm.device, modules, list(named.values()))
        fields, rank_state = describe_rank()
        fields["the layers whose forward is replaced"] = _replaced_forwards(modules)
        inputs = InputChecksums(list(fingerprint.readable_tensors(named).values()))
        state = rng.checksums(generators.of_torch(comm.device))
        own.extend([*rank_state, state])
        # Most programs that run a stock model do not seed the global generators, and it does not use them.
        summary = zlib.crc32(json.dumps([rank_state, rank_state.may_draw and state]).encode())
        of_python = hash(tuple(rng.checksums(generators.of_python_and_numpy()))) % _PYTHON_CHECKSUMS
        values = hash((inputs.digest, 0 if weights is None else weights.sample_checksum(tensors, comm)))
        described = fingerprint.describe_leaves(named, with_checksums=False)
        return fields | described, (summary * _PYTHON_CHECKSUMS + of_python, values)

    def report_in_full() -> RankReport:
        fields = fingerprint.describe_leaves(named, with_checksums=True)
        return fields | {"the weights' checksum": fingerprint.full_checksum(tensors)}, ()

    packed, value_checksums = zip(*require_agreement(comm, call, report, SAME_INPUTS))
    summaries, python_checksums = zip(*(divmod(number, _PYTHON_CHECKSUMS) for number in packed))
    if _differ(value_checksums):
        require_agreement(comm, call, report_in_full, SAME_INPUTS)
        inputs.restart()
    reasons, hooks, global_hooks, may_draw, states = zip(*(all_gather_json(comm, own) if _differ(summaries) else [own]))
    union = {path: max(found.get(path, 0) for found in hooks) for path in sorted(set().union(*hooks))}
    agreed = AgreedState(next(filter(None, reasons), None), union, any(global_hooks), _differ(hooks), inputs)
    if any(may_draw) and _differ(states):
        agreed = agreed._replace(torch_states=rng.first_ranks_torch_states(comm))
    if any(may_draw) and _differ(python_checksums):
        agreed = agreed._replace(python_states=rng.first_ranks_python_states(comm, python_checksums[0]))
    return agreed


def _differ(values: Sequence[Any]) -> bool:
    return any(value != values[0] for value in values)
