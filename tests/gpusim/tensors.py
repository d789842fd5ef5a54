"""A simulated GPU's memory is the host's, so a CPU tensor can stand for a CUDA one."""

import contextlib
import ctypes
import functools

import torch
from torch import Tensor

CPU = torch.device("cpu")
HALF = (torch.bfloat16, torch.float16)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)

_Key = torch._C.DispatchKey
_ABOVE_KERNELS = functools.reduce(
    torch._C.DispatchKeySet.add,
    (
        _Key.PythonTLSSnapshot,
        _Key.PythonDispatcher,
        _Key.AutocastCPU,
        _Key.AutocastCUDA,
        _Key.ADInplaceOrView,
        _Key.AutogradFunctionality,
        _Key.AutogradOther,
    ),
    torch._C.DispatchKeySet(_Key.Python),
)


@contextlib.contextmanager
def inside_kernel():
    """Hide the simulator's own operations from autograd, autocast and the program's modes."""
    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_ABOVE_KERNELS):
        yield


def on_host(x):
    """The same memory, as a CPU tensor. It is valid for as long as `x` lives."""
    if not x.is_cuda:
        return x
    storage = x.untyped_storage()
    if not storage.nbytes():
        if x.numel():
            raise RuntimeError("CUDA error: an illegal memory access was encountered (the tensor's storage is empty)")
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=CPU)
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    return torch.empty(0, dtype=x.dtype, device=CPU).set_(memory, x.storage_offset(), x.shape, x.stride())


def upload(x, device):
    """A copy of a CPU tensor in new GPU memory, with its strides."""
    result = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
    if size := result.untyped_storage().nbytes():
        ctypes.memmove(result.data_ptr(), x.data_ptr(), size)
    return result


def map_tensors(function, value):
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(function, x) for x in value])
    return value


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [x for item in value for x in tensors_in(item)]
    return []


def require(condition, message):
    """As torch's TORCH_CHECK."""
    if not condition:
        raise RuntimeError(message)
