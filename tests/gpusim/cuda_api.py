"""torch.cuda's devices, streams and generators, and the parts of torch.backends that need a CUDA build."""

import functools
import types

import torch

from tests.gpusim import native, settings, streams
from tests.gpusim.kernels import attention_choice
from tests.gpusim.tensors import require

_native = native.load()
_SHARED_MEMORY_KB = {75: 64, 80: 163, 90: 227, 100: 227}  # for one block; the other cards have 99


def _lazy_init():
    if not settings.GPUS:
        raise RuntimeError("No CUDA GPUs are available")
    torch.cuda._initialized = True


def _current_device():
    _lazy_init()
    return _native.sim_device()


def _exchange_device(index):
    if index < 0:
        return -1
    require(index < settings.GPUS, "CUDA error: invalid device ordinal")
    old = _current_device()
    _native.sim_set_device(index)
    return old


def _properties(device=None):
    _lazy_init()
    gpu = streams.gpu_index(device)
    assert gpu < settings.GPUS, "Invalid device id"
    return types.SimpleNamespace(
        name=settings.NAME,
        major=settings.ARCH // 10,
        minor=settings.ARCH % 10,
        total_memory=settings.BYTES,
        shared_memory_per_block_optin=_SHARED_MEMORY_KB.get(settings.ARCH, 99) * 1024,
        multi_processor_count=1,  # the interpreter runs one program at a time, and the self-tests fill every SM
        L2_cache_size=2**25,
        warp_size=32,
        gcnArchName=settings.NAME,
        uuid=f"simulated-{gpu}",
    )


def install():
    shared_with_random = {
        "_lazy_init": _lazy_init,
        "_lazy_call": lambda function, **_: function(),
        "current_device": _current_device,
        "device_count": lambda: settings.GPUS,
    }
    vars(torch.cuda.random).update(shared_with_random)
    vars(torch.cuda).update(
        shared_with_random,
        init=_lazy_init,
        is_available=lambda: settings.GPUS > 0,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=functools.partial(_exchange_device),  # torch.compile wants the two to differ
        get_device_properties=_properties,
        is_bf16_supported=lambda including_emulation=True: settings.ARCH >= 80 or including_emulation,
        is_current_stream_capturing=lambda: False,
        Stream=streams.Stream,
        Event=streams.Event,
        stream=streams.use_stream,
        set_stream=streams.set_stream,
        current_stream=streams.current_stream,
        default_stream=streams.default_stream,
        synchronize=streams.synchronize,
    )
    torch._C._cuda_setDevice = _exchange_device
    torch._C._cuda_getDevice = _current_device
    torch._C._cuda_getDeviceCount = torch.cuda.device_count
    torch._C._cuda_getCurrentRawStream = lambda gpu: _native.sim_stream(gpu)
    torch.cuda.default_generators = tuple(torch.Generator(f"cuda:{gpu}") for gpu in range(settings.GPUS))
    torch.cuda._initialized = False  # making the generators has set it

    torch.version.cuda = "13.0"
    torch.cuda.nccl.version = lambda: (2, 29, 7)
    torch.backends.cudnn.version = lambda: attention_choice.CUDNN_VERSION
    for kind in ("flash", "cudnn", "efficient"):
        name = f"can_use_{kind}_attention"
        setattr(torch.backends.cuda, name, getattr(attention_choice, name))
