"""Measure the error of lossy attention while a model runs, by computing a few rows of some calls exactly."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import seqpar_kernels
from seqpar_kernels import regions
from seqpar_kernels.contract import AttentionInputs, AttentionOptions, Part, accumulation_dtype
from seqpar_kernels.local import KernelInput
from seqpar_kernels.merging import Merger, finish, to_out_layout
from seqpar_kernels.regions import Region, TileMap
from seqpar_kernels.selection import kernel_for

from ..mesh import Mesh

BACKENDS = ("triton_int8", "sage")
SAMPLED_ROWS = 32
PERIOD = 11  # one call in this many is measured. It is prime, so that over the steps every block has its turn

_active: dict[int, "ErrorMeter"] = {}  # by the mesh's key


def is_8_bit(backend: str, wire: str | None) -> bool:
    return backend in BACKENDS or wire == "int8"


class RoundingError(NamedTuple):
    """The relative L2 error of attention's output, against exact attention in the same dtype."""

    mean: float
    worst: float
    samples: int

    def __str__(self) -> str:
        noun = "attentions" if self.samples > 1 else "attention"
        return (
            f"8-bit attention had a relative error of {self.mean:.4f}, and at worst {self.worst:.4f} "
            f"(sampled rows of {self.samples} {noun})"
        )


class ErrorMeter:
    """Collects the errors of one rank's 8-bit calls. They stay on the device, so the host waits only in `result`."""

    def __init__(self) -> None:
        self._calls = self._samples = 0
        self._sum_and_worst: Tensor | None = None

    @contextlib.contextmanager
    def measuring(self, mesh: Mesh) -> Iterator[None]:
        """Measure the calls over `mesh`, unless another meter already does. Every rank must enter this."""
        is_outermost = _active.setdefault(mesh.key, self) is self
        try:
            yield
        finally:
            if is_outermost:
                _active.pop(mesh.key, None)

    def result(self) -> RoundingError | None:
        if self._sum_and_worst is None:
            return None
        total, worst = self._sum_and_worst.tolist()
        return RoundingError(total / self._samples, worst, self._samples)

    def observe(
        self,
        inputs: AttentionInputs,
        options: AttentionOptions,
        out: Tensor,
        mesh: Mesh,
        lengths: tuple[list[int], list[int]],
    ) -> None:
        """Count an 8-bit call, and measure it if it is its turn."""
        if not (sum(lengths[0]) and inputs.q.shape[0] and inputs.q.shape[2]):
            return
        if self._calls % PERIOD == 0:
            (found,), (exact, _) = sample_rows(inputs, options, [out], mesh, lengths, self._samples)
            error = relative_error(found, exact)
            total, worst = (error.new_zeros(2) if self._sum_and_worst is None else self._sum_and_worst).unbind()
            self._sum_and_worst = torch.stack([total + error, torch.maximum(worst, error)])
            self._samples += 1
        self._calls += 1


def active_meter(mesh: Mesh) -> ErrorMeter | None:
    return _active.get(mesh.key)


def _sampled_rows(total: int, consecutive: bool, sample: int) -> range:
    """Choose the queries of one measurement. A pattern can be cut only to consecutive rows, so those move each time."""
    if consecutive:
        first = int((0.5 + 0.618 * sample) % 1 * max(0, total - SAMPLED_ROWS))
        return range(first, min(first + SAMPLED_ROWS, total))
    step = max(1, total // SAMPLED_ROWS) | 1  # odd, so that the tokens do not all fall in one column of the frames
    return range(step // 2, total, step)


def relative_error(found: Tensor, exact: Tensor) -> Tensor:
    return ((found - exact).norm() / exact.norm().clamp_min(1e-30)).float()


@torch.no_grad()
def sample_rows(
    inputs: AttentionInputs,
    options: AttentionOptions,
    results: Sequence[Tensor],
    mesh: Mesh,
    lengths: tuple[list[int], list[int]],
    sample: int = 0,
) -> tuple[list[Tensor], Part]:
    """Return a few rows of each of the sharded `results`, and the exact attention of the same rows, on every rank.

    Every rank is given the sampled queries, and attends to its own keys. The ranks' parts are then merged.
    """
    (q, k, v, key_mask, sinks, keep), rule, comm = inputs, options.rule, mesh.groups.sequence
    totals, (q_start, k_start) = (sum(lengths[0]), sum(lengths[1])), (sum(x[: mesh.rank]) for x in lengths)
    rows, dtype = _sampled_rows(totals[0], rule.depends_on_position, sample), accumulation_dtype(q.dtype)
    first, stop = (len(range(rows.start, min(end, rows.stop), rows.step)) for end in (q_start, q_start + q.shape[1]))
    widths = [x.shape[3] for x in (q, *results)]
    table = q.new_zeros(q.shape[0], len(rows), q.shape[2], sum(widths), dtype=dtype)
    if own := rows[first:stop]:
        picked = slice(own.start - q_start, own.stop - q_start, own.step)
        table[:, first:stop] = torch.cat([x[:, picked] for x in (q, *results)], 3)
    queries, *found = comm.sum(table).split(widths, 3)

    if key_mask is not None:  # a masked key may hold NaN
        k, v = (x.masked_fill(~key_mask[:, :, None, None], 0) for x in (k, v))
    block, keys = KernelInput(queries.to(q.dtype), k, v, key_mask), range(k_start, k_start + k.shape[1])
    if rule.depends_on_position and keys:
        tiles = (
            None if keep is None else TileMap(keep.to(q.device), rule.numbers[0]).within(rows, keys, range(q.shape[2]))
        )
        block = block._replace(region=Region(regions.bands(rule, totals, rows, keys), tiles))
    merger = Merger(block.q, v)
    kernel_for(inputs, options).edge_kernel().forward(block, merger)  # that kernel is exact, and takes any call
    own_out, own_lse = finish(merger, dtype, sinks if mesh.rank == 0 else None)
    parts = comm.gather(torch.cat([own_out, to_out_layout(own_lse)], 3)[None], 0, [1] * comm.size)
    return found, seqpar_kernels.merge(*((x[..., :-1], x[..., -1].transpose(1, 2)) for x in parts))
