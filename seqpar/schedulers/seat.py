"""One rank's place in a schedule: its links, its kernel, and which keys it sees at each hop."""

from torch import Tensor

from seqpar_kernels import contract
from seqpar_kernels.contract import Inputs, Options
from seqpar_kernels.selection import kernel_for

from ..comm.fp8 import Fp8Comm
from ..mesh import Mesh
from .ring import Ring
from .rounds import Heads
from .schedule import Problem, make_schedule
from .ulysses import Ulysses


class Seat:
    def __init__(
        self, mesh: Mesh, inputs: Inputs, options: Options, wire: str | None, lengths: tuple[list[int], list[int]]
    ) -> None:
        q, _, v, key_mask, _ = inputs
        sizes = q.shape[0], q.shape[2], v.shape[2], q.shape[3] + v.shape[3]
        device = contract.placement(q.device)[0]
        grid, q_lengths, k_lengths = tuple(map(tuple, mesh.grid)), tuple(lengths[0]), tuple(lengths[1])
        problem = Problem(grid, q_lengths, k_lengths, *sizes, device, mesh.overlap, options.causal, options.training)
        self.schedule = schedule = make_schedule(problem)
        self.rounds, self.kernel = schedule.rounds, kernel_for(inputs, options)

        ulysses, ring = mesh.groups.ulysses, mesh.groups.ring
        group = schedule.queries.lengths(ring.rank), schedule.keys.lengths(ring.rank), schedule.queries.ordered
        self.exact = Ulysses(ulysses, *group)  # for lse, which never takes the lossy wire
        self.ulysses = Ulysses(Fp8Comm(ulysses), *group) if wire else self.exact
        self.ring = Ring(Fp8Comm(ring) if wire else ring, [sum(schedule.keys.lengths(at)) for at in range(ring.size)])

        self._masks = None
        if key_mask is not None:
            whole = mesh.groups.sequence.gather(key_mask, 1, k_lengths)
            self._masks = [schedule.keys.select(whole, at, ulysses.rank) for at in range(ring.size)]
        # Query a here is token position + a * ring, and key b of block s is token s + b * ring.
        ahead, queries = ring.rank + sum(k_lengths) - sum(q_lengths), sum(group[0])
        self._visible = [max(0, queries + (ahead - at) // ring.size) for at in range(ring.size)]

    def heads(self, index: int) -> Heads:
        return self.rounds[index][self.ulysses.comm.rank]

    def keys(
        self, hop: int, k: Tensor, v: Tensor, columns: slice = slice(None)
    ) -> tuple[Tensor, Tensor, bool, Tensor | None]:
        """The kernel's (k, v, causal, key_mask) for these columns of a hop's keys."""
        source, causal = (self.ring.comm.rank - hop) % self.ring.comm.size, self.kernel.case.causal
        span = slice(self._visible[source]) if causal else columns
        return k[:, span], v[:, span], causal, None if self._masks is None else self._masks[source][:, span]
