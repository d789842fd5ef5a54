"""The "nccl" backend: gloo moves the data, under the rules of torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp.

A collective completes before its launch returns. That is the strictest order, so ranks that launch their collectives
in different orders, which NCCL might survive by luck, time out here.
"""

import functools
import threading
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._prims_common import suggest_memory_format
from torch.distributed import distributed_c10d

from tests.gpusim import races, streams
from tests.gpusim.tensors import CPU, FLOAT8, HALF, inside_kernel, map_tensors, on_host, require, tensors_in

# `ncclDataType`
_DTYPES = {torch.float32, torch.float64, *HALF, *FLOAT8, torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool}
_POINT_TO_POINT = ("send", "recv_")

_library = torch.library.Library("c10d", "IMPL")
_batch = threading.local()
_batch_isend_irecv = dist.batch_isend_irecv
_alive = []  # C++ holds these objects without keeping their Python halves alive


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    class Options:
        split_from = None

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, timeout=options._timeout)
        _alive.append(self)
        self.stream = None  # made by the first operation
        self.for_cpu = dist.ProcessGroup(store, rank, size)
        self.for_cpu._register_backend(CPU, dist.ProcessGroup.BackendType.GLOO, self)
        self.for_cpu._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        if options.split_from:
            options.split_from.wait_for_all_ranks()

    def wait_for_all_ranks(self):
        self.barrier(dist.BarrierOptions()).wait()

    def perform_nocolor_split(self, device):
        self.wait_for_all_ranks()  # ncclCommSplit needs every rank of the parent, in the new group or not


class Work(dist.Work):
    """It holds a collective's tensors until it is waited for (`TensorShelf` in ProcessGroupNCCL.hpp)."""

    def __init__(self, done, tensors, outputs):
        super().__init__()
        _alive.append(self)
        self._done, self._tensors, self._outputs = done, tensors, outputs

    def wait(self, timeout=None):
        """The current stream waits, and the host does not."""
        self._done.wait()
        self._tensors = self._outputs = None
        return True

    def get_future(self):
        future, outputs = torch.futures.Future(), self._outputs
        self.wait()
        future.set_result(outputs)
        return future


def _check(name, group, tensors):
    for x in tensors:
        # `check_gpu_single_tensor`. A point-to-point transfer sends the memory as it lies, so it must have no gaps.
        if not x.is_cuda:
            raise ValueError("Tensors must be CUDA and dense")
        if name in _POINT_TO_POINT:
            fits = torch.ops.aten.is_non_overlapping_and_dense(x)
        else:
            fits = x.is_contiguous(memory_format=suggest_memory_format(x))
        if not fits:
            raise ValueError(f"Tensors must be contiguous ({name} was given shape {x.shape}, strides {x.stride()})")
        if x.dtype not in _DTYPES:
            raise TypeError(f"Input tensor data type is not supported for NCCL process group: {x.dtype}")
        bound = group.bound_device_id
        require(bound in (None, x.device), f"Tensor found on device {x.device} but backend constrained to {bound}")


def _choose_stream(name, group, backend, device, is_async):
    """`ProcessGroupNCCL::collective` runs a blocking call on the current stream, and any other on the group's own."""
    if backend.stream is None:
        backend.stream = streams.Stream(device)
        # As `batch_isend_irecv` documents, all of a group's ranks must take part if it is the group's first operation.
        if getattr(_batch, "works", None) is not None and group.bound_device_id is None:
            backend.wait_for_all_ranks()
    if not is_async:
        return streams.current_stream(device)
    backend.stream.wait_stream(streams.current_stream(device))
    return backend.stream


@inside_kernel()
def _collective(op, *args):
    name, names = op._schema.name.partition("::")[2], [argument.name for argument in op._schema.arguments]
    at = names.index("process_group")  # the outputs come first, then any inputs, and then the group
    group, tensors = dist.ProcessGroup.unbox(args[at]), tensors_in(args[:at])
    backend, device = group._get_backend(torch.device("cuda")), tensors[0].device
    if isinstance(backend, ProcessGroupNCCL):
        _check(name, group, tensors)
        stream = _choose_stream(name, group, backend, device, dict(zip(names, args)).get("async_op", True))
        group = backend.for_cpu
    else:
        require(name not in _POINT_TO_POINT, "gloo's send and recv take CPU tensors only")
        stream = streams.current_stream(device)

    outputs = tensors_in(args[0])
    is_source = name == "send" or (name == "broadcast_" and args[names.index("root_rank")] == group.rank())
    with streams.use_stream(stream):
        races.launch(device.index, name, tensors, [] if is_source else outputs)
    if name == "barrier":
        stream.synchronize()

    local = map_tensors(on_host, args[:at])
    if at == 2 and "gather" in name:  # NCCL lets the input lie inside the output, and gloo does not
        local = local[0], map_tensors(torch.clone, local[1])
    result = op(*local, group.boxed(), *args[at + 1 :])
    transfer = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
    if getattr(_batch, "works", None) is None:
        transfer.wait()
    else:
        _batch.works.append(transfer)
    work = Work(stream.record_event(), tensors, outputs).boxed()
    return (args[0], work) if isinstance(result, tuple) else work


def _batch_and_complete(operations):
    """The sends and receives of a batch make progress together."""
    _batch.works = transfers = []
    try:
        works = _batch_isend_irecv(operations)
    finally:
        _batch.works = None
    for transfer in transfers:
        transfer.wait()
    return works


def _split_group(parent_pg=None, split_ranks=(), timeout=None, **_):
    groups = [dist.new_group(ranks, timeout) for ranks in split_ranks]
    return next((group for group in groups if isinstance(group, dist.ProcessGroup)), None)


def install():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for full_name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            namespace, _, name = full_name.partition("::")
            if namespace == "c10d" and "monitored" not in name:
                kernel = functools.partial(_collective, getattr(torch.ops.c10d, name).default)
                _library.m.impl(name, "CUDA", kernel, False)
    distributed_c10d._NCCL_AVAILABLE = True
    distributed_c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = ProcessGroupNCCL
    distributed_c10d.default_pg_nccl_timeout = timedelta(minutes=10)
    dist.batch_isend_irecv = _batch_and_complete
    dist.device_mesh.split_group = _split_group
    dist.Logger.set_runtime_stats_and_log = lambda self: None  # DDP has no timer for CUDA in a CPU build
