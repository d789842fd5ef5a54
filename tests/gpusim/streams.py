"""torch.cuda's streams and events, on top of torch's generic ones, which reach the race checker through native.cpp."""

import contextlib
import time

import torch

from tests.gpusim import native

_native = native.load()
_CUDA = int(torch._C._autograd.DeviceType.CUDA)


def gpu_index(device=None):
    """The index that torch.cuda's functions take `device` to mean."""
    if isinstance(device, str):
        device = torch.device(device)
    index = device.index if isinstance(device, torch.device) else device
    return _native.sim_device() if index is None or index < 0 else index


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False, external=False):
        self._event = torch.Event("cuda")

    def record(self, stream=None):
        self._event.record(current_stream() if stream is None else stream)
        self._time = time.perf_counter()

    def wait(self, stream=None):
        self._event.wait(current_stream() if stream is None else stream)

    def synchronize(self):
        self._event.synchronize()

    def query(self):
        return self._event.query()

    def elapsed_time(self, end):
        """The host's milliseconds, which say nothing of a GPU's."""
        return 1000 * (end._time - self._time)


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", gpu_index(device)))

    def __init__(self, *args, **kwargs):
        pass

    @property
    def cuda_stream(self):
        return self.stream_id

    def wait_event(self, event):
        event.wait(self)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event


def default_stream(device=None):
    return Stream(stream_id=0, device_index=gpu_index(device), device_type=_CUDA)


def current_stream(device=None):
    gpu = gpu_index(device)
    return Stream(stream_id=_native.sim_stream(gpu), device_index=gpu, device_type=_CUDA)


def set_stream(stream):
    _native.sim_set_device(stream.device_index)
    _native.sim_set_stream(stream.device_index, stream.stream_id)


@contextlib.contextmanager
def use_stream(stream):
    if stream is None:
        yield
        return
    before = current_stream(stream.device_index), current_stream()
    set_stream(stream)
    try:
        yield
    finally:
        for old in before:
            set_stream(old)


def synchronize(device=None):
    Stream(stream_id=-1, device_index=gpu_index(device), device_type=_CUDA).synchronize()  # see races.py for the -1
