"""Make Hugging Face's Accelerate treat each replica as one process.

Accelerate keeps one state for the whole process, and `set_seed` and its schedulers read that state and no accelerator.
So its classes are patched, and each patch acts only while that state holds a `Replica`. `PartialState`, from which the
collectives and `is_main_process` take their ranks, goes on describing the real processes.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from seqpar_kernels.contract import describe_value
from seqpar_kernels.errors import UsageError

from . import generators
from .agreement import all_gather_json
from .base import Comm
from .values import broadcast_value

_IN_STATE = "seqpar_replica"
_NOT_FOR = ("MEGATRON_LM", "XLA")


@dataclass
class Replica:
    """This rank's replica, whose ranks are neighbours."""

    comm: Comm
    index: int
    count: int
    is_paused: Callable[[], bool]  # whether this rank is working alone, and so must not wait for the others
    first_gpu: int | None = None  # the device's index on the replica's first rank
    state_name: str | None = None  # while a state is saved or loaded, the name of the file for this rank's generators


def check(accelerator: Any) -> None:
    """Raise unless this is an accelerator that has yet to prepare anything that depends on the number of processes."""
    library: Any = sys.modules.get("accelerate")
    if library is None or not isinstance(accelerator, library.Accelerator):
        raise UsageError(f"accelerator must be an accelerate.Accelerator, got {describe_value(accelerator)}")
    if accelerator._dataloaders or accelerator._schedulers:
        raise UsageError("accelerator has already prepared a loader or a scheduler. Call seqpar.init before prepare")
    if accelerator.distributed_type.name in _NOT_FOR or getattr(accelerator, "torch_device_mesh", None) is not None:
        raise UsageError("accelerator divides the ranks by itself. Leave out parallelism_config, Megatron-LM and XLA")


def check_world(world: Comm) -> None:
    processes = sys.modules["accelerate"].PartialState().num_processes
    if processes != world.size:
        raise UsageError(
            f"accelerator has joined {processes} of the job's {world.size} ranks. Start the job with accelerate launch "
            "or torchrun, and on CPUs pass Accelerator(cpu=True)"
        )


def treat_as_one_process(accelerator: Any, replica: Replica) -> None:
    """Every rank must call this. It also gives each replica its first rank's generators."""
    vars(accelerator.state).pop(_IN_STATE, None)
    if replica.comm.size == 1:
        return
    _patch_accelerate()
    replica.first_gpu = all_gather_json(replica.comm, replica.comm.device.index)[0]
    vars(accelerator.state)[_IN_STATE] = _Shared(replica)
    state = type(accelerator.state)()
    if {(x.num_processes, x.process_index) for x in (accelerator, state)} != {(replica.count, replica.index)}:
        raise RuntimeError("this release of accelerate counts its processes in a way that seqpar does not know")
    generators.synchronize(replica.comm)


@dataclass
class _Shared:
    """Keeps the replica out of a pickled accelerator, since a process group cannot leave its process."""

    replica: Replica | None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Shared, (None,)


def _replica() -> Replica | None:
    shared = sys.modules["accelerate.state"].AcceleratorState._shared_state.get(_IN_STATE)
    return shared and shared.replica


@functools.cache
def _patch_accelerate() -> None:
    from accelerate import Accelerator
    from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
    from accelerate.state import AcceleratorState
    from accelerate.utils import DeepSpeedPlugin

    AcceleratorState.num_processes = _state_property("num_processes", lambda x: x.count)
    AcceleratorState.process_index = _state_property("process_index", lambda x: x.state_name or x.index)
    for name in ("num_processes", "process_index"):
        setattr(Accelerator, name, property(_patched(getattr(Accelerator, name).fget, _real_while_saving(name))))
    Accelerator.is_last_process = property(_patched(Accelerator.is_last_process.fget, _is_last_process))
    methods: list[tuple[type, str, Callable[..., Any]]] = [
        (Accelerator, "gather", _gather),
        (Accelerator, "gather_for_metrics", _gather_for_metrics),
        (Accelerator, "reduce", _reduce),
        (Accelerator, "split_between_processes", _split_between_processes),
        (Accelerator, "save_state", _save_state),
        (Accelerator, "load_state", _load_state),
        (DataLoaderShard, "__iter__", functools.partial(_batches, send=True)),
        (DataLoaderDispatcher, "__iter__", functools.partial(_batches, send=False)),  # it sends its batches itself
        (DataLoaderDispatcher, "__init__", _init_dispatcher),
        (DeepSpeedPlugin, "deepspeed_config_process", _fill_deepspeed_config),
    ]
    for cls, name, replacement in methods:
        setattr(cls, name, _patched(getattr(cls, name), replacement))


