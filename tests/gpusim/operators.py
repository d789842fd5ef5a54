"""Gives every ATen operator a CUDA kernel: check the devices, run the CPU's kernel on the same memory, and record it.

Operators that differ on a GPU are in kernels/. The paths in comments are in torch's source.
"""

import contextlib
import functools
import threading

import torch
from torch import Tensor

from tests.gpusim import races, streams
from tests.gpusim.kernels import KERNELS, attention_choice
from tests.gpusim.tensors import CPU, FLOAT8, inside_kernel, map_tensors, on_host, require, tensors_in, upload

aten = torch.ops.aten

# These change a tensor's description, and launch nothing.
_VIEWS = {"as_strided", "as_strided_", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"}
_VIEWS |= {"is_set_to", "set_", "resize_"}
# These are not tagged as pointwise, but also take the value of a CPU tensor that has no dimensions.
_TAKE_CPU_SCALARS = {"masked_fill_", "fill_", "index_fill_", "_index_put_impl_", "where", "isin", "searchsorted"}
_TAKE_CPU_SCALARS |= {"bucketize", "linspace", "lerp", "eq_", "pow_"}
# The host needs these results, or their sizes, so it waits for the stream.
_SYNCHRONIZE = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "bincount"}
_SYNCHRONIZE |= {"_unique2", "unique_consecutive", "unique_dim"}
# A CPU has these for float8, and a GPU does not: aten/src/ATen/native/cuda/BinaryMulKernel.cu and AbsKernel.cu.
_NO_FLOAT8 = {"mul", "mul_", "abs", "abs_"}

_library = torch.library.Library("aten", "IMPL")
_random_lock = threading.RLock()


class _Operator:
    def __init__(self, op):
        self.op, self.name = op, op._schema.name.partition("::")[2]
        arguments = op._schema.arguments
        self.names = [argument.name for argument in arguments]
        self.written = {argument.name for argument in arguments if argument.is_write}
        self.tensor_names = [argument.name for argument in arguments if str(argument.type) == "Tensor"]
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags and self.name not in KERNELS

        # TensorIterator takes one CPU scalar (`max_cpu_scalars_on_non_cpu` in aten/src/ATen/TensorIterator.cpp).
        functional = getattr(aten, self.name.rstrip("_"), None)
        overloads = [getattr(functional, name) for name in functional.overloads()] if functional else []
        self.cpu_scalars = int(any(torch.Tag.pointwise in overload.tags for overload in overloads))
        if self.name in _TAKE_CPU_SCALARS or self.name.startswith(("_foreach", "_fused_adam", "_fused_sgd")):
            self.cpu_scalars = float("inf")

    def __call__(self, *args, **kwargs):
        with inside_kernel():
            given = dict(zip(self.names, args)) | kwargs
            tensors = [(name, x) for name, value in given.items() for x in tensors_in(value)]
            device = next((x.device for _, x in tensors if x.is_cuda), None)
            device = device or torch.device("cuda", streams.gpu_index(given.get("device")))
            self._check(tensors, device)
            result, new_tensors = self._run(given, len(args), device)

            reads = [x for name, x in tensors if x.is_cuda and name not in self.written]
            writes = [x for name, x in tensors if x.is_cuda and name in self.written] + new_tensors
            if self.name == "copy_":
                _record_copy(*args[:2], given.get("non_blocking", False))
            else:
                races.launch(device.index, self.name, reads, writes)
            masks = self.name == "index" and any(x.dtype == torch.bool for name, x in tensors if name == "indices")
            if masks or self.name in _SYNCHRONIZE:
                streams.current_stream(device).synchronize()
            return result

    def _check(self, tensors, device):
        """Nearly all tensors must share a device (`gen_device_check` in torchgen/dest/register_dispatch_key.py)."""
        scalars = 0
        for name, x in tensors:
            if self.name in _NO_FLOAT8:
                require(x.dtype not in FLOAT8, f'"{self.name.rstrip("_")}_cuda" not implemented for {x.dtype}')
            if x.device == device or self.name == "copy_":
                continue
            if x.is_cpu and name not in self.written:
                if name == "indices" and self.name in ("index", "_index_put_impl_"):
                    continue  # moved to the GPU by `make_info` in aten/src/ATen/native/TensorAdvancedIndexingUtils.h
                if name.startswith("philox"):
                    continue  # "Seed and Offset Device" in aten/src/ATen/native/transformers/cuda/attention.cu
                if x.ndim == 0 and (scalars := scalars + 1) <= self.cpu_scalars:
                    continue
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found at least two devices, {device} and "
                f"{x.device}! ({self.op}, argument {name})"
            )

    def _run(self, given, positional, device):
        """The operator's result on `device`, and those of its tensors that are new."""
        originals = {}  # by the id of the CPU tensor that stands for it

        def to_host(x):
            twin = on_host(x)
            originals[id(twin)] = x, twin
            return twin

        local = {name: map_tensors(to_host, value) for name, value in given.items()}
        if "device" in local:
            local["device"] = CPU
        # An empty `out` is resized by the kernel, which borrowed memory cannot be.
        resized = [name for name in self.written if isinstance(given[name], Tensor) and not given[name].numel()]
        for name in resized:
            local[name] = torch.empty(given[name].shape, dtype=given[name].dtype, device=CPU)
            originals[id(local[name])] = given[name], local[name]

        with _gpu_generator(local, device) if self.is_random else contextlib.nullcontext():
            # A Python number in a tensor's place needs another overload.
            has_numbers = any(isinstance(local.get(name), int | float | complex) for name in self.tensor_names)
            kernel = self.op.overloadpacket if has_numbers else self.op
            if self.name in KERNELS:
                kernel = functools.partial(KERNELS[self.name], kernel)
            args = [local.pop(name) for name in self.names[:positional]]
            result = kernel(*args, **local)
            local.update(zip(self.names, args))

        for name in resized:
            if local[name].shape != given[name].shape:
                on_host(given[name].resize_(local[name].shape)).copy_(local[name])
        new_tensors = []

        def to_gpu(x):
            if self.written and id(x) in originals:
                return originals[id(x)][0]
            new_tensors.append(upload(x, device))
            return new_tensors[-1]

        return map_tensors(to_gpu, result), new_tensors


