"""Keep each block's weights in slices, on the host or the GPU, and gather them while the blocks before it run."""

import functools
import itertools
import mmap
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..comm import Comm, Transfer
from ..torch_private import eager

# The slots in which the blocks that are not resident take turns. With two, a copy from unpinned memory would leave the
# GPU idle.
BLOCK_BUFFERS = 3
ALIGNMENT = 256
_ROTATING = -1  # in place of a model's index, in the key of such a slot

SlotKey = tuple[int, int]


class Residency(NamedTuple):
    """How many blocks stay whole on the device once they have been gathered.

    Up to one model's worth, the models share that room, and the one that runs has it. Any more is the second model's.
    """

    blocks: int = 0
    blocks_per_model: int = 1
    is_lasting: bool = False  # whether they stay while other stages run, and so from one request to the next


@dataclass(eq=False)
class BlockShard:
    """One block's parameters, laid end to end as bytes, of which this rank keeps a slice."""

    locations: list[tuple[nn.Module, str, int, nn.Parameter]]  # (module, name, byte offset, meta placeholder)
    local: Tensor  # this rank's slice
    slot: SlotKey = (_ROTATING, 0)
    upcoming: list["BlockShard"] = field(default_factory=list)  # the blocks that are fetched while this one runs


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
    """Gathers blocks into slots as they run. Outside its own call, a block's parameters are meta tensors.

    A resident block has a slot to itself, so it is gathered only once.
    """

    def __init__(self, comm: Comm, on_host: bool, pin: bool, residency: Residency) -> None:
        self._comm, self._on_host, self._residency = comm, on_host, residency
        self._pin = pin and comm.device.type == "cuda"
        self._device_module: Any = torch.get_device_module(comm.device)
        self._copy_stream = self._device_module.Stream()
        self._slots: dict[SlotKey, Slot] = {}
        self._models: list[list[BlockShard]] = []

    @property
    def blocks(self) -> list[BlockShard]:
        return [block for model in self._models for block in model]

    def overlaps_own_slice(self, sizes: Sequence[int]) -> list[bool]:
        """For a block whose parameters have these sizes in bytes, whether this rank keeps any part of each."""
        offsets, own = self._layout(sizes)
        return [offset < own.stop and own.start < offset + size for offset, size in zip(offsets, sizes)]

    def shard_block(
        self, parameters: list[tuple[nn.Module, str]], dtypes: Sequence[torch.dtype] | None = None
    ) -> BlockShard:
        """Keep this rank's slice of a block's parameters, each given as its module and its name, and free the rest.

        Only that slice is read, and cast to `dtypes` if those are given.
        """
        found = [getattr(owner, name) for owner, name in parameters]
        dtypes = dtypes or [x.dtype for x in found]
        placeholders = [torch.empty(x.shape, dtype=dtype, device="meta") for x, dtype in zip(found, dtypes)]
        offsets, own = self._layout([x.nbytes for x in placeholders])
        weights = BlockShard([], self._allocate(len(own)))
        for (owner, name), parameter, like, offset in zip(parameters, found, placeholders, offsets):
            first, stop = max(offset, own.start), min(offset + like.nbytes, own.stop)
            if first < stop:
                target = weights.local[first - own.start : stop - own.start].view(like.dtype)
                values = parameter.detach().reshape(-1).narrow(0, (first - offset) // like.itemsize, len(target))
                # A copy that also casts does so on the host, which is far slower than a GPU.
                target.copy_(values if target.is_cpu else values.to(target.device))
            placeholder = nn.Parameter(like, requires_grad=False)
            setattr(owner, name, placeholder)
            weights.locations.append((owner, name, offset, placeholder))
        return weights

    def attach(self, model: Any, blocks: list[tuple[nn.Module, BlockShard]]) -> list[RemovableHandle]:
        """Hook the model's blocks. Each fetches later ones in the list, which should be in the order that they run."""
        self._models.append([weights for _, weights in blocks])
        self._assign_slots()
        hooks = [model.register_forward_pre_hook(ActionHook(self._prefetch, weights)) for _, weights in blocks[:1]]
        for block, weights in blocks:
            hooks.append(block.register_forward_pre_hook(ActionHook(self._enter, weights), prepend=True))
            hooks.append(block.register_forward_hook(ActionHook(self._leave, weights), always_call=True))
        return hooks

    def set_residency(self, residency: Residency) -> None:
        if residency != self._residency:
            self.release(everything=True)
            self._residency = residency
            self._assign_slots()

    def release(self, everything: bool = False) -> None:
        """Free the slots until they are next needed, except for those of blocks that are to last."""
        for key in list(self._slots):
            if everything or key[0] == _ROTATING or not self._residency.is_lasting:
                self._slots.pop(key).wait()

    def stream_from_host(self) -> None:
        """From now on, keep the slices on the host."""
        self.release(everything=True)
        if not self._on_host:
            self._on_host = True
            for weights in self.blocks:
                weights.local = self._allocate(len(weights.local)).copy_(weights.local)

    def _layout(self, sizes: Sequence[int]) -> tuple[list[int], range]:
        """The offset of each parameter in a block, and the bytes that this rank keeps."""
        *offsets, total = itertools.accumulate((size + -size % ALIGNMENT for size in sizes), initial=0)
        size = -(-total // (self._comm.size * ALIGNMENT)) * ALIGNMENT
        return offsets, range(size * self._comm.rank, size * (self._comm.rank + 1))

    def _assign_slots(self) -> None:
        """Resident blocks are spread evenly among the others, whose transfers then have the most time to hide in."""
        resident, per_model, _ = self._residency
        for index, blocks in enumerate(self._models):
            turns = itertools.cycle(range(BLOCK_BUFFERS))
            shared = _evenly_spread(len(blocks), resident * len(blocks) // per_model)
            own = _evenly_spread(len(blocks), (resident - index * per_model) * len(blocks) // per_model)
            for position, block in enumerate(blocks):
                if position in own:
                    block.slot = index, own.index(position)
                elif position in shared:
                    block.slot = 0, shared.index(position)
                else:
                    block.slot = _ROTATING, next(turns)
            for position, block in enumerate(blocks):
                later = blocks[position + 1 :]
                block.upcoming = later[:1] + [each for each in later if each.slot[0] == _ROTATING][:1]

    def _allocate(self, size: int) -> Tensor:
        if not (self._pin and self._on_host):
            return torch.zeros(size, dtype=torch.uint8, device="cpu" if self._on_host else self._comm.device)
        # torch's pinned allocator rounds each size up to a power of two, which would make A14B's 57 GB into 86.
        memory = torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8)
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(memory.data_ptr(), size, 0))
        weakref.finalize(self, lambda: runtime.cudaHostUnregister(memory.data_ptr())).atexit = False
        return memory

    def _allocate_slots(self) -> None:
        """Allocate each slot that is missing, for the largest block that uses it."""
        for block in sorted(self.blocks, key=lambda block: -len(block.local)):
            if block.slot not in self._slots:
                size = len(block.local) * self._comm.size
                self._slots[block.slot] = Slot(torch.empty(size, dtype=torch.uint8, device=self._comm.device))
        # An earlier kernel may still use their memory.
        self._copy_stream.wait_stream(self._device_module.current_stream())

    def _prefetch(self, weights: BlockShard) -> Slot:
        comm, size = self._comm, len(weights.local)
        if weights.slot not in self._slots:
            self._allocate_slots()
        slot = self._slots[weights.slot]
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
        slot.block = weights
        slot.transfer = gathered.then(lambda _: self._device_module.current_stream().wait_event(copied))
        slot.parameters = [
            nn.Parameter(whole[offset : offset + like.nbytes].view(like.dtype).view(like.shape), requires_grad=False)
            for _, _, offset, like in weights.locations
        ]
        return slot

    def _enter(self, weights: BlockShard) -> None:
        slot = self._prefetch(weights)
        for upcoming in weights.upcoming:
            self._prefetch(upcoming)
        slot.wait()
        for (owner, name, _, _), parameter in zip(weights.locations, slot.parameters):
            setattr(owner, name, parameter)

    def _leave(self, weights: BlockShard) -> None:
        for owner, name, _, placeholder in weights.locations:
            setattr(owner, name, placeholder)
        if weights.slot in self._slots:
            self._slots[weights.slot].last_use = self._device_module.current_stream().record_event()


def _evenly_spread(total: int, count: int) -> list[int]:
    """`count` of the numbers below `total`, or all of them if it is more."""
    count = min(count, total)
    return [index * total // count for index in range(count)]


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
