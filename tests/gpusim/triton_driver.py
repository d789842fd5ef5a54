"""Triton on the simulated GPU. Its JIT functions and autotuner are its own, and a launch goes to the interpreter."""

import itertools
import threading
import types

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import Autotuner
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.gpusim import native, races, settings, triton_interpreter
from tests.gpusim.tensors import inside_kernel, on_host, require

_native = native.load()
_lock = threading.Lock()  # the interpreter changes triton.language while it runs
_compile = JITFunction.run
_times = itertools.count(1.0)


def _pointer_arguments(value):
    if isinstance(value, TensorDescriptor):
        return [value.base]
    if isinstance(value, tuple):
        return [x for item in value for x in _pointer_arguments(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _contents(x):
    return on_host(x).clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def _launch(kernel, *args, grid, warmup, **kwargs):
    if warmup:
        return _compile(kernel, *args, grid=grid, warmup=True, **kwargs)
    # The other keywords, such as num_warps, are the compiler's.
    bound = kernel.signature.bind(*args, **{name: x for name, x in kwargs.items() if name in kernel.arg_names})
    bound.apply_defaults()
    grid = grid(bound.arguments | kwargs) if callable(grid) else grid
    require(all(size <= 65535 for size in grid[1:]), "Triton Error [CUDA]: invalid argument")  # CUDA's limit on y and z

    gpu, tensors = _native.sim_device(), _pointer_arguments(tuple(bound.arguments.values()))
    with _lock, inside_kernel():
        for x in tensors:
            if x.device != torch.device("cuda", gpu):
                raise ValueError(f"Pointer argument cannot be accessed from Triton ({x.device} tensor, on GPU {gpu})")
        before = [_contents(x) for x in tensors]
        triton_interpreter.run(kernel, bound.arguments, grid, [x.untyped_storage() for x in tensors])
        written = [x for x, old in zip(tensors, before) if not torch.equal(_contents(x), old)]
        races.launch(gpu, kernel.fn.__name__, tensors, written)
    return None


def _benchmark(call, **_):
    """There is no speed to measure. Each configuration runs once, and the first one wins."""
    call()
    return [next(_times)] * 3


def install():
    driver = types.SimpleNamespace(
        get_current_device=_native.sim_device,
        get_current_stream=_native.sim_stream,
        get_current_target=lambda: GPUTarget("cuda", settings.ARCH, 32),
        get_benchmarker=lambda: _benchmark,
    )
    triton.runtime.driver.set_active(driver)
    Autotuner.check_disk_cache = lambda _, key, configs, tune: tune()  # a real GPU must not inherit these choices
    JITFunction.run = _launch
    JITFunction.__call__ = triton_interpreter.call_from_kernel
