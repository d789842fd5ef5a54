"""All that the forward and backward loops need to know about one call, as data."""

from dataclasses import dataclass

import torch
from torch import Tensor

from seqpar_kernels.local import LocalKernel

from ..comm.fp8 import Fp8Comm
from ..mesh import Mesh
from .ring import Block, Ring
from .rounds import Round, chunk_count, deal
from .ulysses import Ulysses

EARLY_ROUNDS = 2


@dataclass(frozen=True)
class Schedule:
    kernel: LocalKernel
    ulysses: Ulysses
    exact_ulysses: Ulysses  # for lse, which never takes the lossy wire
    ring: Ring
    rounds: tuple[Round, ...]
    edges: bool  # hide the first transfer and the last under work on this rank's own tokens
    masks: list[Tensor] | None  # for each ring position's keys
    visible: list[int] | None  # if causal: how many of each position's keys this rank's last query sees

    def keys(self, block: Block, skip: int = 0) -> tuple[Tensor, Tensor, bool, Tensor | None]:
        """The kernel's (k, v, causal, key_mask) for `block`, less its first `skip` keys."""
        mask = None if self.masks is None else self.masks[block.source]
        if self.visible is None and not skip:
            return block.k, block.v, False, mask
        span = slice(skip, None if self.visible is None else self.visible[block.source])
        return block.k[:, span], block.v[:, span], self.visible is not None, None if mask is None else mask[:, span]


def plan_rounds(
    device: str, overlap: bool, ulysses: int, batch: int, heads: tuple[int, int], tokens: tuple[int, int], dims: int
) -> tuple[tuple[Round, ...], bool]:
    """The rounds for (q, kv) `heads` and (query, key) `tokens` a kernel call, and whether to hide the edges."""
    chunks = chunk_count(device, ulysses, batch, -(-heads[0] // ulysses), *tokens, dims) if overlap else 0
    return deal(*heads, ulysses, max(chunks, 1)), chunks > 0 and ulysses > 1


def make_schedule(
    mesh: Mesh,
    kernel: LocalKernel,
    q: Tensor,
    v: Tensor,
    q_lengths: list[int],
    k_lengths: list[int],
    whole_mask: Tensor | None,
    wire: str | None = None,
) -> Schedule:
    """It follows from values that all ranks share, so they all post the same transfers.

    For causal attention in a ring, the tensors and their lengths are already dealt into stripes; the mask is not.
    """
    ulysses_comm, ring_comm, causal = mesh.groups.ulysses, mesh.groups.ring, kernel.case.causal
    position, group = ring_comm.rank, mesh.grid[ring_comm.rank]
    tokens = sum(q_lengths) // mesh.ring, sum(k_lengths) // mesh.ring
    heads, dims = (q.shape[2], v.shape[2]), q.shape[3] + v.shape[3]
    rounds, edges = plan_rounds(q.device.type, mesh.overlap, mesh.ulysses, q.shape[0], heads, tokens, dims)

    lengths = [q_lengths[rank] for rank in group], [k_lengths[rank] for rank in group]
    exact = ulysses = Ulysses(ulysses_comm, *lengths, ordered=causal)
    if wire == "fp8":
        ulysses, ring_comm = Ulysses(Fp8Comm(ulysses_comm), *lengths, ordered=causal), Fp8Comm(ring_comm)
    ring = Ring(ring_comm, [sum(k_lengths[rank] for rank in row) for row in mesh.grid])

    masks = visible = None
    if causal:
        # Query a here is token position + a * ring, and key b of block s is token s + b * ring.
        ahead = position + sum(k_lengths) - sum(q_lengths)
        visible = [max(0, sum(lengths[0]) + (ahead - source) // mesh.ring) for source in range(mesh.ring)]
    if whole_mask is not None and causal:
        masks = [whole_mask[:, source :: mesh.ring] for source in range(mesh.ring)]
    elif whole_mask is not None:
        shards, first = whole_mask.split(k_lengths, 1), ulysses_comm.rank
        orders = ([row[first], *row[:first], *row[first + 1 :]] for row in mesh.grid)
        masks = [torch.cat([shards[rank] for rank in order], 1) for order in orders]
    # The backward pass recomputes the scores that lse was made from. A CPU's products round by their shape, so there
    # both passes must cut the tokens alike, or large logits give weights that do not sum to one.
    edges = edges and not causal and not (kernel.case.backward and q.is_cpu)
    return Schedule(kernel, ulysses, exact, ring, rounds, edges, masks, visible)
