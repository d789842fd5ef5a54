"""One call of a wrapped model, and the single place where its attention reaches the schedulers."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from seqpar_kernels.contract import Pattern

from .. import schedulers, shards, torch_private
from ..mesh import Mesh
from .extensions import SparseAttention
from .sdpa_call import SdpaCall
from .stats import ATTENTION, CallStats, attention_work, unspread_fraction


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

    def compile_key(self) -> str:
        """Return every setting as one value, so that code that was compiled under other settings is not reused."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.name != "stats"}
        return repr(values | {"mesh": self.mesh.key, "sparse": self.sparse and (self.sparse.key, self.sparse.tokens)})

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
        if lengths and not torch.compiler.is_dynamo_compiling():
            batch, heads, _, width = sdpa.q.shape
            work = attention_work((batch, heads, sum(lengths), width), sum(key_lengths or lengths))
            self.record_shares(work, shards.shard_lengths(int(heads), self.mesh.ulysses) * self.mesh.ring)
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

    def record_shares(self, work: int, lengths: Sequence[int]) -> None:
        """Correct the count of an attention that is counted as spread, if the ranks' shares of it are unequal."""
        if (unspread := int(int(work) * unspread_fraction(lengths))) and not torch_private.is_tracing_again():
            self.stats.count(ATTENTION, -unspread, True, torch_private.is_tracing())
            self.stats.count(ATTENTION, unspread, False, torch_private.is_tracing())

    def record_ulysses(self, sdpa: SdpaCall, of_shards: bool = False) -> None:
        """Count what plain Ulysses would send for this attention, whose tensors are whole unless `of_shards`."""
        if not (torch.compiler.is_compiling() or torch_private.is_tracing()):
            scale = self.mesh.size if of_shards else 1
            queries, keys = sdpa.q.shape[-2] * scale, sdpa.k.shape[-2] * scale
            self.stats.count_ulysses(queries, keys, sdpa.bytes_per_token(), self.mesh.size)
