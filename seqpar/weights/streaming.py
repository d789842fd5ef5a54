"""Keep each block's weights in slices, on the host or the GPU, and gather them while the block before it runs."""

import functools
import itertools
import mmap
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..comm import Comm, Transfer
from ..torch_private import eager

# How many whole blocks the device has room for. With two, a copy from unpinned memory would leave the GPU idle.
BLOCK_BUFFERS = 3
ALIGNMENT = 256


@dataclass
class BlockShard:
    """One block's parameters, laid end to end as bytes, of which this rank keeps a slice."""

    index: int
    locations: list[tuple[nn.Module, str, int, nn.Parameter]]  # (module, name, byte offset, meta placeholder)
    local: Tensor  # this rank's slice


@dataclass
class Slot:
    """A buffer on the device for one whole block, and the block that it holds or is receiving."""

    buffer: Tensor
    block: BlockShard | None = None
    parameters: list[nn.Parameter] = field(default_factory=list)
    transfer: Transfer[Any] | None = None
    last_use: Any = None  # an event, recorded after the block last ran

    def wait(self) -> None:
        if self.transfer is not None:
            self.transfer.wait()
            self.transfer = None


class BlockFetcher:
    """Gathers blocks into a few slots as they run. Outside its own call, a block's parameters are meta tensors."""

    def __init__(self, comm: Comm, on_host: bool, pin: bool, slots: int) -> None:
        self._comm, self._on_host, self._slot_count = comm, on_host, slots
        self._pin = pin and comm.device.type == "cuda"
        self._device_module: Any = torch.get_device_module(comm.device)
        self._copy_stream = self._device_module.Stream()
        self._slots: list[Slot] = []
        self.blocks: list[BlockShard] = []

    def shard_block(self, parameters: list[tuple[nn.Module, str]], index: int) -> BlockShard:
        """Keep this rank's slice of a block's parameters, each given as its module and its name, and free the rest."""
        found = [(owner, name, getattr(owner, name)) for owner, name in parameters]
        *offsets, total = itertools.accumulate((p.nbytes + -p.nbytes % ALIGNMENT for *_, p in found), initial=0)
        size = -(-total // (self._comm.size * ALIGNMENT)) * ALIGNMENT
        weights, start = BlockShard(index, [], self._allocate(size)), size * self._comm.rank
        for (owner, name, parameter), offset in zip(found, offsets):
            first, stop = max(offset, start), min(offset + parameter.nbytes, start + size)
            if first < stop:
                values = parameter.detach().reshape(-1).view(torch.uint8)
                weights.local[first - start : stop - start].copy_(values[first - offset : stop - offset])
            placeholder = nn.Parameter(torch.empty_like(parameter, device="meta"), requires_grad=False)
            setattr(owner, name, placeholder)
            weights.locations.append((owner, name, offset, placeholder))
        self.blocks.append(weights)
        return weights

    def attach(self, model: Any, blocks: list[tuple[nn.Module, BlockShard]]) -> list[RemovableHandle]:
        """Hook the model's blocks. Each fetches the next in the list, so they should be in the order that they run."""
        hooks = [model.register_forward_pre_hook(ActionHook(self._prefetch, weights)) for _, weights in blocks[:1]]
        for (block, weights), following in zip(blocks, [*(x for _, x in blocks[1:]), None]):
            hooks.append(block.register_forward_pre_hook(ActionHook(self._enter, weights, following), prepend=True))
            hooks.append(block.register_forward_hook(ActionHook(self._leave, weights), always_call=True))
        return hooks

    def release(self) -> None:
        """Free the slots until they are next needed."""
        for slot in self._slots:
            slot.wait()
        self._slots = []

    def stream_from_host(self) -> None:
        """From now on, keep the slices on the host and only a few blocks on the device."""
        self.release()
        self._slot_count = BLOCK_BUFFERS
        if not self._on_host:
            self._on_host = True
            for weights in self.blocks:
                weights.local = self._allocate(len(weights.local)).copy_(weights.local)

    def _allocate(self, size: int) -> Tensor:
        if not (self._pin and self._on_host):
            return torch.zeros(size, dtype=torch.uint8, device="cpu" if self._on_host else self._comm.device)
        # torch's pinned allocator rounds each size up to a power of two, which would make A14B's 57 GB into 86.
        memory = torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8)
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(memory.data_ptr(), size, 0))
        weakref.finalize(self, lambda: runtime.cudaHostUnregister(memory.data_ptr())).atexit = False
        return memory

    def _prefetch(self, weights: BlockShard) -> Slot:
        comm, size = self._comm, len(weights.local)
        if not self._slots:
            largest = max(len(block.local) for block in self.blocks) * comm.size
            self._slots = [
                Slot(torch.empty(largest, dtype=torch.uint8, device=comm.device)) for _ in range(self._slot_count)
            ]
            self._copy_stream.wait_stream(
                self._device_module.current_stream()
            )  # an earlier kernel may still use their memory
        slot = self._slots[weights.index % self._slot_count]
        if slot.block is weights:
            return slot
        whole = slot.buffer[: size * comm.size]
        with self._device_module.stream(self._copy_stream):
            slot.wait()  # in case the block that was fetched into it never ran
            if slot.last_use is not None:
                self._copy_stream.wait_event(slot.last_use)
            own = whole.chunk(comm.size)[comm.rank].copy_(weights.local, non_blocking=True)
            copied = self._copy_stream.record_event()
            gathered = comm.all_gather(own, whole) if comm.size > 1 else Transfer(lambda: None)
        slot.block, slot.transfer = (
            weights,
            gathered.then(lambda _: self._device_module.current_stream().wait_event(copied)),
        )
        slot.parameters = [
            nn.Parameter(whole[offset : offset + like.nbytes].view(like.dtype).view(like.shape), requires_grad=False)
            for _, _, offset, like in weights.locations
        ]
        return slot

    def _enter(self, weights: BlockShard, following: BlockShard | None) -> None:
        slot = self._prefetch(weights)
        if following is not None:
            self._prefetch(following)
        slot.wait()
        for (owner, name, _, _), parameter in zip(weights.locations, slot.parameters):
            setattr(owner, name, parameter)

    def _leave(self, weights: BlockShard) -> None:
        for owner, name, _, placeholder in weights.locations:
            setattr(owner, name, placeholder)
        if self._slots:
            self._slots[weights.index % self._slot_count].last_use = self._device_module.current_stream().record_event()


def parameters_of(block: nn.Module) -> list[tuple[nn.Module, str]]:
    return [(owner, name) for owner in block.modules() for name, _ in owner.named_parameters(recurse=False)]


class ActionHook:
    """A module hook that calls `action(*arguments)` and ignores the call's tensors."""

    tokenwise = True  # tells seqpar.parallelize that no tensor needs gathering for it

    def __init__(self, action: Callable[..., object], *arguments: object) -> None:
        self._action = functools.partial(action, *arguments)

    @eager
    def __call__(self, *_: object) -> None:
        self._action()
