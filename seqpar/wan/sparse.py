"""Sparse self-attention for Wan: which calls it applies to, and how its error is measured."""

import logging
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqpar_kernels.contract import needs_grad
from seqpar_kernels.errors import UsageError
from seqpar_kernels.fused.operators import OUTSIDE_CUDA_GRAPHS, define_op

from .. import schedulers
from ..comm.base import KeyedObject
from ..mesh import Mesh
from ..schedulers.sparse import api as sparse
from ..schedulers.sparse.order import TokenGrid

log = logging.getLogger("seqpar")

_LAST_TIMESTEP = 1000


@dataclass(frozen=True)
class Sparse:
    """Settings for lossy sparse attention: each tile of 128 queries attends in full only to its best tiles of keys.

    A tile is a small cube of the video. The other tiles count by their mean key and their mean value.

    keep: the fraction of key tiles to keep. A tile's own keys and the first frame count towards it, and are kept even
        if they exceed it.
    dense_steps: the fraction of a pipeline's steps, from the first, that stay exact. A model that is wrapped on its own
        has no steps, so it stays exact over that fraction of the timesteps from 1000 down.
    dense_layers: the number of blocks, from the first, that stay exact.
    """

    keep: float = 0.25
    dense_steps: float = 0.2
    dense_layers: int = 1

    def __post_init__(self) -> None:
        if not (_is_share(self.keep) and self.keep > 0):
            raise UsageError(f"keep must be a share above 0 and up to 1, got {self.keep!r}")
        if not _is_share(self.dense_steps):
            raise UsageError(f"dense_steps must be a share of the steps, from 0 to 1, got {self.dense_steps!r}")
        if type(self.dense_layers) is not int or self.dense_layers < 0:
            raise UsageError(f"dense_layers must be a count of blocks, got {self.dense_layers!r}")


def _is_share(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= float(value) <= 1


class Loss(NamedTuple):
    """The measured error of sparse attention, averaged over sampled queries of one block in each sparse call."""

    mass_kept: float  # the fraction of the softmax's weight that lay in the kept tiles
    relative_error: float  # the relative L2 error of attention's output
    samples: int

    def __str__(self) -> str:
        noun = "attentions" if self.samples > 1 else "attention"
        return (
            f"sparse attention kept {self.mass_kept:.1%} of the softmax mass, with a relative error of "
            f"{self.relative_error:.3f} (sampled rows of {self.samples} {noun})"
        )


class Sparsifier(KeyedObject):
    """Runs sparse attention for all denoisers of a pipeline.

    The state that changes from block to block is used only inside a custom operator, so torch.compile does not see it.
    """

    def __init__(self, settings: Sparse, mesh: Mesh, pipeline: Any = None) -> None:
        super().__init__()
        self.settings, self.mesh, self._pipeline = settings, mesh, pipeline
        self.tokens = 0  # the video's token count in the current call, which identifies self-attention
        self._grid = TokenGrid(0, 0, 0)
        self._layer = self._first_sparse = self._measured_layer = self._calls = 0
        self._samples: list[Tensor] = []
        self._logged = False

    def begin(self, model: Any, given: Mapping[str, Any], by_plan: bool) -> None:
        """Decide which blocks of this call are sparse, and which one is measured.

        `given` holds the arguments by name.
        """
        latents, text, layers = given["hidden_states"], given["encoder_hidden_states"], len(model.blocks)
        frames, rows, columns = (n // patch for n, patch in zip(latents.shape[2:], model.config.patch_size))
        self._grid, self._layer = TokenGrid(frames, rows, columns), 0
        # Without a plan, cross-attention to a text as long as the video would look like self-attention. Such a video is
        # only a few tiles, so it runs dense.
        tokens = frames * rows * columns
        self.tokens = tokens if by_plan or text.shape[1] != tokens else 0
        early = self._progress(given["timestep"]) < self.settings.dense_steps
        self._first_sparse = layers if early else self.settings.dense_layers
        if self._first_sparse < layers:
            self._measured_layer = self._first_sparse + self._calls * 7 % (layers - self._first_sparse)
            self._calls += 1

    def end(self) -> None:
        if self._samples and not self._logged and self.mesh.groups.replica.rank == 0:
            log.warning("seqpar: in its first call, %s", self.loss())
        self._logged = self._logged or bool(self._samples)

    def _progress(self, timestep: Tensor) -> float:
        """Return the fraction of the denoising steps that come before this timestep."""
        now, steps = timestep.max().item(), getattr(getattr(self._pipeline, "scheduler", None), "timesteps", None)
        return 1 - now / _LAST_TIMESTEP if steps is None else sum(t > now for t in steps.tolist()) / len(steps)

    def loss(self, reset: bool = False) -> Loss | None:
        samples = self._samples
        if reset:
            self._samples, self._calls = [], 0
        if not samples:
            return None
        mass, error = torch.stack(samples).mean(0).tolist()
        return Loss(mass, error, len(samples))

    def attend(
        self, qkv: list[Tensor], scale: float | None, backend: str, wire: str | None, lengths: list[int]
    ) -> Tensor:
        """Attend over shards of shape (batch, tokens, heads, head_dim), which are in the sequence's order."""
        if needs_grad(*qkv):
            raise UsageError("sparse is for inference only, and this call needs gradients; use torch.no_grad()")
        return _attention(*qkv, self.key, scale, backend, wire, lengths)

    def run(self, q: Tensor, k: Tensor, v: Tensor, lengths: list[int], **options: Any) -> Tensor:
        """The body of the custom operator. It is called once for each block, in order."""
        layer, mesh = self._layer, self.mesh
        self._layer += 1
        if layer < self._first_sparse:
            return schedulers.attention(q, k, v, mesh=mesh, lengths=lengths, **options)
        qkv, is_measured = (q, k, v), layer == self._measured_layer
        out, lse = sparse.attention(
            qkv, mesh, lengths, self._grid, self.settings.keep, return_lse=is_measured, **options
        )
        if lse is not None:
            self._samples.append(sparse.estimate_loss(qkv, (out, lse), mesh, lengths, options["scale"]))
        return out


def _run(
    q: Tensor, k: Tensor, v: Tensor, key: int, scale: float | None, backend: str, wire: str | None, lengths: list[int]
) -> Tensor:
    return Sparsifier.find(key).run(q, k, v, lengths, scale=scale, backend=backend, wire=wire)


_attention = define_op(
    "sparse_attention(Tensor q, Tensor k, Tensor v, int key, float? scale, str backend, str? wire, SymInt[] lengths)"
    " -> Tensor",
    _run,
    lambda q, k, v, *_: q.new_empty(*q.shape[:3], v.shape[3]),
    OUTSIDE_CUDA_GRAPHS,
)
