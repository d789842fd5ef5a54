"""Blocks whose weights wait in slices, on the host or the GPU, and are made whole while the block before runs."""

import functools
import itertools
import mmap
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..comm import Comm, Transfer
from ..planning.denoiser_memory import STREAMING_SLOTS
from ..torch_private import eager

ALIGNMENT = 256


@dataclass
class Weights:
    """One block's parameters, end to end as bytes."""

    index: int
    places: list[tuple[nn.Module, str, int, nn.Parameter]]  # (owner, name, offset, a stand-in with no data)
    own: Tensor  # this rank's slice


@dataclass
class Slot:
    """Room on the device for one whole block."""

    buffer: Tensor
    holds: Weights | None = None
    parameters: list[nn.Parameter] = field(default_factory=list)
    arriving: Transfer[Any] | None = None
    last_use: Any = None  # an event

    def wait(self) -> None:
        if self.arriving is not None:
            self.arriving.wait()
            self.arriving = None


class Streamer:
    """Outside its own call, a block's parameters are on the meta device."""

    def __init__(self, comm: Comm, on_host: bool, pin: bool, slots: int) -> None:
        self._comm, self._on_host, self._count = comm, on_host, slots
        self._pin = pin and comm.device.type == "cuda"
        self._streams: Any = torch.get_device_module(comm.device)
        self._side = self._streams.Stream()
        self._slots: list[Slot] = []
        self.blocks: list[Weights] = []

    def take(self, block: nn.Module, index: int) -> Weights:
        """Keep this rank's slice of the block, and free the rest."""
        found = [(owner, *named) for owner in block.modules() for named in owner.named_parameters(recurse=False)]
        *offsets, total = itertools.accumulate((p.nbytes + -p.nbytes % ALIGNMENT for *_, p in found), initial=0)
        size = -(-total // (self._comm.size * ALIGNMENT)) * ALIGNMENT
        weights, start = Weights(index, [], self._allocate(size)), size * self._comm.rank
        for (owner, name, parameter), offset in zip(found, offsets):
            first, stop = max(offset, start), min(offset + parameter.nbytes, start + size)
            if first < stop:
                values = parameter.detach().reshape(-1).view(torch.uint8)
                weights.own[first - start : stop - start].copy_(values[first - offset : stop - offset])
            absent = nn.Parameter(torch.empty_like(parameter, device="meta"), requires_grad=False)
            setattr(owner, name, absent)
            weights.places.append((owner, name, offset, absent))
        self.blocks.append(weights)
        return weights

    def attach(self, model: nn.Module, blocks: list[tuple[nn.Module, Weights]]) -> None:
        model.register_forward_pre_hook(_Hook(functools.partial(self._prefetch, blocks[0][1])))
        for (block, weights), following in zip(blocks, [*(x for _, x in blocks[1:]), None]):
            block.register_forward_pre_hook(_Hook(functools.partial(self._enter, weights, following)), prepend=True)
            block.register_forward_hook(_Hook(functools.partial(self._leave, weights)), always_call=True)

    def release(self) -> None:
        """Free the slots until they are next needed."""
        for slot in self._slots:
            slot.wait()
        self._slots = []

    def stream_from_host(self) -> None:
        """From now on, keep the slices on the host and only a few blocks on the device."""
        self.release()
        self._count = STREAMING_SLOTS
        if not self._on_host:
            self._on_host = True
            for weights in self.blocks:
                weights.own = self._allocate(len(weights.own)).copy_(weights.own)

    def _allocate(self, size: int) -> Tensor:
        if not (self._pin and self._on_host):
            return torch.zeros(size, dtype=torch.uint8, device="cpu" if self._on_host else self._comm.device)
        # torch's pinned allocator rounds each size up to a power of two, which would make A14B's 57 GB into 86.
        memory, runtime = (
            torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8),
            torch.cuda.cudart(),
        )
        torch.cuda.check_error(runtime.cudaHostRegister(memory.data_ptr(), size, 0))
        weakref.finalize(self, lambda: runtime.cudaHostUnregister(memory.data_ptr())).atexit = False
        return memory

    def _prefetch(self, weights: Weights) -> Slot:
        comm, size = self._comm, len(weights.own)
        if not self._slots:
            largest = max(len(block.own) for block in self.blocks) * comm.size
            self._slots = [
                Slot(torch.empty(largest, dtype=torch.uint8, device=comm.device)) for _ in range(self._count)
            ]
            self._side.wait_stream(self._streams.current_stream())  # their memory may have been another tensor's
        slot = self._slots[weights.index % self._count]
        if slot.holds is weights:
            return slot
        whole = slot.buffer[: size * comm.size]
        with self._streams.stream(self._side):
            slot.wait()  # for a block that never ran
            if slot.last_use is not None:
                self._side.wait_event(slot.last_use)
            own = whole.chunk(comm.size)[comm.rank].copy_(weights.own, non_blocking=True)
            copied = self._side.record_event()
            gathered = comm.all_gather(own, whole) if comm.size > 1 else Transfer(lambda: None)
        slot.holds, slot.arriving = weights, gathered.then(lambda _: self._streams.current_stream().wait_event(copied))
        slot.parameters = [
            nn.Parameter(whole[offset : offset + like.nbytes].view(like.dtype).view(like.shape), requires_grad=False)
            for _, _, offset, like in weights.places
        ]
        return slot

    def _enter(self, weights: Weights, following: Weights | None) -> None:
        slot = self._prefetch(weights)
        if following is not None:
            self._prefetch(following)
        slot.wait()
        for (owner, name, _, _), parameter in zip(weights.places, slot.parameters):
            setattr(owner, name, parameter)

    def _leave(self, weights: Weights) -> None:
        for owner, name, _, absent in weights.places:
            setattr(owner, name, absent)
        if self._slots:
            self._slots[weights.index % self._count].last_use = self._streams.current_stream().record_event()


class _Hook:
    tokenwise = True  # it looks at no tensor of the call's

    def __init__(self, action: Callable[[], object]) -> None:
        self._action = action

    @eager
    def __call__(self, *_: object) -> None:
        self._action()