def _record_copy(target, source, non_blocking):
    """As `copy_kernel_cuda` and `copy_device_to_device` in aten/src/ATen/native/cuda/Copy.cu."""
    device = source.device if source.is_cuda else target.device
    stream = streams.current_stream(device)
    between_gpus = source.is_cuda and target.is_cuda and source.device != target.device
    if between_gpus:
        stream.wait_stream(streams.current_stream(target.device))
    races.launch(device.index, "copy_", *([x] if x.is_cuda else [] for x in (source, target)))
    if between_gpus:
        streams.current_stream(target.device).wait_stream(stream)
    elif source.is_cuda != target.is_cuda and not non_blocking:
        stream.synchronize()


@contextlib.contextmanager
def _gpu_generator(arguments, device):
    """Lend the GPU generator's state to the host's. At one seed their numbers differ, as real ones do."""
    generator = arguments.get("generator") or torch.cuda.default_generators[device.index]
    # `check_generator` in aten/src/ATen/core/Generator.h
    require(generator.device.type == "cuda", "Expected a 'cuda' device type for generator but found 'cpu'")
    if "generator" in arguments:
        arguments["generator"] = None
    with _random_lock:
        saved = torch.default_generator.get_state()
        torch.default_generator.set_state(generator.get_state())
        try:
            torch.rand(16, device=CPU)
            yield
        finally:
            generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(saved)


def _view(op, x, *args, **kwargs):
    with inside_kernel(), torch.cuda.device_of(x):  # `resize_` allocates
        return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), x, *args, **kwargs)


@functools.cache
def _kernel(full_name):
    name, _, overload = full_name.partition(".")
    op = getattr(getattr(aten, name), overload or "default")
    return functools.partial(_view, op) if name in _VIEWS else _Operator(op)


def _call(full_name, /, *args, **kwargs):
    return _kernel(full_name)(*args, **kwargs)


def _register(name, kernel):
    _library.m.impl(name, "CUDA", kernel, False)  # `Library.impl` is too slow for two thousand operators


def install():
    _register("_fused_sdp_choice", attention_choice.choose)
    _register("record_stream", races.record_stream)
    on_cpu = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    names = {name.removeprefix("aten::") for name in on_cpu if name.startswith("aten::")}
    for name in names | {*KERNELS, "copy_", "convolution_backward"}:
        cpu_only = "_cpu" in name or "mkldnn" in name
        if not cpu_only and not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "CUDA"):
            _register(name, functools.partial(_call, name))