def _patched(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    """Return a method that calls `replacement(replica, original, self, ...)` while there is a replica."""

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        replica = _replica()
        return original(*args, **kwargs) if replica is None else replacement(replica, original, *args, **kwargs)

    return method


def _state_property(name: str, of_replica: Callable[[Replica], Any]) -> property:
    """A property takes precedence over the value in the state's dict, which every `AcceleratorState()` rewrites."""

    def get(state: Any) -> Any:
        if (replica := _replica()) is not None:
            return of_replica(replica)
        return vars(state)[name] if name in vars(state) else state.__getattr__(name)

    return property(get, lambda state, value: vars(state).update({name: value}))


def _real_while_saving(name: str) -> Callable[..., int]:
    """FSDP's part of a saved state has a shard for each real process."""
    return lambda replica, original, self: vars(self.state)[name] if replica.state_name else original(self)


def _is_last_process(replica: Replica, original: Callable[..., Any], self: Any) -> bool:
    return replica.index == replica.count - 1 and replica.comm.rank == replica.comm.size - 1


# Loaders


def _batches(replica: Replica, original: Callable[..., Any], loader: Any, send: bool) -> Iterator[Any]:
    """Every rank reads its replica's batches, and then takes the first rank's batch and generators.

    A data set may draw from a seed of its own, and the first rank may have drawn numbers for a validation.
    """
    if not replica.is_paused():
        generators.synchronize(replica.comm)
    for batch in original(loader):
        if send and not replica.is_paused():
            try:
                batch = broadcast_value(replica.comm, batch)
            except UsageError:  # It holds objects such as images. If they differ, the model's call says so.
                send = False
        if not replica.is_paused():
            generators.synchronize(replica.comm)
        yield batch


def _init_dispatcher(replica: Replica, original: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> None:
    """This loader reads on process 0, sends that to all, and takes the slice with the number of its process."""
    original(loader, *args, **kwargs)
    real, take_slice = loader.state, loader.slice_fn

    def take_replicas_slice(batch: Any, rows: slice, **_: Any) -> Any:
        count = rows.stop - rows.start
        if rows.start > 0:
            rows = slice(replica.index * count, (replica.index + 1) * count)
        return take_slice(batch, rows, process_index=replica.index, num_processes=replica.count)

    loader.state = types.SimpleNamespace(**vars(real) | {"num_processes": replica.count})
    loader.slice_fn = take_replicas_slice


def _split_between_processes(replica: Replica, original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    return sys.modules["accelerate"].PartialState.split_between_processes(self.state, *args, **kwargs)


def _fill_deepspeed_config(replica: Replica, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """DeepSpeed checks its whole batch against the real number of ranks. A `prefix` marks a call from itself."""
    if "train_batch_size" in kwargs and "prefix" not in kwargs:
        kwargs["train_batch_size"] *= replica.comm.size
    return original(*args, **kwargs)


# Metrics


def _each_tensor(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    return sys.modules["accelerate.utils"].recursively_apply(function, value, error_on_other_type=True)


def _gather(replica: Replica, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Keep the rows of each replica's first rank."""
    ranks = replica.count, replica.comm.size

    def of_first_ranks(x: Tensor) -> Tensor:
        return x.unflatten(0, (*ranks, len(x) // (ranks[0] * ranks[1])))[:, 0].flatten(0, 1)

    return _each_tensor(of_first_ranks, original(*args, **kwargs))


def _gather_for_metrics(
    replica: Replica, original: Callable[..., Any], self: Any, input_data: Any, use_gather_object: bool = False
) -> Any:
    """Tensors go through `gather`. Other objects are joined as lists, to which only the first ranks add."""
    try:
        _each_tensor(lambda x: x, input_data)
    except TypeError:
        use_gather_object = True
    return original(self, [] if use_gather_object and replica.comm.rank else input_data, use_gather_object)


def _reduce(
    replica: Replica, original: Callable[..., Any], self: Any, tensor: Any, reduction: str = "sum", scale: float = 1.0
) -> Any:
    """In a sum, each replica counts with the mean of its ranks."""
    size = replica.comm.size

    def reduced(x: Tensor) -> Tensor:
        if reduction in ("mean", "max") or x.dtype == torch.bool:
            return original(self, x, reduction, scale)
        if x.is_floating_point() or x.is_complex():
            return original(self, x / size, reduction, scale)
        # Rounding up keeps a trigger that one rank has set.
        return ((original(self, x.long(), reduction, scale) + size - 1) // size).to(x.dtype)

    return _each_tensor(reduced, tensor)


# Saved state. A trainer may save on one rank alone, so nothing here communicates.


@contextlib.contextmanager
def _naming_state(replica: Replica, name: str) -> Iterator[None]:
    replica.state_name = name
    try:
        yield
    finally:
        replica.state_name = None


def _save_state(replica: Replica, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Keep one file of generators for each replica, which is its first rank's."""
    is_first = replica.comm.rank == 0
    name = str(replica.index) if is_first else f"{replica.index}_rank_{replica.comm.rank}"
    with _naming_state(replica, name):
        folder = original(*args, **kwargs)
    if not is_first:
        Path(folder, f"random_states_{name}.pkl").unlink(missing_ok=True)
    return folder


def _load_state(replica: Replica, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Every rank reads its replica's file. That has a state for each GPU, of which the first rank used only its own."""
    gpus: list[Any] = [] if replica.first_gpu is None else [replica.first_gpu, replica.comm.device]
    before = [torch.cuda.get_rng_state(gpu) for gpu in gpus]
    with _naming_state(replica, str(replica.index)):
        result = original(*args, **kwargs)
    after = [torch.cuda.get_rng_state(gpu) for gpu in gpus]
    if not all(map(torch.equal, before, after)):  # Accelerate goes on without generators if their file is missing
        torch.cuda.set_rng_state(after[0], replica.comm.device)
    return result
