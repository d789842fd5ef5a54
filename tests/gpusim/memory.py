"""torch.cuda's memory figures and limits, storages that change size, and pinned host memory.

The simulated allocator keeps no cache, so what is reserved is what is allocated.
"""

import types
import weakref

import torch

from tests.gpusim import native, settings
from tests.gpusim.streams import gpu_index
from tests.gpusim.tensors import inside_kernel, require

_native = native.load()
_pinned = {}  # sizes, by address
_INVALID_VALUE, _ALREADY_REGISTERED, _NOT_REGISTERED = 1, 712, 713  # cudaError_t
_resize_cpu_storage = torch.UntypedStorage.resize_


def _allocated(device=None):
    return _native.sim_allocated(gpu_index(device))


def _peak(device=None):
    return _native.sim_peak(gpu_index(device))


def _set_fraction(fraction, device=None):
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    _native.sim_set_capacity(gpu_index(device), int(fraction * settings.BYTES))


def _bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _resize_storage(storage, size):
    """`resize_bytes_cuda` in aten/src/ATen/native/cuda/Resize.cpp: new memory, and a copy of what fits."""
    if storage.device.type != "cuda":
        return _resize_cpu_storage(storage, size)
    with inside_kernel():
        new = torch.empty(size, dtype=torch.uint8, device=storage.device)
        if kept := min(size, storage.nbytes()):
            new[:kept] = _bytes_of(storage)[:kept]
        _native.sim_swap_storages(storage._cdata, new.untyped_storage()._cdata)
    return storage


def _is_pinned(x, device=None):
    return x.is_cpu and any(start <= x.data_ptr() < start + size for start, size in _pinned.items())


def _pin_memory(x, device=None):
    require(x.is_cpu, f"cannot pin '{x.type()}' only dense CPU tensors can be pinned")
    if _is_pinned(x):
        return x
    x = x.clone()
    storage = x.untyped_storage()
    _pinned[storage.data_ptr()] = storage.nbytes()
    weakref.finalize(storage, _pinned.pop, storage.data_ptr(), None)
    return x


def _host_register(start, size, flags):
    if not size:
        return _INVALID_VALUE
    if any(start < other + length and other < start + size for other, length in _pinned.items()):
        return _ALREADY_REGISTERED
    _pinned[start] = size
    return 0


def _host_unregister(start):
    return 0 if _pinned.pop(start, None) else _NOT_REGISTERED


def install():
    functions = {
        "memory_allocated": _allocated,
        "memory_reserved": lambda device=None: _allocated(device),
        "max_memory_allocated": _peak,
        "max_memory_reserved": lambda device=None: _peak(device),
        "reset_peak_memory_stats": lambda device=None: _native.sim_reset_peak(gpu_index(device)),
        "empty_cache": lambda: None,
    }
    vars(torch.accelerator).update(functions)
    vars(torch.cuda).update(
        functions,
        mem_get_info=lambda device=None: (settings.BYTES - settings.TAKEN_BYTES - _allocated(device), settings.BYTES),
        set_per_process_memory_fraction=_set_fraction,
        cudart=lambda: types.SimpleNamespace(cudaHostRegister=_host_register, cudaHostUnregister=_host_unregister),
        check_error=lambda code: require(not code, f"CUDA error {code}"),
    )
    torch.UntypedStorage.resize_ = _resize_storage
    torch.UntypedStorage.clone = lambda storage: _bytes_of(storage).clone().untyped_storage()
    torch.Tensor.pin_memory, torch.Tensor.is_pinned = _pin_memory, _is_pinned
