"""One call of a wrapped model, and the single place where its attention reaches the schedulers."""

from dataclasses import dataclass

import torch
from torch import Tensor

from seqpar_kernels.contract import Pattern

from .. import schedulers
from ..mesh import Mesh
from .extensions import SparseAttention
from .sdpa_call import SdpaCall
from .stats import CallStats


@dataclass
class ModelCall:
    """The settings and statistics of one call of a wrapped model."""

    mesh: Mesh
    backend: str
    wire: str | None
    stats: CallStats
    sparse: SparseAttention | None = None
    has_plan: bool = False  # whether the model's class has a built-in plan, even if this call does not use it
    hooks_differ: bool = False  # whether some ranks have module hooks that others lack

    def is_sparse(self, sdpa: SdpaCall, queries: int, keys: int) -> bool:
        """Return whether sparse attention applies to this attention. If so, its shards must be in sequence order."""
        plain = sdpa.mask is None and not sdpa.causal and sdpa.q.ndim == 4 and sdpa.q.shape[:2] == sdpa.k.shape[:2]
        return self.sparse is not None and plain and queries == keys == self.sparse.tokens

    def attend_shards(
        self,
        sdpa: SdpaCall,
        key_mask: Tensor | None,
        lengths: list[int] | None,
        key_lengths: list[int] | None = None,
        pattern: Pattern | None = None,
    ) -> Tensor:
        """Run an attention whose keys are sharded. `sdpa` holds this rank's shards, and so does the result."""
        qkv = [x.transpose(1, 2) for x in (sdpa.q, sdpa.k, sdpa.v)]
        if self.sparse and lengths and not pattern and self.is_sparse(sdpa, sum(lengths), sum(key_lengths or lengths)):
            return self.sparse.attend(qkv, sdpa.scale, self.backend, self.wire, lengths).transpose(1, 2)
        out = schedulers.attention(
            *qkv,
            mesh=self.mesh,
            scale=sdpa.scale,
            causal=sdpa.causal,
            key_mask=key_mask,
            backend=self.backend,
            lengths=lengths,
            wire=self.wire,
            key_lengths=key_lengths,
            pattern=pattern,
        )
        return out.transpose(1, 2)

    def record_gather(self, operation: str, whole: Tensor) -> None:
        if not torch.compiler.is_compiling() and self.mesh.size > 1:
            self.stats.gathered(operation, whole.nbytes)
