"""What one rank needs in order to run a schedule."""

from torch import Tensor

from seqpar_kernels import contract, regions
from seqpar_kernels.contract import AttentionInputs, AttentionOptions, Scales
from seqpar_kernels.local import KernelInput
from seqpar_kernels.regions import Region, TileMap
from seqpar_kernels.selection import kernel_for

from ..comm import Comm
from ..mesh import Mesh
from ..torch_private import is_fake
from .ring import DirectRing, RelayRing
from .rounds import HeadRanges
from .schedule import ScheduleSpec, make_schedule
from .steps import Attend
from .ulysses import Ulysses


class RankContext:
    """One rank's view of one call: the schedule, its communicators and kernel, and the masks of each hop."""

    def __init__(
        self,
        mesh: Mesh,
        inputs: AttentionInputs,
        options: AttentionOptions,
        wire: str | None,
        lengths: tuple[list[int], list[int]],
    ) -> None:
        """`lengths` holds each rank's number of queries, and each rank's number of keys."""
        (q, _, v, key_mask, _, tile_map), rule = inputs, options.rule
        sizes = q.shape[0], q.shape[2], v.shape[2], q.shape[3] + v.shape[3]
        device = contract.device_and_arch(q.device)[0]
        grid, q_lengths, k_lengths = tuple(map(tuple, mesh.grid)), tuple(lengths[0]), tuple(lengths[1])
        problem = ScheduleSpec(grid, q_lengths, k_lengths, *sizes, device, mesh.overlap, rule, options.training)
        problem = problem._replace(chooses_tiles=rule.kind == "tiles" and tile_map is None)
        # A ring that can read the tile map on the host sends only the keys that each position needs.
        uses_map = tile_map is not None and mesh.ring > 1 and not (tile_map.is_meta or is_fake(tile_map))
        self.schedule = schedule = make_schedule(problem, tile_map if uses_map else None)
        self.rounds, self.hops = schedule.rounds, len(schedule.ring_offsets)
        cuts_tiles = rule.kind == "tiles" and any(x.cuts(rule.tile_size) for x in (schedule.queries, schedule.keys))
        self.kernel = kernel_for(inputs, options, schedule.overlaps and mesh.size > 1, cuts_tiles)

        ulysses, ring = mesh.groups.ulysses, mesh.groups.ring
        queries, keys = schedule.queries, schedule.keys
        self.ulysses = Ulysses(ulysses, queries.lengths(ring.rank), keys.lengths(ring.rank), queries.ordered)
        self.wire = wire
        # A kernel that takes codes would round q, k and v on arrival, so they are sent as codes with any wire.
        self.sends_codes = wire == "int8" or self.kernel.kernels.takes_codes
        self.ring: RelayRing | DirectRing = (
            RelayRing(ring, [sum(schedule.keys.lengths(at)) for at in range(ring.size)])
            if schedule.needs is None  # every position needs all the keys, so they are passed on hop by hop
            else DirectRing(ring, schedule.needs, schedule.ring_offsets)
        )

        self._rule, self._totals = rule, (sum(q_lengths), sum(k_lengths))
        self._tiles = None if tile_map is None else TileMap(tile_map.to(q.device), rule.tile_size)
        self._masks = None  # for each ring position, the key mask of the keys that start there
        if key_mask is not None:
            whole = mesh.groups.sequence.gather(key_mask, 1, k_lengths)
            self._masks = [schedule.keys.select(whole, at, ulysses.rank) for at in range(ring.size)]

    def heads(self, index: int) -> HeadRanges:
        """Return this rank's heads in round `index`."""
        return self.rounds[index][self.ulysses.comm.rank]

    def source_of(self, hop: int) -> int:
        """Return the ring position whose keys this rank attends to in `hop`."""
        return (self.ring.comm.rank - self.schedule.ring_offsets[hop]) % self.ring.comm.size

    def redistributed(self, inputs: AttentionInputs, comm: Comm) -> AttentionInputs:
        """Exchange this rank's shards of q, k and v for the tokens that the schedule assigns to it."""
        queries, keys = self.schedule.queries, self.schedule.keys
        return inputs._replace(
            q=queries.redistribute(inputs.q, comm),
            k=keys.redistribute(inputs.k, comm),
            v=keys.redistribute(inputs.v, comm),
        )

    def kernel_input(self, step: Attend, q: Tensor, k: Tensor, v: Tensor, scales: Scales | None = None) -> KernelInput:
        """Build the kernel's input for `step`, from the round's queries and the hop's keys."""
        schedule, position, rank = self.schedule, self.ring.comm.rank, self.ulysses.comm.rank
        source = self.source_of(step.hop)
        needed = range(k.shape[1]) if schedule.needs is None else schedule.needs[position][source]
        mask = None if self._masks is None else self._masks[source][:, needed.start : needed.stop]
        if self._rule.depends_on_position:
            queries, keys = schedule.queries.block(position), schedule.keys.block(source)[needed.start : needed.stop]
            tiles = None if self._tiles is None else self._tiles.within(queries, keys, self.heads(step.round).q)
            return KernelInput(
                q, k, v, mask, Region(regions.bands(self._rule, self._totals, queries, keys), tiles), scales
            )
        if step.queries != "all":  # this rank's own tokens come first in the gathered tensors
            own = self.ulysses.q_lengths[rank]
            rows = slice(own) if step.queries == "own" else slice(own, None)
            q, scales = q[:, rows], None if scales is None else scales._replace(q=scales.q[:, rows])
        if step.keys == "others":
            own = self.ulysses.k_lengths[rank]
            k, v, mask = k[:, own:], v[:, own:], None if mask is None else mask[:, own:]
            scales = None if scales is None else scales._replace(k=scales.k[:, own:])
        return KernelInput(q, k, v, mask, scales=scales)
