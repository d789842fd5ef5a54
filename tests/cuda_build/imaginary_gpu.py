"""Tell a CUDA build of torch that it has a GPU, so that its compilers run. The GPU can hold only fake tensors.

It lasts for the rest of the process.
"""

import types
from unittest import mock

import torch
import torch.utils._triton
import triton
from torch._dynamo.device_interface import CudaInterface
from triton.backends.compiler import GPUTarget

SHARED_KILOBYTES = {80: 163, 86: 99, 89: 99, 90: 227}


def _answer(target, value):
    mock.patch(target, lambda *_, **__: value, create=True).start()


def _properties(arch):
    shared = 1024 * SHARED_KILOBYTES[arch]
    card = types.SimpleNamespace(name=f"sm{arch}", gcnArchName=f"sm{arch}", major=arch // 10, minor=arch % 10)
    card.total_memory, card.L2_cache_size = 80 * 10**9, 2**25
    card.multi_processor_count, card.regs_per_multiprocessor, card.warp_size = 128, 2**16, 32
    card.max_threads_per_block, card.max_threads_per_multi_processor = 1024, 2048
    card.shared_memory_per_block, card.shared_memory_per_block_optin = 48 * 1024, shared
    card.shared_memory_per_multiprocessor = shared + 1024
    return card


def install(arch):
    card = _properties(arch)
    torch._C._ensureCUDADeviceGuardSet()
    for name in ("_lazy_init", "set_device", "set_rng_state", "synchronize"):
        _answer(f"torch.cuda.{name}", None)
    for name in ("current_device", "_exchange_device", "_maybe_exchange_device"):
        _answer(f"torch.cuda.{name}", 0)
    for name in ("is_available", "is_bf16_supported"):
        _answer(f"torch.cuda.{name}", True)
    for name in ("get_device_properties", "_get_device_properties"):
        _answer(f"torch.cuda.{name}", card)
    _answer("torch.cuda.device_count", 1)
    _answer("torch.cuda.is_current_stream_capturing", False)
    _answer("torch.cuda.get_rng_state", torch.zeros(16, dtype=torch.uint8))
    _answer("torch._C._cuda_getDevice", 0)

    # Dynamo took its own references to these when it was imported.
    for name in ("current_device", "set_device", "device_count", "synchronize", "get_device_properties"):
        setattr(CudaInterface, name, staticmethod(getattr(torch.cuda, name)))
    CudaInterface.exchange_device = CudaInterface.maybe_exchange_device = staticmethod(torch.cuda._exchange_device)
    CudaInterface.is_bf16_supported = staticmethod(torch.cuda.is_bf16_supported)

    driver = types.SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    driver.get_current_target = lambda: GPUTarget("cuda", arch, 32)
    driver.get_active_torch_device = lambda: torch.device("cuda", 0)
    triton.runtime.driver.set_active(driver)
    torch.utils._triton.has_triton.cache_clear()
    _answer("torch._inductor.runtime.triton_helpers.set_driver_to_gpu", None)
    _answer("torch._subclasses.fake_tensor.init_gpu_context", None)
    mock.patch.object(torch._subclasses.FakeTensorMode, "avoid_device_init", True).start()

    # These would run a kernel, or ask torch's C++ side, which knows that there is no GPU.
    _answer("seqpar_kernels.backends.self_test._passes_on", True)
    _answer("seqpar_kernels.backends.cudnn._torch_allows", True)
    _answer("seqpar_kernels.backends.sdpa._flash_takes", True)
