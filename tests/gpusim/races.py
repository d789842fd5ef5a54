"""Finds uses of GPU memory that nothing puts in order, whether or not they would collide in a given run.

Kernels run at once, in the host's order, so the values are always those of a lucky run. What a GPU would guarantee is
tracked apart, with vector clocks: each stream knows the latest kernel of every other stream that it has waited for.
A stream is named by (GPU, stream id).
"""

import collections
import ctypes
import itertools
import threading
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tests.gpusim import native, report


class Use(NamedTuple):
    tick: int
    description: str


class Span(NamedTuple):
    """The bytes of an allocation that a tensor covers."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int


@dataclass
class Allocation:
    """The caching allocator gives a freed block straight back to the stream that allocated it, without waiting for
    anything (c10/cuda/CUDACachingAllocator.cpp). So new memory may be any block that its stream has freed before.
    """

    home: tuple[int, int]
    earlier_uses: dict  # by stream, the last use of those freed blocks
    uses: dict = field(default_factory=dict)  # by stream, and then by (span, whether it was written)
    recorded: set = field(default_factory=set)  # the streams that `record_stream` has named


_native = native.load()
_lock = threading.RLock()
_ticks = itertools.count(1)
_host_clock = {}
_stream_clocks = collections.defaultdict(dict)
_event_clocks = {}
_allocations = {}  # by address
_freed_uses = collections.defaultdict(dict)  # by the stream that allocated the blocks, and then by their user


def launch(gpu, name, reads, writes):
    """Enter a kernel on the GPU's current stream, and report each use of its memory that it is not ordered after."""
    with _lock:
        _read_messages()
        report.launches[name] += 1
        stream = gpu, _native.sim_stream(gpu)
        clock = _stream_clocks[stream]
        _merge(clock, _host_clock)
        clock[stream] = next(_ticks)
        use = Use(clock[stream], f"{name} on stream {stream[1]} of GPU {gpu} at {report.call_site()}")
        for tensors, is_write in ((reads, False), (writes, True)):
            for x in tensors:
                if not x.numel():
                    continue
                if not (allocation := _allocations.get(x.untyped_storage().data_ptr())):
                    continue  # a storage that borrows its memory
                span = Span(x.storage_offset(), tuple(x.shape), x.stride(), x.itemsize)
                _check(allocation, span, is_write, clock, use)
                allocation.uses.setdefault(stream, {})[span, is_write] = use


def _check(allocation, span, is_write, clock, use):
    for other, uses in allocation.uses.items():
        seen = clock.get(other, 0)
        if seen >= _stream_clocks[other][other]:
            continue
        for (their_span, they_wrote), theirs in uses.items():
            if (is_write or they_wrote) and theirs.tick > seen and _overlap(span, their_span):
                report.add(f"RACE: {use.description} does not wait for {theirs.description}")
    if is_write:
        for other, theirs in allocation.earlier_uses.items():
            if theirs.tick > clock.get(other, 0):
                report.add(f"FREED EARLY: {use.description} may be given memory still used by {theirs.description}")


def _overlap(*spans):
    origin = np.zeros(1, np.uint8)  # numpy compares addresses only, so nothing beyond this byte is read
    views = []
    for offset, shape, strides, itemsize in spans:
        start = np.lib.stride_tricks.as_strided(origin, (offset * itemsize + 1,), (1,))[-1:]
        views.append(np.lib.stride_tricks.as_strided(start, (*shape, itemsize), (*(n * itemsize for n in strides), 1)))
    return np.shares_memory(*views)


def _merge(clock, other):
    for stream, tick in other.items():
        if clock.get(stream, 0) < tick:
            clock[stream] = tick


def _allocate(address, stream):
    _allocations[address] = Allocation(stream, dict(_freed_uses[stream]))


def _free(address, _):
    allocation = _allocations.pop(address)
    last_uses = _freed_uses[allocation.home]
    for stream, uses in allocation.uses.items():
        if stream == allocation.home or stream not in allocation.recorded:  # the allocator waits for recorded ones
            last_uses[stream] = max(*uses.values(), last_uses.get(stream, Use(0, "")))


def _record_stream(address, stream):
    if address in _allocations:
        _allocations[address].recorded.add(stream)


def _record_event(event, stream):
    _event_clocks[event] = dict(_stream_clocks[stream])


def _wait_event(event, stream):
    _merge(_stream_clocks[stream], _event_clocks[event])


def _destroy_event(event, _):
    del _event_clocks[event]


def _synchronize_stream(_, stream):
    for other, clock in _stream_clocks.items():
        if other == stream or (other[0], -1) == stream:  # -1 stands for all of a GPU's streams
            _merge(_host_clock, clock)


def _synchronize_event(event, _):
    _merge(_host_clock, _event_clocks[event])


# In the order of `Kind` in native.cpp.
_HANDLERS = (
    _allocate,
    _free,
    _record_stream,
    _record_event,
    _wait_event,
    _destroy_event,
    _synchronize_stream,
    _synchronize_event,
)


def record_stream(x, stream):
    with _lock:
        _read_messages()
        _record_stream(x.untyped_storage().data_ptr(), (stream.device_index, stream.stream_id))


def _read_messages():
    message = (ctypes.c_int64 * 4)()
    while _native.sim_pop_message(message):
        kind, subject, gpu, stream = message
        _HANDLERS[kind](subject, (gpu, stream))
